"""`detections.csv`: one row per detection, for spreadsheets."""

import csv
from collections.abc import Sequence
from pathlib import Path

from hcm_torch.export.context import ExportContext
from hcm_torch.export.jsonl import Row, read_rows, read_sorted_landmark_names
from hcm_torch.export.measurements import compute_centroid_size, compute_feret_diameter
from hcm_torch.files import write_atomically

COLUMNS = ["id", "image", "instance", "score", "left", "top", "right", "bottom", "area", "angle", "mirrored"]
MEASUREMENT_COLUMNS = ["scale", "scaled_area", "scaled_length", "scaled_centroid_size"]
CLASS_COLUMNS = ["component", "class"]
FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # with their full-width forms


def write_csv(context: ExportContext) -> Path:
    """Convert `results.jsonl` to `detections.csv`. The ids equal the annotation ids in `coco.json`."""
    names = read_sorted_landmark_names(context.output_directory)
    has_scale = context.default_scale is not None or bool(context.image_scales)
    header = COLUMNS + [f"{name}.{field}" for name in names for field in ("x", "y", "score")]
    header += [f"{name}.{field}" for name in names for field in ("error", "given")]
    header += MEASUREMENT_COLUMNS if has_scale else []
    header += CLASS_COLUMNS
    path = context.output_directory / "detections.csv"
    detection_id = 0
    # Excel needs the byte-order mark to decode UTF-8. Quoting keeps text in one cell where the delimiter is ";".
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(escape_formula, header))
        for row in read_rows(context.output_directory):
            for instance_id, detection in enumerate(row["detections"], 1):
                detection_id += 1
                cells = [detection_id, escape_formula(row["image"]), instance_id, detection["score"], *detection["box"]]
                cells += [detection["area"], detection["angle"], int(detection["mirrored"])]
                cells += _list_landmark_cells(detection, names)
                if has_scale:
                    cells += _list_measurements(detection, names, context.get_scale(row))
                writer.writerow([*cells, detection["component"], escape_formula(detection["class"])])
    return path


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell[:1].isspace() or cell.startswith(FORMULA_PREFIXES) else cell


def _list_landmark_cells(detection: Row, names: Sequence[str]) -> list[float | None]:
    landmarks = detection.get("landmarks", {})
    cells: list[float | None] = []
    for name in names:
        cells += landmarks.get(name, [None, None])
        cells.append(detection.get("landmark_scores", {}).get(name))
    for name in names:
        cells.append(detection.get("landmark_errors", {}).get(name))
        cells.append(int(name in detection.get("given_landmarks", ())) if name in landmarks else None)
    return cells


def _list_measurements(detection: Row, names: Sequence[str], scale: float | None) -> list[float | None]:
    """Return the values of `MEASUREMENT_COLUMNS` for `scale` in units per pixel, to six significant digits."""
    if scale is None:
        return [None] * len(MEASUREMENT_COLUMNS)
    area = detection["area"] * scale**2
    length = compute_feret_diameter(detection["segmentation"]) * scale
    centroid_size = compute_centroid_size(detection.get("landmarks", {}), names)
    values = [area, length, None if centroid_size is None else centroid_size * scale]
    return [scale, *(None if value is None else float(f"{value:.6g}") for value in values)]
