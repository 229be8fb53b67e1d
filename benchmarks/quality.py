"""Score masks, boxes and landmarks on public data and on augmented scenes. HCM_DATA is the data's root directory."""

import argparse
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from types import SimpleNamespace
from typing import Any

import numpy as np
from loky import ProcessPoolExecutor
from omegaconf import OmegaConf
from PIL import Image
from scipy.io import loadmat

import hcm_torch
from benchmarks import scenes
from benchmarks.grabcut import segment_with_grabcut
from benchmarks.measure import print_table
from hcm_torch.config.data import DataSettings
from hcm_torch.config.settings import Settings, validate_settings
from hcm_torch.data.annotations import Annotation
from hcm_torch.data.dataset import Sample, Split, split_dataset
from hcm_torch.data.registry import open_dataset
from hcm_torch.errors import HcmError, NoObjectError
from hcm_torch.evaluation.metrics import score_image, summarize_metrics

CALTECH_CATEGORIES = ("Faces", "butterfly", "grand_piano", "laptop", "llama", "mandolin", "revolver", "watch")
PCK_THRESHOLD = 0.1  # maximum error of a correct landmark, as a fraction of the landmarks' extent
MASK_HEADER = ["Images", "Accuracy", "IoU", "Box F1"]

Rows = list[dict[str, Any]]  # as `summarize_metrics` takes them
Mapper = Callable[..., Iterable[Any]]  # the built-in `map`, or a process pool's


@dataclass(frozen=True)
class Trainer:
    settings: Settings
    device: str

    def learn(self, images: Sequence[Any]) -> "hcm_torch.Model":
        return hcm_torch.learn(images, self.settings, self.device)


def list_samples(split: Split, name: str, /, **options: Any) -> list[Sample]:
    return open_dataset(DataSettings(name, **options), split).samples


def score_cases(model: "hcm_torch.Model", cases: Sequence[Sample | Image.Image], **search: Any) -> Rows:
    """Score `model` on samples or scenes. `search` overrides its search settings."""
    pairs = [
        (case.path, case.load_ground_truth()) if isinstance(case, Sample) else scenes.split_scene(case)
        for case in cases
    ]
    results = model.stream([image for image, _ in pairs], replace(model.settings.search, **search))
    return [
        {
            "detections": [detection.box for detection in result.detections],
            "metrics": score_image(result, np.asarray(ids)),
        }
        for result, (_, ids) in zip(results, pairs, strict=True)
    ]


def format_metrics(rows: Rows) -> tuple[str, str, str]:
    """Return pixel accuracy, IoU and the F1 score of boxes, in percent."""
    summary = summarize_metrics(rows)
    f1 = 2 * summary["hits"] / max(summary["detections"] + summary["objects"], 1)
    return f"{100 * summary['accuracy']:.2f}", f"{100 * summary['iou']:.1f}", f"{100 * f1:.0f}"


def format_row(label: str, rows: Rows) -> list[object]:
    return [label, len(rows), *format_metrics(rows)]


class Horses:
    """The Weizmann horses, and scenes made from every second one of 113-328."""

    def __init__(self) -> None:
        rng = random.Random(0)
        self.training = [sample.path for sample in list_samples("train", "weizmann")]
        self.test = list_samples("test", "weizmann")
        self.untuned = list_samples("test", "weizmann", split="untuned")
        originals = [scenes.load_scene(sample) for sample in self.untuned[::2]]
        self.clutter = list(map(scenes.load_scene, list_samples("test", "caltech101", category="BACKGROUND_Google")))
        self.gray = [scenes.convert_to_gray(scene) for scene in originals]
        self.tilted = [scenes.rotate_randomly(scene, 15, rng) for scene in originals]
        self.rotated = [scenes.rotate_randomly(scene, 180, rng) for scene in originals]
        self.insets = [scenes.paste_randomly(scene, self.clutter, rng) for scene in originals]
        self.pairs = [
            scenes.concatenate_scenes([rng.choice(rng.choice([originals, self.clutter])) for _ in range(2)])
            for _ in originals
        ]
        self.training_insets = [
            scenes.paste_randomly(scenes.load_scene(sample), self.clutter, rng).convert("RGB")
            for sample in self.test[:24]
        ]


def score_horses(trainer: Trainer, group: str) -> list[list[object]]:
    """Return one `group` of table rows: original, augmented or insets."""
    horses = Horses()
    if group == "insets":
        model = trainer.learn(horses.training_insets)
        return [format_row("Inset, and learned from 24 insets", score_cases(model, horses.insets))]
    model = trainer.learn(horses.training)
    if group == "augmented":
        return [
            format_row("Gray", score_cases(model, horses.gray)),
            format_row("Mirrored and tilted", score_cases(model, horses.tilted)),
            format_row("At any angle", score_cases(model, horses.rotated, rotation=180)),
            format_row("Inset in clutter", score_cases(model, horses.insets)),
            format_row("None, one or two", score_cases(model, horses.pairs)),
            format_row("Clutter alone", score_cases(model, horses.clutter)),
        ]
    table = []
    for label, search in (("", {}), (", `search.count=1`", {"count": 1})):
        rows = score_cases(model, horses.test, **search)
        table += [format_row(f"The 316{label}", rows), format_row(f"113-328{label}", rows[-len(horses.untuned) :])]
    return table


def tabulate_horses(trainer: Trainer, map_jobs: Mapper) -> Iterator[list[object]]:
    for rows in map_jobs(partial(score_horses, trainer), ("original", "augmented", "insets")):
        yield from rows


def score_caltech_category(trainer: Trainer, category: str) -> Rows:
    model = trainer.learn([sample.path for sample in list_samples("train", "caltech101", category=category)])
    samples = list_samples("test", "caltech101", category=category)
    return score_cases(model, [sample for sample in samples if sample.load_ground_truth])


def tabulate_caltech(trainer: Trainer, map_jobs: Mapper) -> Iterator[list[object]]:
    all_rows = []
    results = map_jobs(partial(score_caltech_category, trainer), CALTECH_CATEGORIES)
    for category, rows in zip(CALTECH_CATEGORIES, results, strict=True):
        all_rows += rows
        yield format_row(category, rows)
    yield format_row("All", all_rows)


def compute_grabcut_iou(sample: Sample) -> float:
    mask = segment_with_grabcut(sample.path)
    result: Any = SimpleNamespace(mask=mask, height=mask.shape[0], width=mask.shape[1], detections=[], error=None)
    return score_image(result, sample.load_ground_truth())["iou"]


def score_category(trainer: Trainer, directory: Path) -> dict[str, float]:
    """Learn from every second `NAME.jpg` of `directory`, and score the others against their masks `NAME.png`.

    A refused model is still scored. If there is no model at all, the IoU is 0.
    """
    paths = sorted(directory.glob("*.jpg"))
    samples = [Sample.from_files(directory, path, path.with_suffix(".png")) for path in paths[1::2]]
    is_refused = False
    try:
        model = trainer.learn(paths[::2])
    except NoObjectError as error:
        model = error.model
        is_refused = True
    return {
        "images": len(samples),
        "refused": int(is_refused),
        "iou": summarize_metrics(score_cases(model, samples))["iou"] if model else 0.0,
        "single_iou": summarize_metrics(score_cases(model, samples, count=1))["iou"] if model else 0.0,
        "grabcut_iou": mean(map(compute_grabcut_iou, samples)) if find_spec("cv2") else np.nan,
    }


def list_categories(root: Path) -> list[Path]:
    return sorted({path.parent for path in root.glob("*/*.jpg")})


def tabulate_categories(trainer: Trainer, map_jobs: Mapper, root: Path) -> Iterator[list[object]]:
    def format_scores(label: str, scores: list[dict[str, float]]) -> list[object]:
        counts = [sum(score[key] for score in scores) for key in ("images", "refused")]
        ious = [np.mean([score[key] for score in scores]) for key in ("iou", "single_iou", "grabcut_iou")]
        return [label, *counts, *(f"{100 * iou:.1f}" for iou in ious)]

    directories = list_categories(root)
    all_scores = []
    for directory, score in zip(directories, map_jobs(partial(score_category, trainer), directories), strict=True):
        all_scores.append(score)
        yield format_scores(directory.name, [score])
    yield format_scores("All (mean of categories)", all_scores)


def read_willow_points(image_path: Path) -> np.ndarray:
    return loadmat(image_path.with_suffix(".mat"))["pts_coord"].T


def compute_pck(model: "hcm_torch.Model", labeled_paths: Sequence[Path], test_paths: list[Path]) -> float:
    """Return the percentage of correct keypoints; 0 if the object is not found in a labeled image."""
    annotations = [
        Annotation.from_positions(
            path.name, path, {str(index): (x, y) for index, (x, y) in enumerate(read_willow_points(path))}
        )
        for path in labeled_paths
    ]
    try:
        landmarks = model.landmarks(annotations)
    except HcmError:
        return 0.0
    fractions = []
    for path, result in zip(test_paths, model.stream(test_paths, landmarks=landmarks), strict=True):
        expected = read_willow_points(path)
        positions = result.detections[0].landmarks if result.detections else {}
        predicted = [positions.get(str(index), (np.inf, np.inf)) for index in range(len(expected))]
        fractions.append(np.mean(np.hypot(*(expected - predicted).T) <= PCK_THRESHOLD * np.ptp(expected, axis=0).max()))
    return 100 * mean(fractions)


def score_willow_category(trainer: Trainer, directory: Path) -> list[object]:
    training_paths, test_paths = split_dataset(sorted(directory.glob("*.jpg")), DataSettings())
    model = trainer.learn(training_paths)
    single_pcks = [compute_pck(model, [path], test_paths) for path in training_paths]
    pcks = mean(single_pcks), min(single_pcks), max(single_pcks), compute_pck(model, training_paths[1::3], test_paths)
    return [directory.name, len(test_paths), *(f"{pck:.0f}" for pck in pcks)]


def tabulate_landmarks(trainer: Trainer, map_jobs: Mapper) -> Iterable[list[object]]:
    return map_jobs(partial(score_willow_category, trainer), list_categories(Path(os.environ["HCM_DATA"], "willow")))


TABLES = {
    "horses": (tabulate_horses, ["Weizmann horses", *MASK_HEADER]),
    "objects": (tabulate_caltech, ["Caltech-101", *MASK_HEADER]),
    "landmarks": (tabulate_landmarks, ["WILLOW", "Images", "PCK from one image: mean", "Worst", "Best", "From four"]),
}
CATEGORY_HEADER = ["Category", "Images", "Refused", "IoU", "IoU, `search.count=1`", "GrabCut IoU"]


@contextmanager
def open_job_pool(process_count: int) -> Iterator[Mapper]:
    """Yield an ordered `map` on `process_count` processes, which divide the cores equally and share the device."""
    if process_count == 1:
        yield map
        return
    thread_count = max(1, len(os.sched_getaffinity(0)) // process_count)
    with ProcessPoolExecutor(process_count, env={"OMP_NUM_THREADS": str(thread_count)}) as pool:
        yield pool.map


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, help="default: all, or none with --categories")
    parser.add_argument(
        "--categories",
        nargs="+",
        type=Path,
        default=[],
        metavar="DIRECTORY",
        help="score DIRECTORY/CATEGORY/NAME.jpg against NAME.png, as in $HCM_DATA/tuning",
    )
    parser.add_argument("--evidence", default="edges", help="edges or dinov2")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="model settings, such as seed=1")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="number of parallel processes")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error(f"--jobs {options.jobs} is invalid: expected at least 1")
    for root in options.categories:
        if not list_categories(root):
            parser.error(f"--categories {root} contains no CATEGORY/NAME.jpg")

    overrides = [f"evidence.name={options.evidence}", *options.set]
    settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Settings), OmegaConf.from_dotlist(overrides)))
    trainer = Trainer(validate_settings(settings), options.device)
    description = " ".join([f"evidence={options.evidence}", *options.set])
    with open_job_pool(options.jobs) as map_jobs:
        for name in options.tables or ([] if options.categories else TABLES):
            tabulate_rows, header = TABLES[name]
            print_table(f"Quality on {name}, {description}", header, tabulate_rows(trainer, map_jobs))
        for root in options.categories:
            rows = tabulate_categories(trainer, map_jobs, root)
            print_table(f"Quality on {root.name}, {description}", CATEGORY_HEADER, rows)


if __name__ == "__main__":
    main()
