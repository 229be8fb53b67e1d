"""Version 1 manifests (hcm_torch 0.1.0), which also list the files that a run might have written."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

from hcm_torch.runs.jsonl_io import read_complete_lines, read_json_object

METRIC_KEYS = {"accuracy", "iou", "precision", "recall", "photos", "unscored", "objects", "detections", "hits"}
MASK_DIRECTORIES = ("masks", "instances")


def select_written_names(directory: Path, command: str, names: list[str]) -> list[str]:
    """Return the `names` for which the run's other files show that it wrote them."""
    summary = read_json_object(directory / "summary.json")
    has_summary = {"settings", "device"} <= summary.keys()
    settings = summary["settings"] if has_summary else {}
    mask_names = set()
    is_scored = command == "train" and bool(settings.get("evaluate"))
    for line in read_complete_lines(directory / "results.jsonl"):
        with suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            mask_names.add((row["mask"] or "").removeprefix("masks/"))
            is_scored |= "metrics" in row
    has_sweep_table = next(read_complete_lines(directory / "sweep.csv"), b"").startswith(b'\xef\xbb\xbf"folder","job"')
    is_written = {
        "summary.json": has_summary,
        "metrics.json": is_scored and read_json_object(directory / "metrics.json").keys() == METRIC_KEYS,
        "report.html": Counter(names)["report.html"] > 1,  # It was listed again after it had been written.
        "coco.json": settings.get("export", {}).get("coco", False),
        "detections.csv": settings.get("export", {}).get("csv", False),
        **dict.fromkeys(("sweep.csv", "sweep.png", "sweep.svg"), has_sweep_table),
    }

    def was_written(name: str) -> bool:
        top_directory, _, mask_name = name.partition("/")
        if top_directory not in MASK_DIRECTORIES:
            return is_written.get(name, True)
        # An interrupted run may have written both masks of an image before its row.
        return mask_name in mask_names or all((directory / kind / mask_name).is_file() for kind in MASK_DIRECTORIES)

    return list(filter(was_written, names))
