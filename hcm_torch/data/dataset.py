"""The dataset types, and the selection of training and evaluation images."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from hcm_torch.config.data import DataSettings
from hcm_torch.data.ground_truth import read_ground_truth
from hcm_torch.errors import HcmError

Split: TypeAlias = Literal["train", "test", "val"]
DEFAULT_TRAIN_COUNT = 12  # As in the paper.

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """One image of a dataset."""

    name: str  # Relative to the dataset's root, with forward slashes.
    path: Path
    load_ground_truth: Callable[[], np.ndarray] | None = None  # Returns ids [h, w] as `read_ground_truth` does.
    ground_truth_path: Path | None = None  # An input file, which a run must not replace.

    @classmethod
    def from_files(cls, root: Path, path: Path, mask_path: Path | None = None) -> "Sample":
        """Create the sample of the image `path` under `root`, with an optional ground-truth mask file."""
        load_ground_truth = partial(read_ground_truth, mask_path) if mask_path else None
        return cls(path.relative_to(root).as_posix(), path, load_ground_truth, mask_path)


@dataclass(frozen=True)
class ImageDataset:
    """The images of one split."""

    root: Path
    samples: list[Sample]
    skipped_files: dict[str, int] = field(default_factory=dict)  # Counts by reason, such as ".txt".
    warnings: tuple[str, ...] = ()  # Messages for the console, such as the reason that no image is scored.


def get_train_count(settings: DataSettings, available_count: int) -> int:
    """Return `data.train_count` or its default. Raises HcmError unless it is from 1 to `available_count`."""
    count = DEFAULT_TRAIN_COUNT if settings.train_count is None else settings.train_count
    if not 0 < count <= available_count:
        raise HcmError(f"data.train_count={count} is out of range: expected from 1 to {available_count}")
    return count


def shuffle_items(items: Sequence[T], seed: int | None) -> list[T]:
    """Return a seeded permutation of `items`, or their own order if `seed` is None."""
    return list(items) if seed is None else random.Random(seed).sample(items, len(items))


def split_dataset(items: Sequence[T], settings: DataSettings) -> tuple[list[T], list[T]]:
    """Return the training items and the remainder, both in input order.

    The training items are evenly spaced, or random with the seed `data.draw`. For one seed, a larger
    `data.train_count` selects a superset.
    """
    count = get_train_count(settings, len(items))
    if settings.draw is None:
        training_indices = set(np.linspace(0, len(items) - 1, count).astype(int).tolist())
    else:
        training_indices = set(shuffle_items(range(len(items)), settings.draw)[:count])
    training_items = [items[index] for index in sorted(training_indices)]
    return training_items, [item for index, item in enumerate(items) if index not in training_indices]


def select_evaluation_split(splits: Mapping[str, T], settings: DataSettings, split: Split) -> T:
    """Return the entry of `splits` that `data.split` names. The default is `split` if present, else "test"."""
    name = settings.split or (split if split in splits else "test")
    if name not in splits:
        raise HcmError(f"data={settings.name} has no split {name!r}; it has: {', '.join(splits)}")
    return splits[name]


def warn_of_missing_ground_truth(samples: Sequence[Sample], directory: Path) -> tuple[str, ...]:
    """Return a warning if any of a public dataset's `samples` lacks its annotation in `directory`."""
    missing_count = sum(sample.load_ground_truth is None for sample in samples)
    if not missing_count:
        return ()
    if missing_count == len(samples):
        return (f"nothing was scored: no image has a ground-truth annotation in {directory}",)
    return (f"{missing_count} of {len(samples)} images were not scored: no usable annotation in {directory}",)
