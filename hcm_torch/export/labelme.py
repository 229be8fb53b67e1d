"""`labelme/`: one LabelMe file per image, for reviewing and correcting the predictions."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from hcm_torch.data.provenance import CONFIRMED_FLAG, PROVENANCE_KEY, is_unedited_labelme_export, make_provenance
from hcm_torch.export.context import ExportContext
from hcm_torch.export.jsonl import Row, read_rows
from hcm_torch.export.polygons import trace_polygons
from hcm_torch.files import write_atomically

LABELME_VERSION = "5.4.1"  # of the file format; older releases of LabelMe warn about a file without a version
POLYGON_TOLERANCE = 0.005  # of the mask's longer side; coarse, to leave few vertices to edit


def write_labelme_files(context: ExportContext) -> list[Path]:
    """Write a file for each readable image, and return the paths. An existing file with edits is left as it is.

    The polygons and points of an instance share a `group_id`, which is its value in `instances/`.
    """
    paths = []
    for row in read_rows(context.output_directory):
        if row.get("error") or find_edited_file(context, row):
            continue
        path = get_labelme_path(context, row)
        image_path = context.get_image_path(row).absolute()
        shapes = [
            shape
            for group_id, detection in enumerate(row["detections"], 1)
            for shape in _make_instance_shapes(context, detection, group_id)
        ]
        content = {
            "version": LABELME_VERSION,
            "flags": {CONFIRMED_FLAG: False},
            "shapes": shapes,
            "imagePath": _make_relative_image_path(image_path, path.parent),
            "imageData": None,
            "imageHeight": row["height"],
            "imageWidth": row["width"],
            PROVENANCE_KEY: make_provenance(shapes, context.landmark_names, image_path),
        }
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(content) + "\n", encoding="ascii")
        paths.append(path)
    return paths


def get_labelme_path(context: ExportContext, row: Row) -> Path:
    """Return `labelme/NAME.json` for a row with the mask `masks/NAME.png`."""
    name = PurePosixPath(row["mask"]).relative_to("masks").with_suffix(".json")
    return context.output_directory / "labelme" / name


def find_edited_file(context: ExportContext, row: Row) -> Path | None:
    """Return the row's LabelMe file if it exists and a user edited, confirmed or created it."""
    path = get_labelme_path(context, row)
    return path if os.path.lexists(path) and not is_unedited_labelme_export(path) else None


def copy_edited_file(source: Path, destination: Path, image_path: Path) -> None:
    """Copy a LabelMe file, adjusting its relative `imagePath`. A file that is not a JSON object is copied as it is."""
    data = source.read_bytes()
    with suppress(ValueError, TypeError):
        content = json.loads(data) | {"imagePath": _make_relative_image_path(image_path, destination.parent)}
        data = json.dumps(content).encode("ascii") + b"\n"
    with write_atomically(destination) as temporary_path:
        temporary_path.write_bytes(data)


def _make_relative_image_path(image_path: Path, directory: Path) -> str:
    """Return the `imagePath` of a LabelMe file in `directory`. The operating system resolves ".." after symlinks."""
    target = image_path.parent.resolve() / image_path.name
    if target.drive != directory.resolve().drive:
        return target.as_posix()
    return PurePath(os.path.relpath(target, directory.resolve())).as_posix()


def _make_instance_shapes(context: ExportContext, detection: Row, group_id: int) -> Iterator[dict[str, Any]]:
    class_name = context.classes[context.get_class_index(detection)]
    for polygon in trace_polygons(detection["segmentation"], POLYGON_TOLERANCE):
        yield _make_shape(class_name, "polygon", polygon.tolist(), group_id, f"score {detection['score']:.2f}")
    for name in context.landmark_names:
        if name in detection.get("landmarks", {}):
            position = [round(value, 2) for value in detection["landmarks"][name]]
            yield _make_shape(name, "point", [position], group_id, _describe_point(detection, name))


def _describe_point(detection: Row, name: str) -> str:
    if name in detection.get("given_landmarks", ()):
        return "given"
    error = detection.get("landmark_errors", {}).get(name)
    return "" if error is None else f"expected error {error:.1f} px"


def _make_shape(
    label: str, shape_type: str, points: Sequence[Sequence[float]], group_id: int, description: str
) -> dict[str, Any]:
    return {
        "label": label,
        "points": points,
        "group_id": group_id,
        "description": description,
        "shape_type": shape_type,
        "flags": {},
    }
