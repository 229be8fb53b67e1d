import json

import numpy as np
import pytest
from PIL import Image

from hcm_torch.export.context import ExportContext
from hcm_torch.export.jsonl import make_row
from hcm_torch.export.masks import make_mask_names
from hcm_torch.results import Detection, EnergyTerms, Result, Structure

STRUCTURE = Structure(
    ids=["0.0", "0.1", "1.0", "1.1", "2.0"],
    level=np.array([0, 0, 1, 1, 2]),
    parent=np.array([2, 3, 4, 4, -1]),
    alternative=np.zeros(5, int),
    state=np.zeros((5, 4)),
    top_down=np.zeros(5, bool),
    silhouette=np.ones((20, 40)),
)


@pytest.fixture
def make_result():
    """Return a factory of results whose masks fill the given boxes. The second leaf and its part are missing."""

    def make_result(*boxes, size=(80, 60), error=None, **overrides):
        instances = np.zeros(size[::-1], np.uint16)
        detections = []
        for index, (left, top, right, bottom) in enumerate(boxes):
            instances[top:bottom, left:right] = index + 1
            fields = {
                "score": np.float32(0.9 - 0.1 * index),
                "box": (left, top, right, bottom),
                "mirrored": np.False_,
                "angle": np.float32(-3.04),
                "state": np.tile(np.float32([12.34, 5.67, 35.01, 1.2344]), (5, 1)),
                "present": np.array([True, False, True, False, True]),
                "energy": EnergyTerms(*np.zeros((3, 5))),
                "to_photo": np.eye(2, 3),
            }
            detections.append(Detection(**fields | overrides))
        return Result("", *size, detections, instances, np.zeros((1, 1, 3), np.uint8), STRUCTURE, error)

    return make_result


@pytest.fixture
def write_results(tmp_path):
    """Return a function that writes results.jsonl and the images for results by name, and returns the context."""

    def write_results(results, **context_fields):
        context = ExportContext(tmp_path / "output", tmp_path / "images", **context_fields)
        context.output_directory.mkdir(exist_ok=True)
        rng = np.random.default_rng(0)
        lines = []
        for (name, result), mask_name in zip(results.items(), make_mask_names(list(results)), strict=True):
            lines.append(json.dumps(make_row(result, name, f"masks/{mask_name}")) + "\n")
            image_path = context.image_root / name
            if not result.error and not image_path.exists():
                image_path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(rng.integers(256, size=(result.height, result.width, 3), dtype=np.uint8)).save(
                    image_path
                )
        (context.output_directory / "results.jsonl").write_text("".join(lines))
        return context

    return write_results
