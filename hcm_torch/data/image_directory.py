"""A directory of the user's images as a dataset, with optional ground-truth masks."""

import unicodedata
from dataclasses import replace
from pathlib import Path

from hcm_torch.config.data import DataSettings
from hcm_torch.data.dataset import ImageDataset, Sample, Split, select_evaluation_split, split_dataset
from hcm_torch.data.file_discovery import find_images
from hcm_torch.errors import HcmError


def open_image_directory(settings: DataSettings, split: Split) -> ImageDataset:
    """Return all images. `data.train_count` or `data.draw` selects a training subset, which is never scored."""
    if not settings.root:
        raise HcmError("data=folder needs data.root=PATH, a directory or one image")
    image_root = Path(settings.root).expanduser().absolute()
    mask_root = Path(settings.masks).expanduser().absolute() if settings.masks else None
    paths, skipped_files = find_images(image_root, mask_root)
    paths = select_evaluation_split({"test": paths}, settings, split)
    mask_paths = _match_masks(paths, image_root, mask_root) if mask_root else {}
    root = image_root if image_root.is_dir() else image_root.parent
    samples = [Sample.from_files(root, path, mask_paths.get(path)) for path in paths]

    has_training_subset = settings.train_count is not None or settings.draw is not None
    if has_training_subset and split == "train":
        samples, _ = split_dataset(samples, settings)
    elif has_training_subset and mask_root:
        training_paths = set(split_dataset(paths, settings)[0])
        samples = [
            replace(sample, load_ground_truth=None) if sample.path in training_paths else sample for sample in samples
        ]
    return ImageDataset(root, samples, skipped_files)


def _match_masks(image_paths: list[Path], image_root: Path, mask_root: Path) -> dict[Path, Path]:
    """Map images to masks. That of `a/b.jpg` is `a/b.jpg.*`, else `a/b.*`, else `a/b_mask.*`; PNG is preferred."""
    if mask_root.resolve() == image_root.resolve():
        raise HcmError("data.masks and data.root must be different directories")
    if not mask_root.exists():
        raise HcmError(f"data.masks: {mask_root} does not exist")
    if mask_root.is_file() and image_root.is_file():
        return {image_root: mask_root}
    if mask_root.is_file():
        raise HcmError(f"data.masks: {mask_root} is a file, but a directory of images needs a directory of masks")

    mask_paths = sorted(find_images(mask_root, image_root)[0], key=lambda path: path.suffix.lower() == ".png")
    masks_by_stem = {_normalize_name(path.relative_to(mask_root).with_suffix("")): path for path in mask_paths}
    root = image_root if image_root.is_dir() else image_root.parent
    matches = {}
    for path in image_paths:
        name = _normalize_name(path.relative_to(root))
        stem = _normalize_name(path.relative_to(root).with_suffix(""))
        if key := next((key for key in (name, stem, f"{stem}_mask") if key in masks_by_stem), None):
            matches[path] = masks_by_stem[key]
    if not matches:
        example = image_paths[0].relative_to(root)
        raise HcmError(
            f"data.masks: no mask is named like an image; that of {example.as_posix()} "
            f"would be {mask_root / example.with_suffix('.png')}"
        )
    return matches


def _normalize_name(path: Path) -> str:
    return unicodedata.normalize("NFC", path.as_posix())  # macOS decomposes accented characters; Windows does not.
