"""The vector annotations of an image's instances: the predictions, or the user's corrections of them."""

import filecmp
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hcm_torch.data.annotations import find_image_file
from hcm_torch.errors import HcmError
from hcm_torch.export.context import ExportContext
from hcm_torch.export.jsonl import Row
from hcm_torch.export.labelme import find_edited_file
from hcm_torch.export.polygons import trace_polygons

POLYGON_SHAPE_TYPES = ("polygon", "rectangle")


@dataclass(frozen=True)
class Instance:
    """One object, in image pixels."""

    class_index: int
    polygons: list[np.ndarray]  # each [vertex, 2]; at least one
    landmarks: dict[str, list[float]]


def list_instances(context: ExportContext, row: Row) -> list[Instance]:
    """Return the instances in the image's file in `labelme/` if a user edited it, and else those in `row`."""
    if path := find_edited_file(context, row):
        return _read_instances(path, context.get_image_path(row), context.classes)
    return [
        Instance(context.get_class_index(detection), polygons, detection.get("landmarks", {}))
        for detection in row["detections"]
        if (polygons := trace_polygons(detection["segmentation"]))
    ]


def _read_instances(path: Path, image_path: Path, classes: list[str]) -> list[Instance]:
    """Group the shapes of a LabelMe file by `group_id`. A polygon without one is an instance of its own."""
    try:
        content = json.loads(path.read_bytes())
        labeled_path = find_image_file(content["imagePath"], path.parent)
        if labeled_path and not filecmp.cmp(labeled_path, image_path):
            raise ValueError(f"they belong to {labeled_path.resolve()}, not to {image_path}; move the file")
        shapes = content["shapes"]
        instances: dict[Any, Instance] = {}
        for index, shape in enumerate(shapes):
            if shape["shape_type"] != "point":
                key = ("ungrouped", index) if shape.get("group_id") is None else shape["group_id"]
                instance = instances.setdefault(key, Instance(_find_class(shape["label"], classes), [], {}))
                instance.polygons.append(_parse_polygon(shape))
        for shape in shapes:
            if shape["shape_type"] == "point" and (owner := _find_owner(shape, instances)):
                owner.landmarks[shape["label"]] = shape["points"][0]
        return list(instances.values())
    except (OSError, ValueError) as error:
        raise HcmError(f"can't read the corrections in {path}: {error}") from None
    except (LookupError, TypeError):
        raise HcmError(f"can't read the corrections in {path}: it is not a LabelMe file") from None


def _find_class(label: str, classes: list[str]) -> int:
    if len(classes) == 1:  # the class may have been renamed since the file was exported
        return 0
    if label not in classes:
        raise ValueError(f"the label {label!r} is not one of the classes, {classes}")
    return classes.index(label)


def _parse_polygon(shape: dict[str, Any]) -> np.ndarray:
    vertices = np.array(shape["points"], float).reshape(-1, 2)
    if shape["shape_type"] == "rectangle" and len(vertices) == 2:
        (left, top), (right, bottom) = vertices
        return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    if shape["shape_type"] not in POLYGON_SHAPE_TYPES or len(vertices) < 3:
        raise ValueError(
            f"the shape {shape['label']!r} is a {shape['shape_type']} with {len(vertices)} points; "
            "expected a polygon, a rectangle or a point"
        )
    return vertices


def _find_owner(point: dict[str, Any], instances: dict[Any, Instance]) -> Instance | None:
    """Return the instance with the point's `group_id`, or without one, the instance with the nearest bounding box."""
    if point.get("group_id") is not None:
        return instances.get(point["group_id"])
    position = np.array(point["points"][0], float)

    def compute_distances(instance: Instance) -> tuple[float, float]:
        vertices = np.concatenate(instance.polygons)
        box_distance = np.linalg.norm(position - position.clip(vertices.min(0), vertices.max(0)))
        return float(box_distance), float(np.linalg.norm(position - vertices.mean(0)))

    return min(instances.values(), key=compute_distances, default=None)
