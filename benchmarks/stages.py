"""A sampling profiler that attributes time to stages by the modules on the call stack."""

import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# The first entry whose module or package is anywhere on the stack gets the sample. Otherwise the stage is the
# innermost subpackage of hcm_torch, so a new module or package needs no entry.
STAGES = {
    "importlib": "imports",
    "hcm_torch.visualization": "report",
    "hcm_torch.export": "writing",
    "json": "writing",
    "hcm_torch.data": "decoding",
    "hcm_torch.landmarks": "landmarks",
    "hcm_torch.learning.top_down": "top-down",
    "hcm_torch.learning.bottom_up": "bottom-up",
    "hcm_torch.learning.discovery.seed_mining": "template mining",
    "hcm_torch.features.backbones": "backbone",
    "hcm_torch.features.image_batch": "resampling",
    "hcm_torch.detection.template_matching": "template search",
    "hcm_torch.parsing": "parsing",
    "hcm_torch.segmentation.graph_cut": "minimum cut",
}
UTILITY_PACKAGES = ("ops",)  # attributed to their callers
OTHER_STAGE = "other"
SAMPLING_INTERVAL = 0.002  # seconds


def classify_modules(modules: list[str]) -> str:
    """Return the stage of a call stack, given its `modules` from the innermost outward."""
    joined = " " + ". ".join(modules) + "."
    for prefix, stage in STAGES.items():
        if f" {prefix}." in joined:
            return stage
    packages = (module.split(".")[1] for module in modules if module.startswith("hcm_torch."))
    return next((package for package in packages if package not in UTILITY_PACKAGES), OTHER_STAGE)


def classify_frame(frame: FrameType | None) -> str:
    modules = []
    while frame:
        modules.append(frame.f_globals.get("__name__") or "")
        frame = frame.f_back
    return classify_modules(modules)


@contextmanager
def profile_stages() -> Iterator[dict[str, float]]:
    """Yield seconds by stage. A C call delays the signal, so each sample is weighted by the time since the last."""
    seconds = defaultdict[str, float](float)
    last_time = time.perf_counter()

    def record_sample(_: int, frame: FrameType | None) -> None:
        nonlocal last_time
        elapsed = time.perf_counter() - last_time
        seconds[classify_frame(frame)] += elapsed
        last_time = time.perf_counter()

    signal.signal(signal.SIGALRM, record_sample)
    signal.setitimer(signal.ITIMER_REAL, SAMPLING_INTERVAL, SAMPLING_INTERVAL)
    try:
        yield seconds
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
