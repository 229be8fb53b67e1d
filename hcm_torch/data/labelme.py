"""Reader of point annotations in the JSON format of LabelMe and X-AnyLabeling."""

import base64
import io
import json
import math
import os
import unicodedata
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from hcm_torch.data.annotations import Annotation, LabeledPoint, find_image_file, select_candidates_in_image
from hcm_torch.data.image_io import ImageSource, decode_image, read_image, read_orientation
from hcm_torch.data.orientation import orient_point, orient_size
from hcm_torch.data.provenance import get_provenance
from hcm_torch.errors import HcmError

SHAPE_TYPES = ("circle", "line", "linestrip", "mask", "point", "points", "polygon", "rectangle")


def read_labelme(path: str | os.PathLike[str]) -> Annotation:
    """Read the shapes of type "point"; other shapes are ignored. Raises HcmError."""
    return parse_labelme(load_labelme_json(Path(path)), Path(path))


def load_labelme_json(path: Path) -> Any:
    """Return the JSON content of `path`. Raises HcmError."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        reason = error.strerror
    except UnicodeDecodeError:
        reason = "the file is not UTF-8 text; save it as UTF-8 JSON"
    except json.JSONDecodeError as error:
        reason = f"the file is not valid JSON ({error})"
    raise HcmError(f"can't read landmarks from {path}: {reason}")


def parse_labelme(content: Any, path: Path) -> Annotation:
    """Convert the JSON `content` of the file `path`. Raises HcmError."""
    try:
        return _parse_annotation(content, path)
    except ValueError as error:
        raise HcmError(f"can't read landmarks from {path}: {error}") from None


def _parse_annotation(content: Any, path: Path) -> Annotation:
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise ValueError('not a LabelMe file: expected a JSON object with a list "shapes"')
    points = _parse_points(content["shapes"])
    provenance = get_provenance(content) or {}

    image: ImageSource
    image_path = _find_image(content.get("imagePath"), path.parent, provenance.get("image_path"))
    # As in LabelMe, embedded data takes precedence, except in an export: LabelMe may have recompressed its image.
    if content.get("imageData") and not (provenance and image_path):
        stream = _decode_base64(content["imageData"])
        image_name = f"the image embedded in {path}"
        image = decoded = decode_image(stream, image_name)
        orientation = read_orientation(stream, image_name)
    else:
        if image_path is None:
            raise ValueError(_describe_missing_image(content.get("imagePath"), path.parent))
        image = image_path
        decoded = read_image(image, max_side=64)
        orientation = read_orientation(image, decoded.name)

    size = (decoded.width, decoded.height)
    stored_size = orient_size(size, orientation)
    recorded_size = _parse_size(content)
    candidates = []
    if recorded_size in (None, size):
        candidates.append(points)
    if orientation != 1 and recorded_size in (None, stored_size):  # X-AnyLabeling shows the stored frame.
        candidates.append(
            tuple(replace(point, position=orient_point(point.position, stored_size, orientation)) for point in points)
        )
    if recorded_size and not candidates:
        raise ValueError(
            f"the points were labeled on an image of {recorded_size[0]:g} x {recorded_size[1]:g}, but {decoded.name} "
            f"is {size[0]} x {size[1]}; label the image at its current size"
        )

    first, *others = select_candidates_in_image(candidates, size)
    declared_labels = tuple(map(str, provenance.get("landmark_names") or ()))
    alternative = Annotation(str(path), image, others[0]) if others else None
    return Annotation(str(path), image, first, alternative, declared_labels)


def _parse_points(shapes: list[Any]) -> tuple[LabeledPoint, ...]:
    points = []
    grouped_labels = set()
    for shape_number, shape in enumerate(shapes, 1):
        if not isinstance(shape, dict):
            raise ValueError(f"shape {shape_number} is not a JSON object")
        if shape.get("shape_type") != "point":
            is_single_position = isinstance(shape.get("points"), list) and len(shape["points"]) == 1
            if is_single_position and shape.get("shape_type") not in SHAPE_TYPES:
                raise ValueError(
                    f'shape {shape_number} has the shape_type {shape.get("shape_type")!r}; expected "point"'
                )
            continue
        label = _parse_label(shape.get("label"), shape_number)
        group_id = _parse_group_id(shape.get("group_id"))
        if group_id is not None and (group_id, label) in grouped_labels:
            raise ValueError(f"two points with group_id {group_id} are labeled {label!r}; use one id per instance")
        grouped_labels.add((group_id, label))
        points.append(LabeledPoint(label, _parse_position(shape.get("points"), label), group_id))
    if not points:
        shape_types = ", ".join(sorted({repr(shape.get("shape_type")) for shape in shapes}))
        detail = f", only shapes of type {shape_types}" if shape_types else ""
        raise ValueError(f'the file has no points{detail}; add them with "Create Point" in LabelMe')
    return tuple(points)


def _parse_label(value: Any, shape_number: int) -> str:
    """Normalize Unicode composition and whitespace, so that visually equal labels in several files compare equal."""
    label = "" if value is None else " ".join(unicodedata.normalize("NFC", str(value)).split())
    if not label:
        raise ValueError(f"shape {shape_number} is a point without a label")
    if any(unicodedata.category(character) == "Cc" for character in label):
        raise ValueError(f"the label {label!r} contains a control character")
    return label


def _parse_group_id(value: Any) -> str | None:
    """Return the id as text, so that 1, 1.0 and "1", which converters write interchangeably, compare equal."""
    return None if value is None else str(value).strip().removesuffix(".0") or None


def _parse_position(coordinates: Any, label: str) -> tuple[float, float]:
    try:
        ((x, y),) = coordinates
        if math.isfinite(float(x)) and math.isfinite(float(y)):
            return float(x), float(y)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"the point {label!r} must be [[x, y]], got {coordinates!r}")


def _parse_size(content: dict[str, Any]) -> tuple[float, float] | None:
    """Return the recorded (width, height), or None if absent. X-AnyLabeling writes -1 for an unknown size."""
    values = (content.get("imageWidth"), content.get("imageHeight"))
    try:
        width, height = (float(value or 0) for value in values)
    except (TypeError, ValueError):
        raise ValueError(f'"imageWidth" and "imageHeight" must be numbers, got {values}') from None
    return (width, height) if width > 0 and height > 0 else None


def _decode_base64(image_data: Any) -> io.BytesIO:
    try:
        return io.BytesIO(base64.b64decode(image_data))
    except (TypeError, ValueError):
        raise ValueError('"imageData" is not base64') from None


def _find_image(recorded_path: Any, directory: Path, exported_path: Any) -> Path | None:
    """Find `recorded_path` from `directory`. For an export that was moved, fall back to its `exported_path`."""
    if isinstance(recorded_path, str) and (path := find_image_file(recorded_path, directory)):
        return path
    return Path(exported_path) if isinstance(exported_path, str) and os.path.isfile(exported_path) else None


def _describe_missing_image(recorded_path: Any, directory: Path) -> str:
    if not isinstance(recorded_path, str) or not recorded_path:
        return 'the file has neither "imageData" nor "imagePath"'
    return f"the image {recorded_path} is missing; put {PureWindowsPath(recorded_path).name} in {directory}"
