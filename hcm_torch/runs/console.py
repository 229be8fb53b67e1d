"""Console output that the runs share."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from hcm_torch.data.file_discovery import format_skipped_files
from hcm_torch.data.registry import ImageDataset

Item = TypeVar("Item")

METRIC_LABELS = {"accuracy": "pixel accuracy", "iou": "IoU", "precision": "box precision", "recall": "box recall"}


def show_progress(items: Iterable[Item], title: str, total: int, initial: int = 0) -> Iterable[Item]:
    """Wrap `items` in a progress bar if standard error is a terminal."""
    return tqdm(items, title, total, initial=initial, unit="image", leave=False, disable=None, dynamic_ncols=True)


def print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_dataset(dataset: ImageDataset) -> None:
    print(f"{format_count(len(dataset.samples), 'image')} in {dataset.root}")
    if dataset.skipped_files:
        print(f"Skipped: {format_skipped_files(dataset.skipped_files)}")


def print_metrics(metrics: dict[str, Any]) -> None:
    values = [f"{label} {metrics[key]:.1%}" for key, label in METRIC_LABELS.items() if metrics[key] is not None]
    title = "Training score against" if metrics.get("training_images") else "Against"
    print(f"{title} {format_count(metrics['photos'], 'ground-truth mask')}: {', '.join(values)}")
    if training_image_count := metrics.get("training_images"):
        print(
            f"The model was learned from {training_image_count:,} of these images. "
            "To score held-out images only, train with data.train_count=N"
        )


def print_refusal(refusal: str | None) -> None:
    """Warn about a model whose training images failed the common-object test."""
    if refusal is not None:
        print_warning(f"this model was forced with learn.refuse=false, and its results may be meaningless: {refusal}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignments: str) -> None:
    """`alignments` has a `<` or `>` for each column."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        cells = zip(line, alignments, widths, strict=True)
        print("  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells).rstrip())
    print()
