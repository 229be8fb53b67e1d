"""Labeled points on an image, independent of the file format that they came from."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from hcm_torch.data.image_io import ImageSource

MAX_OUTSIDE_FRACTION = 0.25  # Distance by which a point may lie outside the image, relative to its longer side.


@dataclass(frozen=True)
class LabeledPoint:
    """One annotated point."""

    label: str
    position: tuple[float, float]  # (x, y) in pixels of the displayed image; may lie slightly outside it
    group_id: str | None = None  # Points with equal ids belong to one instance.


@dataclass(frozen=True)
class Annotation:
    """The annotated points of one image, in labeling order.

    A label occurs at most once in a group, but may repeat among the points without a `group_id`.

    `exif_alternative` is set when the image has an EXIF orientation and the file does not determine whether the
    labeling tool applied it. `points` then assumes that it did, and `exif_alternative.points` that it did not. Both
    are in the displayed frame, and the image content must decide between them.
    """

    name: str
    image: ImageSource
    points: tuple[LabeledPoint, ...]
    exif_alternative: "Annotation | None" = None
    declared_labels: tuple[str, ...] = ()  # The file's own list of landmarks, which includes those it has no point for.

    @classmethod
    def from_positions(
        cls, name: str, image: ImageSource, positions: Mapping[str, tuple[float, float]]
    ) -> "Annotation":
        """Create an annotation of ungrouped points from (x, y) `positions` by label."""
        return cls(name, image, tuple(LabeledPoint(label, position) for label, position in positions.items()))

    @property
    def point_groups(self) -> tuple[tuple[LabeledPoint, ...], ...]:
        """The points by `group_id`, in order of first occurrence. All ungrouped points form one entry."""
        group_ids = dict.fromkeys(point.group_id for point in self.points)
        return tuple(tuple(point for point in self.points if point.group_id == group_id) for group_id in group_ids)


def order_labels(annotations: Iterable[Annotation]) -> list[str]:
    """Merge the labeling orders of `annotations`. Declared orders take precedence, then earlier annotations.

    A new label is inserted before the next known label of its annotation, so that a point that the first annotation
    lacks keeps its index.
    """
    annotations = list(annotations)
    sequences = [annotation.declared_labels for annotation in annotations]
    sequences += [tuple(dict.fromkeys(point.label for point in annotation.points)) for annotation in annotations]
    labels: list[str] = []
    for sequence in sequences:
        index = len(labels)
        for label in reversed(sequence):
            if label in labels:
                index = labels.index(label)
            else:
                labels.insert(index, label)
    return labels


def find_image_file(recorded_path: str, directory: Path) -> Path | None:
    """Resolve an annotation file's `recorded_path`, which may come from another computer, against `directory`.

    The whole path is tried first, and then with its leading components removed one by one. Names may differ in
    case and Unicode composition, as on Windows and macOS.
    """
    parsed_path = PureWindowsPath(recorded_path)  # Accepts both separators.
    if os.path.isfile(directory / parsed_path.as_posix()):
        return directory / parsed_path.as_posix()
    parts = parsed_path.parts[1:] if parsed_path.anchor else parsed_path.parts
    candidates = (_resolve_components(directory, parts[start:]) for start in range(len(parts)))
    return next((path for path in candidates if path and os.path.isfile(path)), None)


def _resolve_components(path: Path, components: Sequence[str]) -> Path | None:
    for component in components:
        if not os.path.exists(path / component):
            names = os.listdir(path) if os.path.isdir(path) and os.access(path, os.R_OK) else []
            matches = [name for name in names if _normalize_name(name) == _normalize_name(component)]
            if len(matches) != 1:
                return None
            component = matches[0]
        path /= component
    return path


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def select_candidates_in_image(
    candidates: list[tuple[LabeledPoint, ...]], size: tuple[int, int]
) -> list[tuple[LabeledPoint, ...]]:
    """Keep the point sets that lie within the image's margin. Raises ValueError if none does."""
    margin = MAX_OUTSIDE_FRACTION * max(size)

    def is_outside(point: LabeledPoint) -> bool:
        x, y = point.position
        return not (-margin <= x <= size[0] + margin and -margin <= y <= size[1] + margin)

    if selected := [points for points in candidates if not any(map(is_outside, points))]:
        return selected
    outlier = next(filter(is_outside, candidates[0]))
    x, y = outlier.position
    raise ValueError(
        f"the point {outlier.label!r} at ({x:g}, {y:g}) is more than {margin:g} pixels outside "
        f"the {size[0]} x {size[1]} image"
    )
