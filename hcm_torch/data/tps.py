"""Reader of landmarks and scales in the TPS format of tpsDig."""

import codecs
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from hcm_torch.data.annotations import Annotation, LabeledPoint, find_image_file, select_candidates_in_image
from hcm_torch.data.image_io import read_image, read_orientation
from hcm_torch.data.orientation import orient_point, orient_size
from hcm_torch.data.provenance import make_tps_comment
from hcm_torch.errors import HcmError

MISSING_POSITION = (-1.0, -1.0)


@dataclass(frozen=True)
class TpsContent:
    annotations: list[Annotation]  # one per image with landmarks; each record is a group, labeled "1", "2" and so on
    scales: list[tuple[Path | None, float]]  # each record's image, if it was found, and units per pixel
    prediction_count: int  # of skipped records: exported predictions without edits


@dataclass(frozen=True)
class _Record:
    line_number: int
    positions: list[tuple[float, float]]  # (x, y) from the bottom left corner
    fields: dict[str, str] = field(default_factory=dict)  # by uppercase keyword

    @property
    def is_prediction(self) -> bool:
        return self.fields.get("COMMENT") == make_tps_comment(self.positions)

    @property
    def has_labels(self) -> bool:
        return any(position != MISSING_POSITION for position in self.positions) and not self.is_prediction


def read_tps(path: Path, image_root: Path | None = None) -> TpsContent:
    """Read the fixed landmarks and scales; curves and outlines are ignored. Raises HcmError.

    Images are searched relative to the file, and then under `image_root`.
    """
    directories = [path.parent, *([image_root if image_root.is_dir() else image_root.parent] if image_root else [])]
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if b"\0" in content:
            raise ValueError("the file is UTF-16 or binary; save it as UTF-8 text")
        records = _parse_records([line.decode(errors="surrogateescape") for line in content.splitlines()])
        records_by_image: dict[Path, list[_Record]] = {}
        scales = []
        for record in records:
            image_path = _find_record_image(record, directories)
            if record.fields.get("SCALE"):
                scales.append((image_path, _parse_scale(record)))
            if image_path and record.has_labels:
                records_by_image.setdefault(image_path, []).append(record)
        annotations = [_make_annotation(path, *item) for item in records_by_image.items()]
        return TpsContent(annotations, scales, sum(record.is_prediction for record in records))
    except OSError as error:
        raise HcmError(f"can't read landmarks from {path}: {error.strerror}") from None
    except ValueError as error:
        raise HcmError(f"can't read landmarks from {path}: {error}") from None


def _parse_records(lines: Sequence[str]) -> list[_Record]:
    """A record starts at `LM=n`. Coordinate lines after one of its other keywords belong to curves or outlines."""
    records: list[_Record] = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        keyword, separator, value = (text.strip() for text in line.partition("="))
        keyword = keyword.upper()
        if keyword == "LM3":
            raise ValueError(f"line {line_number}: LM3= has three-dimensional landmarks; expected LM=")
        if keyword == "LM":
            records.append(_Record(line_number, []))
        elif not records:
            raise ValueError(f"not a TPS or LabelMe file: line {line_number} is {line[:40]!r}, expected LM=")
        record = records[-1]
        if keyword in ("IMAGE", "SCALE") and keyword in record.fields:
            raise ValueError(f"line {line_number}: the record at line {record.line_number} has a second {keyword}=")
        if separator:
            record.fields[keyword] = value
        elif not record.fields.keys() & {"POINTS", "CHAIN", "RADII", "RADIIXY"}:
            record.positions.append(_parse_position(line, line_number))
    if not records:
        raise ValueError("the file is empty")
    _check_landmark_counts(records)
    return records


def _check_landmark_counts(records: list[_Record]) -> None:
    expected_count = next((len(record.positions) for record in records if record.positions), 0)
    for record in records:
        count = len(record.positions)
        if not record.fields["LM"].isdecimal() or int(record.fields["LM"]) != count:
            raise ValueError(f"line {record.line_number}: LM={record.fields['LM']} is followed by {count} landmarks")
        if count not in (0, expected_count):
            raise ValueError(
                f"line {record.line_number}: LM={count}, but earlier records have {expected_count} landmarks; "
                "write -1 -1 for each missing landmark"
            )


def _parse_position(line: str, line_number: int) -> tuple[float, float]:
    """tpsDig writes decimal commas under some locales, and R writes NA for a missing landmark."""
    try:
        x, y = (math.nan if token == "NA" else float(token.replace(",", ".")) for token in line.split())
    except ValueError:
        raise ValueError(f"line {line_number}: expected the coordinates x y, got {line.strip()[:40]!r}") from None
    return (x, y) if math.isfinite(x) and math.isfinite(y) else MISSING_POSITION


def _parse_scale(record: _Record) -> float:
    text = record.fields["SCALE"]
    try:
        scale = float(text.replace(",", "."))
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ValueError(f"the record at line {record.line_number} has SCALE={text}; expected a positive number")
    return scale


def _find_record_image(record: _Record, directories: list[Path]) -> Path | None:
    """Return the record's image. Only a record without labels may lack one."""
    name = record.fields.get("IMAGE", "").strip('"')
    ansi_name = name.encode(errors="surrogateescape").decode("cp1252", "replace")  # as tpsDig writes on Windows
    candidates = (find_image_file(spelling, directory) for directory in directories for spelling in (name, ansi_name))
    path = next(filter(None, candidates), None)
    if path or not record.has_labels:
        return path
    if not name:
        raise ValueError(f"the record at line {record.line_number} has no IMAGE=")
    raise ValueError(
        f"the image {name} of the record at line {record.line_number} is missing; "
        f"put {PureWindowsPath(name).name} in {directories[0]}"
    )


def _make_annotation(path: Path, image_path: Path, records: list[_Record]) -> Annotation:
    """Flip the y axis. The format does not record whether the EXIF orientation was applied, so both are candidates."""
    image = read_image(image_path, max_side=64)
    size = image.width, image.height
    labels = tuple(str(number) for number in range(1, len(records[0].positions) + 1))
    candidates = []
    for orientation in dict.fromkeys([1, read_orientation(image_path, image.name)]):
        frame_size = orient_size(size, orientation)
        points = [
            LabeledPoint(label, orient_point((x, frame_size[1] - y), frame_size, orientation), str(group_id))
            for group_id, record in enumerate(records, 1)
            for label, (x, y) in zip(labels, record.positions, strict=True)
            if (x, y) != MISSING_POSITION
        ]
        candidates.append(tuple(points))
    name = f"{path} ({os.path.basename(image_path)})"
    try:
        first, *others = select_candidates_in_image(candidates, size)
    except ValueError as error:
        raise ValueError(f"{error} {image_path.name}; coordinates must be in its pixels") from None
    alternative = Annotation(name, image_path, others[0]) if others else None
    return Annotation(name, image_path, first, alternative, labels)
