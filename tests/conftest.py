import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from torch.nn.functional import pad

import hcm_torch
from hcm_torch.data.demo import make_demo_image
from hcm_torch.detection.mixture import join_components
from hcm_torch.runs.startup import retain_freed_memory

retain_freed_memory()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The path of a model of the demo's twelve training images. HCM_TEST_CHECKPOINT names one to reuse."""
    if os.environ.get("HCM_TEST_CHECKPOINT"):
        return Path(os.environ["HCM_TEST_CHECKPOINT"])
    path = tmp_path_factory.mktemp("model") / "model.pt"
    hcm_torch.learn([make_demo_image(index)[0] for index in range(12)]).save(path)
    return path


@pytest.fixture
def model(checkpoint):
    return hcm_torch.load(checkpoint)


@pytest.fixture(scope="session")
def mixture_checkpoint(tmp_path_factory):
    """The committed demo model twice: component 0 wins where the animal is not mirrored, and component 1 elsewhere.

    Component 1 has a larger frame, so that the two differ in their coordinates and in the scales that they search.
    """
    model = hcm_torch.load(Path(__file__).parent / "fixtures/version1/model.pt", "cpu")
    first = replace(model.known, mirror_penalty=0.2)
    segmentation = replace(
        first.segmentation,
        shape_prior=pad(first.segmentation.shape_prior, (8,) * 4),
        exemplar_masks=pad(first.segmentation.exemplar_masks, (4,) * 4),
    )
    second = replace(
        first,
        mirror_penalty=-0.2,
        segmentation=segmentation,
        calibration=replace(first.calibration, score_threshold=first.calibration.score_threshold + 0.2),
        landmark_exemplars=pad(first.landmark_exemplars, (2,) * 4),
    )
    (record,) = model.record.components
    records = (replace(record, used=record.used[:7]), replace(record, used=record.used[7:]))
    path = tmp_path_factory.mktemp("mixture") / "model.pt"
    mixture = hcm_torch.Model(
        join_components([first, second]), model.settings, replace(model.record, components=records)
    )
    mixture.save(path)
    return path


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HCM_DATA"):
        pytest.skip("HCM_DATA is not set")
    return Path(os.environ["HCM_DATA"])
