"""One category of Caltech-101 (Fei-Fei, Andreetto, Ranzato and Perona), with its contours as ground-truth masks."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hcm_torch.config.data import DataSettings
from hcm_torch.data.dataset import (
    ImageDataset,
    Sample,
    Split,
    select_evaluation_split,
    split_dataset,
    warn_of_missing_ground_truth,
)
from hcm_torch.data.download import DatasetSpec, locate_dataset
from hcm_torch.data.image_file import open_image
from hcm_torch.data.image_io import read_image
from hcm_torch.errors import HcmError

URL = "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip"

_IMAGE_DIRECTORY = "101_ObjectCategories"
_ANNOTATION_DIRECTORY = "Annotations"
_ANNOTATION_CATEGORIES = {  # Categories whose annotation directory has another name.
    "Faces": "Faces_2",
    "Faces_easy": "Faces_3",
    "Motorbikes": "Motorbikes_16",
    "airplanes": "Airplanes_Side_2",
}


def open_caltech101(settings: DataSettings, split: Split) -> ImageDataset:
    """Return twelve evenly spaced images for training, by default, and the others for evaluation."""
    root, directory = locate_dataset(_SPEC, settings)
    entries = sorted((directory / _IMAGE_DIRECTORY).glob("[!.]*"))
    categories = {path.name.lower(): path for path in entries if path.is_dir()}
    if (category_directory := categories.get(settings.category.lower())) is None:
        names = ", ".join(path.name for path in categories.values())
        raise HcmError(f"Caltech-101 in {directory} has no category {settings.category!r}; it has: {names}")
    training_paths, held_out_paths = split_dataset(sorted(category_directory.glob("image_*.jpg")), settings)
    evaluation_paths = select_evaluation_split({"test": held_out_paths}, settings, split)
    if split == "train":
        return ImageDataset(root, [Sample.from_files(root, path) for path in training_paths])
    samples = [_make_annotated_sample(root, path) for path in evaluation_paths]
    warnings = warn_of_missing_ground_truth(samples, _get_annotation_path(training_paths[0]).parent)
    return ImageDataset(root, samples, warnings=warnings)


def _make_annotated_sample(root: Path, image_path: Path) -> Sample:
    annotation_path = _get_annotation_path(image_path)
    if not annotation_path.is_file() or len(_read_contour(annotation_path)) < 3:  # A few published ones are degenerate.
        return Sample.from_files(root, image_path)
    name = image_path.relative_to(root).as_posix()
    return Sample(name, image_path, partial(_rasterize_contour, image_path), annotation_path)


def _get_annotation_path(image_path: Path) -> Path:
    category = _ANNOTATION_CATEGORIES.get(image_path.parent.name, image_path.parent.name)
    file_name = f"{image_path.stem.replace('image', 'annotation')}.mat"
    return image_path.parents[2] / _ANNOTATION_DIRECTORY / category / file_name


def _read_contour(path: Path) -> list[tuple[float, float]]:
    """Return the polygon's (x, y) vertices in pixels. The file stores them relative to a box with 1-based corners."""
    from scipy.io import loadmat

    try:
        content = loadmat(path)
        top, _, left, _ = content["box_coord"][0].astype(float)
        return [(x + left - 1, y + top - 1) for x, y in content["obj_contour"].T.astype(float)]
    except Exception as error:  # SciPy raises exceptions of many types on damaged data.
        raise HcmError(f"can't read the annotation {path}: {error}") from None


def _rasterize_contour(image_path: Path) -> np.ndarray:
    with open_image(image_path, str(image_path)) as image:
        mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).polygon(_read_contour(_get_annotation_path(image_path)), fill=1)
    return np.array(mask)


def _verify_download(directory: Path) -> None:
    image_paths = sorted((directory / _IMAGE_DIRECTORY).glob("*/*.jpg"))
    if not any(_get_annotation_path(path).is_file() for path in image_paths):
        raise HcmError("the archive has no annotations")
    for path in image_paths:
        read_image(path, max_side=32)


_SPEC = DatasetSpec(
    title="Caltech-101",
    directory_name="caltech101",
    manual_url=URL,
    layout=f"{_IMAGE_DIRECTORY}/ and {_ANNOTATION_DIRECTORY}/",
    member_pattern=re.compile(
        rf"(?:^|/)({_IMAGE_DIRECTORY}/\w+/image_\d+\.jpg|{_ANNOTATION_DIRECTORY}/\w+/annotation_\d+\.mat)$"
    ),
    has_layout=lambda directory: (directory / _IMAGE_DIRECTORY).is_dir(),
    verify=_verify_download,
    archive_md5={URL: "3138e1922a9193bfa496528edbbc45d0"},  # From torchvision.datasets.Caltech101.
)
