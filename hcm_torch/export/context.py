"""What the exports need beyond the rows of `results.jsonl`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hcm_torch.config.classes import DEFAULT_CLASS_NAME
from hcm_torch.export.jsonl import Row


@dataclass(frozen=True)
class ExportContext:
    """The locations, names and scales of one inference run."""

    output_directory: Path  # contains results.jsonl
    image_root: Path  # a directory, or the only image
    landmark_names: Sequence[str] = ()  # in labeling order
    class_names: Sequence[str | None] = (DEFAULT_CLASS_NAME,)  # by model component; None for a dropped one
    default_scale: float | None = None  # units per pixel
    image_scales: Mapping[str, float] = field(default_factory=dict)  # units per pixel by image name

    @property
    def classes(self) -> list[str]:
        """The distinct class names. Components with equal names form one class."""
        return list(dict.fromkeys(name for name in self.class_names if name is not None))

    def get_class_index(self, detection: Row) -> int:
        """Return the index in `classes` of a detection in a row."""
        return self.classes.index(str(self.class_names[detection["component"]]))

    def get_image_path(self, row: Row) -> Path:
        return self.image_root if self.image_root.is_file() else self.image_root / row["image"]

    def get_scale(self, row: Row) -> float | None:
        """Return the units per pixel of the row's image, or None if unknown."""
        return self.image_scales.get(row["image"], self.default_scale)
