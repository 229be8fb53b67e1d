"""The inference report's summary of each line of `results.jsonl`, and the selection of images for its gallery."""

import json
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from hcm_torch.export.jsonl import Row
from hcm_torch.visualization.figures.layout import sample_evenly

MAX_GALLERY_IMAGES = 24
MIN_GALLERY_IMAGES = 4
MAX_GALLERY_PIXELS = 60_000_000  # over all gallery images, whose decoding dominates the report's cost


@dataclass(frozen=True, slots=True)
class ReportRow:
    image: str
    offset: int  # of the line in the file, in bytes, so that parses need not be held in memory
    pixel_count: int
    detection_count: int = 0
    score: float | None = None  # the lowest of the detections' scores
    mask: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def outcome(self) -> str:
        return "unreadable" if self.error else ("none", "one", "several")[min(self.detection_count, 2)]


def read_report_rows(path: Path) -> list[ReportRow]:
    """Read `path`, sorted for review: unreadable images, then those without detections, then by ascending score."""
    with path.open("rb") as file:
        rows = [_summarize_row(json.loads(line), file.tell() - len(line)) for line in file if line.strip()]
    return sorted(rows, key=lambda row: (not row.error, row.detection_count > 0, row.score or 0.0, row.image))


def read_full_row(path: Path, row: ReportRow) -> Row:
    """Read the line of `path` that `row` summarizes."""
    with path.open("rb") as file:
        file.seek(row.offset)
        return json.loads(file.readline())


def _summarize_row(row: Row, offset: int) -> ReportRow:
    scores = [detection["score"] for detection in row["detections"]]
    metrics_errors = [row["metrics_error"]] if row.get("metrics_error") else []
    return ReportRow(
        image=row["image"],
        offset=offset,
        pixel_count=0 if row.get("error") else row["width"] * row["height"],
        detection_count=len(scores),
        score=min(scores, default=None),
        mask=row["mask"],
        metrics=row.get("metrics", {}),
        error=row.get("error"),
        warnings=(*row.get("warnings", ()), *metrics_errors),
    )


def select_gallery_rows(rows: list[ReportRow]) -> list[ReportRow]:
    """Select a bounded subset of `rows`, which are in the order of `read_report_rows`, and keep that order.

    Candidates are taken round-robin from the lowest scores, an even sample of all scores, images without detections
    and the lowest IoUs, so that no category displaces the others.
    """
    readable = [row for row in rows if not row.error]
    detected = [row for row in readable if row.detection_count]
    empty = [row for row in readable if not row.detection_count]
    by_iou = sorted((row for row in readable if "iou" in row.metrics), key=lambda row: row.metrics["iou"])
    queues = [detected[:MAX_GALLERY_IMAGES], sample_evenly(detected[::-1], 9), sample_evenly(empty, 3), by_iou[:3]]
    candidates = [row for group in zip_longest(*queues) for row in group if row]
    candidates += sample_evenly(empty, MAX_GALLERY_IMAGES)

    selected_offsets: set[int] = set()
    pixel_count = 0
    for row in candidates:
        if len(selected_offsets) == MAX_GALLERY_IMAGES:
            break
        is_affordable = pixel_count + row.pixel_count <= MAX_GALLERY_PIXELS
        if row.offset not in selected_offsets and (is_affordable or len(selected_offsets) < MIN_GALLERY_IMAGES):
            selected_offsets.add(row.offset)
            pixel_count += row.pixel_count
    return [row for row in readable if row.offset in selected_offsets]
