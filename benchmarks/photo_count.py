"""Accuracy and time against the number of training images, on Weizmann horses that no model was trained on."""

import argparse
import json
import re
import tempfile
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from benchmarks.measure import print_table, run_python
from hcm_torch.data.weizmann import SPLITS


@dataclass(frozen=True)
class Scores:
    seconds: float  # of learning
    megabytes: float  # peak memory of train.py
    horses: dict[int, dict[str, float]]  # each test image's metrics, by its number

    def compute_percentage(self, metric: str, image_numbers: Container[int]) -> float:
        return 100 * mean(scores[metric] for number, scores in self.horses.items() if number in image_numbers)


def train_and_score(overrides: list[str]) -> Scores:
    """`overrides` go to train.py. Inference inherits the data set and the search from the checkpoint."""
    device = [override for override in overrides if override.startswith("device=")]
    with tempfile.TemporaryDirectory() as root:
        training = run_python("train.py", "data=weizmann", f"out={root}/model", *overrides)
        run_python("infer.py", f"ckpt={root}/model", f"out={root}/test", *device)
        summary = json.loads(Path(root, "model/summary.json").read_bytes())
        rows = map(json.loads, Path(root, "test/results.jsonl").read_bytes().splitlines())
        horses = {int(re.findall(r"\d{3}", row["image"])[-1]): row["metrics"] for row in rows}
    return Scores(summary["seconds"]["total"], training.megabytes, horses)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photo_count", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for train.py, such as data.draw=1 or device=cpu")
    parser.add_argument("--counts", default="6,12,50,200", help="default: %(default)s")
    options = parser.parse_args()
    runs = {
        count: train_and_score([f"data.train_count={count}", *options.overrides]) for count in options.counts.split(",")
    }
    held_out = set.intersection(*(set(scores.horses) for scores in runs.values()))
    groups = {f"{len(held_out)} held out": held_out}
    if untuned := held_out & set(SPLITS["untuned"]):
        groups[f"the {len(untuned)} of them in 113-328"] = untuned
    header = [f"{metric}, {name}" for name in groups for metric in ("Accuracy", "IoU")]
    rows = (
        [
            count,
            *(
                f"{scores.compute_percentage(metric, image_numbers):.1f}"
                for image_numbers in groups.values()
                for metric in ("accuracy", "iou")
            ),
            f"{scores.seconds:.1f}",
            f"{scores.megabytes:,.0f}",
        ]
        for count, scores in runs.items()
    )
    print_table("More training images", ["Images", *header, "Learning, s", "Peak MB"], rows)


if __name__ == "__main__":
    main()
