"""Lower bounds on real images, a few points below the scores of the default settings."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import hcm_torch
from hcm_torch.config.data import DataSettings
from hcm_torch.data.registry import open_dataset
from hcm_torch.evaluation.metrics import score_image


@pytest.fixture(scope="module")
def horse_model(real_data):
    return hcm_torch.learn([sample.path for sample in open_dataset(DataSettings("weizmann"), "train").samples])


@pytest.fixture(scope="module")
def horses(real_data):
    return open_dataset(DataSettings("weizmann", split="untuned"), "test").samples[::7]


@pytest.fixture(scope="module")
def clutter(real_data):
    return sorted((real_data / "caltech101/101_ObjectCategories/BACKGROUND_Google").glob("*.jpg"))


def compute_mean_scores(results, ground_truths):
    scores = [score_image(result, ground_truth) for result, ground_truth in zip(results, ground_truths, strict=True)]
    return {name: np.mean([score[name] for score in scores]) for name in ("accuracy", "iou")}


def test_horses_are_segmented(horse_model, horses):
    scores = compute_mean_scores(
        horse_model.detect([sample.path for sample in horses]), [sample.load_ground_truth() for sample in horses]
    )
    assert scores["accuracy"] > 0.935, scores
    assert scores["iou"] > 0.75, scores


def test_mirrored_gray_horses_are_segmented(horse_model, horses):
    results = horse_model.detect(ImageOps.mirror(Image.open(sample.path)).convert("L") for sample in horses)
    assert compute_mean_scores(results, [sample.load_ground_truth()[:, ::-1] for sample in horses])["iou"] > 0.57


def test_most_clutter_has_no_detection(horse_model, clutter):
    assert sum(bool(result.detections) for result in horse_model.detect(clutter[:30])) <= 9


def test_learning_from_clutter_is_refused(clutter):
    with pytest.raises(hcm_torch.NoObjectError):
        hcm_torch.learn(clutter[:12])
