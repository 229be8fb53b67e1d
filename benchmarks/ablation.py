"""Ablation of the hierarchy: one change in each row, as the mean and standard deviation over seeds.

HCM_DATA names the data directory. No image set is refused, and each image gets exactly one detection.
"""

import argparse
import multiprocessing
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import mean, stdev

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy import ndimage, spatial

import hcm_torch
from benchmarks.measure import print_table
from hcm_torch.config.data import DataSettings
from hcm_torch.data.dataset import Split
from hcm_torch.data.registry import open_dataset

VARIANTS: dict[str, dict[str, bool]] = {
    "default": {},
    "random_vocabulary": {"use_random_vocabulary": True},
    "no_coincidence": {"coincidence": False},
    "no_exclusion": {"exclusion": False},
    "no_top_down": {"top_down": False},
    "no_itv": {"itv": False},
    "rigid_parts": {"use_articulation": False},
}
METRICS = {
    "horses": ("IoU", "outline F", "articulation"),
    "cluttered": ("IoU", "outline F"),
    "categories": ("IoU", "outline F"),
}
CATEGORIES = ("grand_piano", "llama")
IMAGE_SIDE = 384
CLUTTERED_TRAINING_COUNT = 12
PRECISION_TOLERANCE = 0.015  # from a leaf to the true outline, in object lengths
RECALL_TOLERANCE = 0.03  # from the true outline to a leaf
BEND_DEGREES = 30.0
BEND_PIVOT = (0.35, 0.4)  # in the object's box; the region to its upper left is rotated
BEND_TRANSITION = 0.2  # object lengths over which the rotation sets in
MIN_DISPLACEMENT = 0.05  # of a leaf that the bend moves, in object lengths
FOLLOWING_TOLERANCE = 0.03

Example = tuple[Image.Image, Image.Image]  # an image and its true mask


def load_examples(split: Split, name: str, category: str | None = None, step: int = 1) -> list[Example]:
    """Return every `step`-th image of a data set. An image without ground truth has an empty mask."""
    settings = DataSettings(name, category=category) if category else DataSettings(name)
    examples = []
    for sample in open_dataset(settings, split).samples[::step]:
        image = ImageOps.contain(Image.open(sample.path).convert("RGB"), (IMAGE_SIDE, IMAGE_SIDE))
        mask = sample.load_ground_truth() == 1 if sample.load_ground_truth else np.zeros((1, 1), bool)
        examples.append((image, Image.fromarray(mask).resize(image.size)))
    return examples


def paste_on_clutter(example: Example, clutter: Sequence[Example], rng: random.Random) -> Example:
    """Return `example` reduced to 50 to 75%, at a random position on one of the images of `clutter`."""
    scale = rng.uniform(0.5, 0.75)
    width, height = (round(length * scale) for length in example[0].size)
    corner = (rng.randint(0, IMAGE_SIDE - width), rng.randint(0, IMAGE_SIDE - height))
    image = rng.choice(clutter)[0].resize((IMAGE_SIDE, IMAGE_SIDE))
    mask = Image.new("1", image.size)
    for canvas, source in zip((image, mask), example, strict=True):
        canvas.paste(source.resize((width, height)), corner)
    return image, mask


def load_splits(dataset: str, step: int) -> list[tuple[list[Example], list[Example]]]:
    """Return the training and test examples of each model that is learned for `dataset`."""
    if dataset == "categories":
        return [
            (load_examples("train", "caltech101", name), load_examples("test", "caltech101", name))
            for name in CATEGORIES
        ]
    horses = load_examples("test", "weizmann", step=step)
    if dataset == "horses":
        return [(load_examples("train", "weizmann"), horses)]
    rng = random.Random(0)
    clutter = load_examples("test", "caltech101", "BACKGROUND_Google")
    pasted = [paste_on_clutter(horse, clutter, rng) for horse in horses]
    return [(pasted[:CLUTTERED_TRAINING_COUNT], pasted[CLUTTERED_TRAINING_COUNT:])]


def get_leaf_positions(result: "hcm_torch.Result") -> np.ndarray:
    """Return [leaf] x + iy of the best detection's leaves, with NaN for a missing one."""
    is_leaf = result.structure.level == 0
    if not result.detections:
        return np.full(is_leaf.sum(), np.nan, complex)
    detection = result.detections[0]
    return np.where(detection.present, detection.state[:, :2] @ (1, 1j), np.nan)[is_leaf]


def unbend_points(points: np.ndarray, box: tuple[int, int, int, int]) -> np.ndarray:
    """Map complex `points` of a bent image to the original, in which the object has the bounding `box`."""
    left, top, right, bottom = box
    offsets = points - complex(left + BEND_PIVOT[0] * (right - left), top + BEND_PIVOT[1] * (bottom - top))
    scaled = offsets / (BEND_TRANSITION * max(right - left, bottom - top))
    weights = np.clip(0.3 - scaled.real, 0, 1) * np.clip(1.4 - scaled.imag, 0, 1)
    return np.asarray(points + offsets * (np.exp(1j * np.radians(BEND_DEGREES) * weights) - 1))


def score_articulation(model: "hcm_torch.Model", example: Example, result: "hcm_torch.Result") -> list[bool]:
    """Bend a left-facing horse's neck down, and return whether each leaf that this moves follows it."""
    image, mask = example
    box = mask.getbbox() or (0, 0, *mask.size)
    rows, columns = np.mgrid[: image.height, : image.width]
    sources = unbend_points(columns + 1j * rows, box)
    coordinates = [sources.imag, sources.real]
    bands = [ndimage.map_coordinates(np.asarray(band), coordinates, order=1, mode="nearest") for band in image.split()]
    (bent,) = model.detect([np.dstack(bands)], replace(model.settings.search, count=1))
    before = get_leaf_positions(result)
    length = max(box[2] - box[0], box[3] - box[1])
    is_moved = np.abs(unbend_points(before, box) - before) > MIN_DISPLACEMENT * length
    errors = np.abs(unbend_points(get_leaf_positions(bent), box) - before)
    return list(errors[is_moved] <= FOLLOWING_TOLERANCE * length)


def score_result(result: "hcm_torch.Result", truth: np.ndarray) -> tuple[float, float, float]:
    """Return the IoU of the mask, and the precision and recall of the leaves against the outline of `truth`."""
    if not result.detections or not truth.any():
        return 0.0, 0.0, 0.0
    positions = get_leaf_positions(result)
    leaves = np.column_stack([positions.real, positions.imag])[~np.isnan(positions)]
    outline = np.argwhere(truth & ~ndimage.binary_erosion(truth))[:, ::-1] + 0.5
    distances = spatial.distance.cdist(leaves, outline) / np.ptp(outline, axis=0).max()
    iou = (truth & result.mask).sum() / (truth | result.mask).sum()
    precision = (distances.min(1) <= PRECISION_TOLERANCE).sum() / max(len(leaves), 1)
    return iou, precision, (distances.min(0, initial=np.inf) <= RECALL_TOLERANCE).mean()


def evaluate_variant(variant: str, dataset: str, seed: int, step: int) -> list[float]:
    """Return the `METRICS` of `dataset`, in percent."""
    torch.set_num_threads(1)
    settings = hcm_torch.Settings(seed=seed)
    settings.learn = replace(settings.learn, refuse=False, **VARIANTS[variant])  # type: ignore[arg-type]
    scores = []
    is_following: list[bool] = []
    for training, test in load_splits(dataset, step):
        model = hcm_torch.learn([image for image, _ in training], settings)
        results = model.detect([image for image, _ in test], replace(settings.search, count=1))
        scores += [score_result(result, np.asarray(mask)) for result, (_, mask) in zip(results, test, strict=True)]
        if dataset == "horses":
            for example, result in zip(test, results, strict=True):
                is_following += score_articulation(model, example, result)
    iou, precision, recall = 100 * np.mean(scores, 0)
    outline = 2 * precision * recall / max(precision + recall, 1e-9)
    articulation = 100 * sum(is_following) / max(len(is_following), 1)
    return [float(iou), float(outline), articulation][: len(METRICS[dataset])]


def format_spread(values: Sequence[float]) -> str:
    return f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--datasets", nargs="+", choices=METRICS, default=list(METRICS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--step", type=int, default=7, help="use every STEP-th test horse")
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    options = parser.parse_args()
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        scores = {
            (variant, dataset): pool.map(partial(evaluate_variant, variant, dataset, step=options.step), options.seeds)
            for variant in options.variants
            for dataset in options.datasets
        }

        def format_row(variant: str) -> list[str]:
            columns = (values for dataset in options.datasets for values in zip(*scores[variant, dataset], strict=True))
            return [variant, *map(format_spread, columns)]

        header = [f"{dataset}: {metric}" for dataset in options.datasets for metric in METRICS[dataset]]
        print_table("Ablation", ["Variant", *header], map(format_row, options.variants))


if __name__ == "__main__":
    main()
