"""The `data` configuration group."""

from dataclasses import dataclass


@dataclass
class DataSettings:
    """A dataset and its split. `open_dataset` validates the values."""

    name: str = "demo"  # demo, folder, weizmann or caltech101
    root: str | None = None  # A directory or one image. Public datasets default to $HCM_DATA, else data/.
    split: str | None = None  # The images to score: test, val (weizmann and demo) or untuned (weizmann).
    category: str = "butterfly"  # caltech101 only.
    masks: str | None = None  # data=folder only: ground-truth masks, named like the images.
    train_count: int | None = None  # Number of training images, from 1. Unset: 12, or all for data=folder.
    draw: int | None = None  # Seed of a random selection of training images. Unset: the standard selection.
    url: str | None = None  # Source of a missing public dataset. Unset: no download.
