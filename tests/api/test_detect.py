import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pytest import approx

from hcm_torch import Model, SearchSettings
from hcm_torch.data.demo import make_demo_image
from tests.api.samples import compute_demo_iou, compute_iou, make_images, make_scenery

BEST_PARSE = SearchSettings(count=1)


def compute_leaf_distance(model, a, b, transform):
    """Return the median distance of the leaves of `b` from those of `a` under `transform`, over the size of `b`."""
    is_shared = (a.present & b.present)[: model.structure.leaf_count]
    first, second = (detection.state[: len(is_shared)][is_shared, :2] for detection in (a, b))
    return np.median(np.linalg.norm(transform(first) - second, axis=1)) / np.ptp(second, axis=0).max()


def test_unseen_images_are_segmented(model, device):
    assert compute_demo_iou(model.to(device)) > 0.8


def test_images_without_the_object_have_no_detections(model):
    results = model.detect([Image.new("RGB", (320, 240), "gray"), *map(make_scenery, range(8))])
    assert [result.detections for result in results] == [[]] * 9
    assert not any(result.mask.any() for result in results)


def test_count_overrides_the_threshold(model):
    (negative,) = model.detect(make_scenery(0), BEST_PARSE).detections
    (positive,) = model.detect(*make_images(1, 20), SearchSettings(count=1, threshold=1)).detections
    assert 0 <= negative.score < 0.5 < positive.score <= 1


def test_result_without_detections_has_the_best_rejected_score(model):
    (source,) = make_images(1, 20)
    accepted = model.detect(source)
    score = accepted.detections[0].score
    rejected = model.detect(source, SearchSettings(threshold=(1 + score) / 2))
    assert (accepted.best_rejected_score, rejected.detections) == (None, [])
    assert rejected.best_rejected_score == approx(score, abs=1e-3)
    assert 0 <= model.detect(make_scenery(0)).best_rejected_score < 0.5


def test_mirror_image_has_corresponding_leaves(model):
    for source in make_images(3, 20):
        (a,), (b,) = (result.detections for result in model.detect([source, source[:, ::-1]]))
        assert a.mirrored != b.mirrored
        assert compute_leaf_distance(model, a, b, lambda xy: xy * (-1, 1) + (320, 0)) < 0.03
    unmirrored = model.detect([source, source[:, ::-1]], SearchSettings(mirror=False, count=1))
    assert [result.detections[0].mirrored for result in unmirrored] == [False, False]


@pytest.mark.parametrize(("degrees", "rotation"), [(12, 20), (90, 180), (-140, 180)])
def test_rotated_object_is_detected_at_its_angle(model, degrees, rotation):
    source, mask = map(Image.fromarray, make_demo_image(21))
    rotated = source.rotate(-degrees, Image.Resampling.BILINEAR, expand=True, fillcolor=(110, 140, 90))
    result = model.detect(rotated, SearchSettings(rotation=rotation))
    assert compute_iou(result.mask, np.asarray(mask.rotate(-degrees, expand=True))) > 0.7
    (upright,) = model.detect(source).detections
    (detection,) = result.detections
    assert (detection.angle - upright.angle - degrees + 180) % 360 == approx(180, abs=8)


@pytest.mark.parametrize("cause", ["occluded", "truncated"])
def test_object_with_a_hidden_quarter_is_detected(model, cause):
    images = []
    masks = []
    for index in range(20, 26):
        source, mask = make_demo_image(index)
        edge = int(np.percentile(np.nonzero(mask)[1], 22))
        image = Image.fromarray(source)
        ImageDraw.Draw(image).rectangle((0, 0, edge - 1, 240), (120, 150, 190))
        mask = mask & (np.arange(320) >= edge)
        left = edge if cause == "truncated" else 0
        images.append(image.crop((left, 0, 320, 240)))
        masks.append(mask[:, left:])
    assert (
        sum(compute_iou(result.mask, mask) > 0.6 for result, mask in zip(model.detect(images), masks, strict=True)) >= 5
    )


def test_detection_contains_the_parse_in_image_coordinates(model):
    result = model.detect(*make_images(1, 20))
    structure = model.structure
    (detection,) = result.detections
    assert detection.state.shape == (len(structure.ids), 4)
    assert detection.present[: structure.leaf_count].mean() > 0.7
    assert detection.present[structure.parent[:-1]][detection.present[:-1]].all()
    assert np.bincount(structure.parent[:-1][structure.alternative[:-1] == 0]).max() <= 6

    expected = structure.state[:, :2] @ detection.to_photo[:, :2].T + detection.to_photo[:, 2]
    assert np.median(np.linalg.norm(detection.state[:, :2] - expected, axis=1)[detection.present]) < 12
    assert detection.state[-1, 3] == approx(abs(np.linalg.det(detection.to_photo[:, :2])) ** 0.5, rel=0.15)

    assert detection.energy.data.sum() < 0 < detection.energy.horizontal.sum()
    assert detection.energy.horizontal.min() >= 0
    assert not detection.energy.vertical.any()


def test_each_part_has_a_proposal_near_its_parsed_position(model):
    (source,) = make_images(1, 20)
    structure = model.structure
    proposals = model.proposals(source)
    (detection,) = model.detect(source).detections
    assert list(proposals) == structure.ids[structure.leaf_count :]
    nearest = [
        np.linalg.norm(proposals[name][:, :2] - state[:2], axis=1).min(initial=999)
        for name, state in zip(structure.ids, detection.state, strict=True)
        if name in proposals
    ]
    assert np.median(nearest) < 10


@torch.inference_mode()
def test_larger_itv_variances_allow_more_deformation(model):
    tree = dataclasses.replace(model.known.tree, precision=model.known.tree.precision / 100)
    wide = Model(dataclasses.replace(model.known, tree=tree), model.settings, model.record)
    (before,), (after,) = (variant.detect(*make_images(1, 20), BEST_PARSE).detections for variant in (model, wide))
    assert not np.allclose(before.state, after.state, atol=0.1)
    assert after.energy.data.sum() < before.energy.data.sum()
    assert 100 * after.energy.horizontal.sum() > before.energy.horizontal.sum()
