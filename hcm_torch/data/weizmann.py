"""The Weizmann horse database (Borenstein and Ullman), in the original layout or Kaggle's."""

import hashlib
import re
from pathlib import Path

from hcm_torch.config.data import DataSettings
from hcm_torch.data.dataset import (
    ImageDataset,
    Sample,
    Split,
    get_train_count,
    select_evaluation_split,
    shuffle_items,
    warn_of_missing_ground_truth,
)
from hcm_torch.data.download import DatasetSpec, locate_dataset
from hcm_torch.data.image_io import read_image
from hcm_torch.errors import HcmError

SPLITS = {"test": range(13, 329), "val": range(13, 113), "untuned": range(113, 329)}

URL = "https://www.msri.org/people/members/eranb/weizmann_horse_db.tar.gz"
MIRROR_URL = "https://github.com/shenshutao/image_segmentation/archive/2653401d6ea617026895aac17059eb57e017abcb.tar.gz"
ORIGINAL_DIGEST = "64f23193cba44b63c100af11f3a2009e196780134f1644a197c85c6943bc96a0"  # Of the mirror's files.

# Image and mask directories. The original's gray/ is never read: it is scaled to the horse, which reveals its size.
_ORIGINAL_LAYOUT = ("rgb", "figure_ground")
_KAGGLE_LAYOUT = ("horse", "mask")
_FILE_PATTERN = r"horse(\d{3})\.(?:jpg|png)"
_MIN_IMAGE_COUNT = 327  # The original's horse 318 is black; Kaggle's copy omits it, and so ends at 327.
_TRAINING_POOL = [number for number in range(1, _MIN_IMAGE_COUNT + 1) if number != 318]


def open_weizmann(settings: DataSettings, split: Split) -> ImageDataset:
    """Return horses 001-012 for training, by default, and the others for evaluation."""
    evaluation_numbers = select_evaluation_split(SPLITS, settings, split)
    training_numbers = select_training_numbers(settings)
    root, directory = locate_dataset(_SPEC, settings)
    image_directory, mask_directory = _find_layout(directory)
    images = _list_numbered_files(image_directory)
    masks = _list_numbered_files(mask_directory)
    if split == "train":
        numbers = training_numbers
        if missing := [number for number in numbers if number not in images]:
            raise HcmError(f"{directory} lacks {len(missing)} of the training images, such as horse{missing[0]:03d}")
    else:
        numbers = [number for number in evaluation_numbers if number in images and number not in training_numbers]
    samples = [Sample.from_files(root, images[number], masks.get(number)) for number in numbers]
    warnings = () if split == "train" else warn_of_missing_ground_truth(samples, mask_directory)
    return ImageDataset(root, samples, warnings=warnings)


def select_training_numbers(settings: DataSettings) -> list[int]:
    """Select `val` last, so that it is held out entirely for any `data.draw` and up to 226 training images."""
    numbers = shuffle_items([number for number in _TRAINING_POOL if number not in SPLITS["val"]], settings.draw)
    numbers += shuffle_items(SPLITS["val"], settings.draw)
    return sorted(numbers[: get_train_count(settings, len(numbers))])


def compute_digest(directory: Path) -> str:
    """Return the output of `sha256sum figure_ground/* rgb/* | sha256sum`, which no archive format affects."""
    paths = sorted(path for name in _ORIGINAL_LAYOUT for path in _list_numbered_files(directory / name).values())
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.parent.name}/{path.name}\n" for path in paths]
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _find_layout(directory: Path) -> tuple[Path, Path]:
    """Return the image directory and the mask directory."""
    is_original = _list_numbered_files(directory / _ORIGINAL_LAYOUT[0])
    image_name, mask_name = _ORIGINAL_LAYOUT if is_original else _KAGGLE_LAYOUT
    return directory / image_name, directory / mask_name


def _list_numbered_files(directory: Path) -> dict[int, Path]:
    paths = sorted(directory.glob("horse*"))
    return {int(match[1]): path for path in paths if (match := re.fullmatch(_FILE_PATTERN, path.name))}


def _verify_download(directory: Path) -> None:
    """Compare the original layout with its digest. Kaggle's has none, so each of its files is decoded."""
    image_directory, mask_directory = _find_layout(directory)
    images = _list_numbered_files(image_directory)
    masks = _list_numbered_files(mask_directory)
    if len(images) < _MIN_IMAGE_COUNT or images.keys() != masks.keys():
        raise HcmError(f"the archive has {len(images)} images and {len(masks)} masks, expected 327 or 328 pairs")
    if image_directory.name != _ORIGINAL_LAYOUT[0]:
        for path in (*images.values(), *masks.values()):
            read_image(path, max_side=32)
    elif (digest := compute_digest(directory)) != ORIGINAL_DIGEST:
        raise HcmError(f"the images' SHA-256 digest is {digest}, expected {ORIGINAL_DIGEST}")


_SPEC = DatasetSpec(
    title="the Weizmann horse database",
    directory_name="weizmann_horse_db",
    manual_url="https://www.kaggle.com/datasets/ztaihong/weizmann-horse-database",
    layout="horse/ and mask/, or the original's rgb/ and figure_ground/",
    member_pattern=re.compile(rf"(?:^|/)((?:rgb|figure_ground|horse|mask)/{_FILE_PATTERN})$"),
    has_layout=lambda directory: bool(_list_numbered_files(_find_layout(directory)[0])),
    verify=_verify_download,
    mirrors={URL: (MIRROR_URL,)},
)
