"""`landmarks.tps`: the landmarks in the TPS format of tpsDig, geomorph and MorphoJ."""

import re
from pathlib import Path

import numpy as np

from hcm_torch.data.provenance import make_tps_comment
from hcm_torch.export.context import ExportContext
from hcm_torch.export.jsonl import Row, read_rows
from hcm_torch.files import write_atomically

MISSING_POSITION = (-1.0, -1.0)
KEYWORD_PATTERN = re.compile("(?=(LM|ID|IMAGE|SCALE|CURVES|POINTS))")  # geomorph matches these anywhere in a line


def write_tps(context: ExportContext) -> Path:
    """Write one record per detection with landmarks. `ID=` is the detection's id in `detections.csv`.

    The origin is the image's bottom left corner. geomorph ignores all scales if one is missing, so `SCALE=` is
    written only if every record has one.
    """
    rows = read_rows(context.output_directory)
    has_scale = all(context.get_scale(row) is not None for row in rows if row["detections"])
    path = context.output_directory / "landmarks.tps"
    detection_id = 0
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="\r\n") as file,
    ):
        for row in read_rows(context.output_directory):
            scale = context.get_scale(row) if has_scale else None
            for detection in row["detections"]:
                detection_id += 1
                if detection.get("landmarks"):
                    file.write(_format_record(row, detection, detection_id, list(context.landmark_names), scale))
    return path


def _format_record(row: Row, detection: Row, detection_id: int, names: list[str], scale: float | None) -> str:
    flipped = {name: (round(x, 5), round(row["height"] - y, 5)) for name, (x, y) in detection["landmarks"].items()}
    positions = [flipped.get(name, MISSING_POSITION) for name in names]
    lines = [f"LM={len(names)}"]
    lines += [f"{x:.5f} {y:.5f}" for x, y in positions]
    lines += [f"IMAGE={_escape_image_name(row['image'])}", f"ID={detection_id}"]
    if scale is not None:
        lines.append(f"SCALE={np.format_float_positional(scale, trim='0')}")
    if not set(flipped) <= set(detection.get("given_landmarks", ())):
        lines.append(f"COMMENT={make_tps_comment(positions)}")
    return "".join(f"{line}\n" for line in lines)


def _escape_image_name(name: str) -> str:
    """Lowercase any TPS keyword in `name`, and replace "=" and line breaks. tpsDig opens files case-insensitively."""
    characters = ["_" if character == "=" or not character.isprintable() else character for character in name]
    for match in KEYWORD_PATTERN.finditer(name):
        characters[match.start(1) : match.end(1)] = match[1].lower()
    return "".join(characters)
