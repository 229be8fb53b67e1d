"""The summary.json of a training run, and its console form."""

import os
import platform
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import TYPE_CHECKING, Any

from hcm_torch.data.registry import ImageDataset
from hcm_torch.runs.config import TrainConfig
from hcm_torch.runs.console import format_count, print_table

if TYPE_CHECKING:
    from hcm_torch import Model

TABLE_2_COLUMNS = {
    "level": "Level",
    "compositions": "Compositions",
    "clusters": "Clusters",
    "after_coincidence": "Suspicious coincidence",
    "after_exclusion": "Competitive exclusion",
    "seconds": "Time",
}
REPORTED_PACKAGES = ("hcm-torch", "torch", "numpy", "pillow", "PyMaxflow", "hydra-core")
MAX_PRINTED_NAMES = 12  # of the images of a component or of a reason for exclusion; summary.json has all of them


def make_training_summary(model: "Model", dataset: ImageDataset, config: TrainConfig, seconds: float) -> dict[str, Any]:
    record = model.record
    names = {str(sample.path): sample.name for sample in dataset.samples}
    root_prefix = os.path.join(dataset.root, "")

    def get_relative_name(path: str) -> str:
        return names.get(path, path)  # A resumed model may have been learned before the directory was moved.

    return {
        "table_2": [{key: getattr(level, key) for key in TABLE_2_COLUMNS} for level in record.vocabularies],
        "model": {
            "leaves": model.structure.leaf_count,
            "parts": len(model.structure.ids) - model.structure.leaf_count,
            "added_top_down": int(model.structure.top_down.sum()),
            "fingerprint": model.fingerprint,
        },
        "components": [
            {
                "leaves": model.structure.select_component(index).leaf_count,
                "used": list(map(get_relative_name, component.used)),
            }
            for index, component in enumerate(record.components)
        ],
        "refusal": record.refusal,
        "consistency_score": record.consistency_score,
        "estimated_iou": record.estimated_iou,
        "warnings": list(record.warnings),
        "root_scores": [float(root.score) for root in record.roots],
        "photos": {
            "root": str(dataset.root),
            "used": list(map(get_relative_name, record.used)),
            "left_out": {
                get_relative_name(path): reason.replace(root_prefix, "") for path, reason in record.left_out.items()
            },
            "passed_over": dataset.skipped_files,
        },
        "seconds": record.seconds | {"total": seconds},
        "settings": asdict(config),
        "versions": _get_versions(),
        "device": str(model.device),
    }


def print_training_summary(summary: dict[str, Any]) -> None:
    print_table(list(TABLE_2_COLUMNS.values()), map(_format_level, summary["table_2"]), ">" * len(TABLE_2_COLUMNS))
    model = summary["model"]
    images = summary["photos"]
    print(
        f"Learned {format_count(model['parts'], 'part')} over {model['leaves']} leaves "
        f"from {format_count(len(images['used']), 'image')} in {summary['seconds']['total']:.1f} s "
        f"on {summary['device']}"
    )
    if summary["estimated_iou"] is not None:
        print(f"Estimated mask IoU, without labels: about {summary['estimated_iou']:.0%}")
    if len(summary["components"]) > 1:
        for index, component in enumerate(summary["components"]):
            names = component["used"]
            print(f"Component {index} ({format_count(len(names), 'image')}): {_format_names(names)}")
        print("The report shows the components. To name them, run infer.py with classes=[NAME,...]")
    names_by_reason = defaultdict(list)
    for name, reason in images["left_out"].items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        print(f"Excluded ({reason}): {_format_names(names)}")
    scores = summary["root_scores"]
    if len(scores) > 1:
        selected = summary["settings"]["learn"]["root"]
        others = [f"learn.root={index} ({score:.2f})" for index, score in enumerate(scores) if index != selected]
        print(f"Selected learn.root={selected} (score {scores[selected]:.2f}). Other hypotheses: {', '.join(others)}")


def _format_names(names: list[str]) -> str:
    remainder = f" and {len(names) - MAX_PRINTED_NAMES:,} more" if len(names) > MAX_PRINTED_NAMES else ""
    return ", ".join(names[:MAX_PRINTED_NAMES]) + remainder


def _format_level(level: dict[str, Any]) -> list[str]:
    """As in the paper's Table 2, level 0 has only a vocabulary size."""
    number, *counts, vocabulary_size, seconds = level.values()
    formatted_counts = [f"{count:,}" if number else "" for count in counts]
    return [str(number), *formatted_counts, f"{vocabulary_size:,}", f"{seconds:.1f} s"]


def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in REPORTED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # A checkout has no package metadata.
            versions[package] = metadata.version(package)
    return versions
