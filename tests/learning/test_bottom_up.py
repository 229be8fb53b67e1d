import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from hcm_torch.config.settings import BottomUpSettings, Settings
from hcm_torch.data.image_io import read_image
from hcm_torch.features.edgelets import STRIDE, EdgeletConfig
from hcm_torch.features.image_batch import ResizedImage
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.features.pyramid import PyramidConfig
from hcm_torch.learning.bottom_up import search_space
from hcm_torch.learning.bottom_up.coincidence import apply_suspicious_coincidence
from hcm_torch.learning.bottom_up.exclusion import apply_competitive_exclusion
from hcm_torch.learning.bottom_up.process import learn_vocabularies, summarize_vocabularies
from hcm_torch.ops.transforms import transform_points

SIDE = 192
SHAPE = 1.5 * np.array([(0, 0), (50, 8), (30, 28), (62, 58), (24, 50), (4, 70), (12, 32), (0, 0)])


def make_scene(seed, planted):
    """Return the shape among similar strokes, and the points of its outline."""
    rng, image = random.Random(seed), Image.new("L", (SIDE, SIDE), 200)
    draw = ImageDraw.Draw(image)
    for _ in range(24):
        start, angle = np.array([rng.uniform(0, SIDE), rng.uniform(0, SIDE)]), rng.uniform(0, 2 * np.pi)
        draw.line([*start, *(start + 36 * np.array([np.cos(angle), np.sin(angle)]))], 30, 2)
    corners = SHAPE + [rng.uniform(10, SIDE - 115) for _ in "xy"]
    if planted:
        draw.line(corners.flatten().tolist(), 30, 2)
    return image, np.linspace(corners[:-1], corners[1:], 40).reshape(-1, 2)


@pytest.fixture(autouse=True)
def use_one_scale(monkeypatch):
    monkeypatch.setattr(search_space, "VIEW_SIZES", (148,))


def run_bottom_up(images, device):
    settings = Settings(
        bottom_up=BottomUpSettings(triplet_count=40_000, candidates=400, vocabulary=48, min_image_fraction=0.7)
    )
    features = FeatureExtractor(EdgeletConfig(), PyramidConfig(), use_objectness=False)
    batch = features.prepare_images([ResizedImage.from_image(read_image(image), SIDE) for image in images], device)
    space = search_space.UnalignedSpace.from_images(batch, features, mirror=False)
    return space, learn_vocabularies(space, torch.Generator().manual_seed(0), settings)


def test_a_planted_shape_is_recovered_from_clutter(device):
    images, outlines = zip(*(make_scene(seed, planted=True) for seed in range(10)), strict=True)
    space, levels = run_bottom_up(images, device)
    assert len(levels) > 3
    top = levels[3]
    leaves = (
        SIDE * transform_points(space.compute_poses(top.best)[0], top.concepts.leaves[0, :, :2] * float(STRIDE)).cpu()
    )  # [image, leaf, 2]
    on_shape = torch.cdist(leaves, torch.tensor(np.stack(outlines)).float()).amin(-1) < 5
    assert (on_shape.float().mean(1) > 0.7).sum() >= 9
    assert ((leaves.amax(1) - leaves.amin(1)).norm(dim=-1) > 70).all()

    for below, row in pairwise(summarize_vocabularies(levels)):
        assert row.compositions >= row.clusters >= row.after_coincidence >= row.after_exclusion
        assert row.sketches.shape == (row.after_exclusion, 3**row.level, 3)
        assert row.children.max() < below.after_exclusion


def test_few_large_compositions_recur_in_the_clutter_alone(device):
    with_shape, without = ([make_scene(seed, planted)[0] for seed in range(10)] for planted in (True, False))
    with_shape_count, clutter_count = (
        sum(level.step_counts[2] for level in run_bottom_up(images, device)[1][3:]) for images in (with_shape, without)
    )
    assert clutter_count < with_shape_count / 4


@pytest.mark.parametrize("shade", [0, 128])
def test_blank_images_give_only_edgelets(shade, device):
    assert len(run_bottom_up([Image.new("L", (SIDE, SIDE), shade)] * 4, device)[1]) == 1


def test_suspicious_coincidence_counts_images_and_not_scores(device):
    scores = torch.tensor([[0.5, 0.5, 0.5, 0.0], [9.0, 9.0, 0.4, 0.4]], device=device)
    assert apply_suspicious_coincidence(scores, 0.5, 0.75).tolist() == [True, False]


@pytest.mark.parametrize(
    ("max_overlap", "expected"), [(0.3, [True, False, True, True]), (0.2, [True, False, True, False])]
)
def test_competitive_exclusion_removes_concepts_that_a_kept_concept_covers(max_overlap, expected, device):
    # The third concept overlaps only the second, which the first removes.
    cells = torch.tensor([[0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6, 7], [7, 8, 9, 10]], device=device)
    assert apply_competitive_exclusion(cells, cells, 11, max_overlap).tolist() == expected
