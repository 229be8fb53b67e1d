"""Kernel launches and host synchronizations on the fake CUDA device. It needs a process of its own, and prints JSON."""

import json
import sys
from pathlib import Path

import torch

import hcm_torch
from tests.devices.fake_device import use_fake_gpu


def count_launches(training_directory: str, test_directory: str, evidence: str) -> dict[str, list[int]]:
    """Return [launches, synchronizations] of learning, and of detection after a warm-up."""
    counts = {}
    with use_fake_gpu() as log:

        def collect_counts() -> list[int]:
            totals = [log.launches.total(), log.synchronizations.total()]
            log.launches.clear()
            log.synchronizations.clear()
            return totals

        settings = hcm_torch.Settings(evidence=hcm_torch.EvidenceSettings(evidence))
        model = hcm_torch.learn(training_directory, settings, "cuda")
        counts["learning"] = collect_counts()
        model.detect(min(Path(test_directory).iterdir()))
        collect_counts()
        model.detect(test_directory)
        counts["inference"] = collect_counts()
    return counts


if __name__ == "__main__":
    torch.set_num_threads(1)  # The fake device intercepts only the calling thread.
    print(json.dumps(count_launches(*sys.argv[1:])))
