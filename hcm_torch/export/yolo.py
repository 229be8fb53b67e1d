"""`yolo/`: an Ultralytics data set for segmentation and, in `yolo/pose/`, one for pose estimation."""

import hashlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from hcm_torch.data.image_io import open_image, read_image
from hcm_torch.data.orientation import get_orientation
from hcm_torch.export.context import ExportContext
from hcm_torch.export.instances import Instance, list_instances
from hcm_torch.export.jsonl import read_rows
from hcm_torch.export.masks import make_mask_names
from hcm_torch.export.polygons import join_rings
from hcm_torch.files import write_atomically

VALIDATION_FRACTION = 0.2
JPEG_END_MARKER = b"\xff\xd9"
PNG_BIT_DEPTH_OFFSET = 24  # in the IHDR chunk; Pillow reports 16-bit RGB as mode "RGB"


def write_yolo_dataset(context: ExportContext, seed: int = 0) -> list[Path]:
    """Write the images, labels and `data.yaml` of each task, and return the paths.

    Images without instances are included as background, and unreadable images are omitted. Raises PhotoError if an
    image has become unreadable since inference.
    """
    rows = read_rows(context.output_directory)
    has_detections = {row["image"]: bool(row["detections"]) for row in rows if not row.get("error")}
    splits = assign_splits(has_detections, seed)
    # Names are flattened because Ultralytics derives the label path from the last directory called "images".
    png_names = make_mask_names([name.replace("/", "_") for name in splits])
    stems = {name: png_name.removesuffix(".png") for name, png_name in zip(splits, png_names, strict=True)}
    root = context.output_directory / "yolo"
    dataset_roots = [root, root / "pose"] if context.landmark_names else [root]
    paths = []
    for row in read_rows(context.output_directory):
        if row.get("error"):
            continue
        name = f"{splits[row['image']]}/{stems[row['image']]}"
        size = np.array([row["width"], row["height"]])
        instances = list_instances(context, row)
        content, suffix = _encode_image(context.get_image_path(row))
        paths += _write_linked_files([directory / f"images/{name}{suffix}" for directory in dataset_roots], content)
        lines = [_format_segment(instance, size) for instance in instances]
        paths.append(_write_lines(root / f"labels/{name}.txt", lines))
        if context.landmark_names:
            lines = [_format_pose(instance, context.landmark_names, size) for instance in instances]
            paths.append(_write_lines(root / f"pose/labels/{name}.txt", lines))

    validation_split = "val" if "val" in splits.values() else "train"
    config = ["train: images/train", f"val: images/{validation_split}", "names:"]
    config += [f"  {index}: {_format_yaml(class_name)}" for index, class_name in enumerate(context.classes)]
    paths.append(_write_lines(root / "data.yaml", config))
    if context.landmark_names:
        config += [f"kpt_shape: [{len(context.landmark_names)}, 3]", "kpt_names:"]
        config += [f"  {index}: {_format_yaml(context.landmark_names)}" for index in range(len(context.classes))]
        paths.append(_write_lines(root / "pose/data.yaml", config))
    return paths


def assign_splits(has_detections: Mapping[str, bool], seed: int) -> dict[str, str]:
    """Return "train" or "val" for each image name, stratified by whether the image has detections.

    Images are ranked by a hash of `seed` and their name, so the result does not depend on their order. Of a stratum
    with two or more images, each split gets at least one.
    """
    splits = dict.fromkeys(has_detections, "train")
    for stratum in (True, False):
        names = [name for name, value in has_detections.items() if value == stratum]
        names.sort(key=lambda name: hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest())
        validation_count = min(max(round(VALIDATION_FRACTION * len(names)), 1), len(names) - 1)
        splits |= dict.fromkeys(names[:validation_count], "val")
    return splits


def _format_segment(instance: Instance, size: np.ndarray) -> str:
    """Return `class x1 y1 x2 y2 ...`, normalized by `size` (width, height). The format has one polygon per instance."""
    vertices = (join_rings(instance.polygons) / size).clip(0, 1)
    return " ".join([str(instance.class_index), *(f"{value:.6f}" for value in vertices.ravel())])


def _format_pose(instance: Instance, landmark_names: Sequence[str], size: np.ndarray) -> str:
    """Return `class cx cy w h`, then `x y 2` for each landmark in the image and `0 0 0` for the others."""
    vertices = (np.concatenate(instance.polygons) / size).clip(0, 1)
    box = [*(vertices.min(0) + vertices.max(0)) / 2, *np.ptp(vertices, axis=0)]
    fields = [str(instance.class_index), *(f"{value:.6f}" for value in box)]
    for name in landmark_names:
        x, y = np.array(instance.landmarks.get(name, (-1, -1))) / size
        fields.append(f"{x:.6f} {y:.6f} 2" if 0 <= x <= 1 and 0 <= y <= 1 else "0 0 0")
    return " ".join(fields)


def _format_yaml(value: str | Sequence[str]) -> str:
    """JSON strings and lists are valid YAML. Non-ASCII stays unescaped, because YAML has no surrogate pairs."""
    return json.dumps(value, ensure_ascii=False)


def _encode_image(source: Path) -> tuple[bytes, str]:
    """Return an image's bytes and suffix: unchanged for an upright 8-bit JPEG or PNG, else from the decoded pixels."""
    with open_image(source, str(source)) as image:
        content = source.read_bytes()
        is_lossy = image.format in ("JPEG", "MPO", "HEIF")
        is_jpeg = image.format == "JPEG" and content.endswith(JPEG_END_MARKER)
        is_png = image.format == "PNG" and content[PNG_BIT_DEPTH_OFFSET] == 8 and not image.has_transparency_data
        is_portable = (is_jpeg or is_png) and image.mode in ("RGB", "L") and get_orientation(image) == 1
    if not is_portable:
        buffer = io.BytesIO()
        decoded = Image.fromarray(read_image(source).pixels)
        if is_lossy:
            decoded.save(buffer, "JPEG", quality=95)
        else:
            decoded.save(buffer, "PNG", compress_level=1)
        content = buffer.getvalue()
    return content, ".jpg" if is_lossy else ".png"


def _write_linked_files(paths: list[Path], content: bytes) -> list[Path]:
    """Write `content` to all `paths`, as hard links to one file where the file system has them."""
    with write_atomically(paths[0]) as first_path:
        first_path.write_bytes(content)
        for path in paths[1:]:
            with write_atomically(path) as temporary_path:
                try:
                    temporary_path.hardlink_to(first_path)
                except OSError:
                    temporary_path.write_bytes(content)
    return paths


def _write_lines(path: Path, lines: list[str]) -> Path:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")
    return path
