import math

import pytest
import torch
from torch.testing import assert_close

from hcm_torch.config.settings import SearchSettings
from hcm_torch.detection.template_matching import (
    RotationGrid,
    TemplateMatcher,
    TemplateSearchConfig,
    compute_pose_distances,
    compute_size_log_prior,
)
from hcm_torch.features.edgelets import EdgeletConfig
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.features.pyramid import PyramidConfig, make_pyramid_layout
from hcm_torch.features.whitening import BackgroundStatistics
from hcm_torch.ops.transforms import make_similarity

CONFIG = TemplateSearchConfig(size_penalty=0.0, mirror_penalty=0.9, rotation_penalty=0.3, rotation_step_degrees=90.0)
CELL_SIZE = 7.5


def make_matcher(device):
    """Return a matcher of four orientations whose whitening filter is 2 x the identity."""
    features = FeatureExtractor(EdgeletConfig(orientation_count=4), PyramidConfig(cell_size=CELL_SIZE), False)
    background = BackgroundStatistics(torch.zeros(4, 1, 1), 2 * torch.eye(4).view(4, 4, 1, 1)).to(device)
    layout = make_pyramid_layout(32, 16, device)
    return TemplateMatcher(features, background, layout, SearchSettings(rotation=180), CONFIG)


def make_template(device):
    """Return a template [4, 5, 5] of unit norm, without symmetries."""
    template = torch.randn(4, 5, 5, generator=torch.Generator().manual_seed(0))
    return (template / template.norm()).to(device)


def match_template(matcher, template, placements, count):
    """Search a pyramid that is zero except for `placements`, each (window, level, row, column) of a window's center."""
    cells = template.new_zeros(1, 4, *matcher.layout.size)
    for window, level, row, column in placements:
        top, left, _ = matcher.layout.levels[level]
        cells[0, :, top + row - 2 : top + row + 3, left + column - 2 : left + column + 3] = window
    valid_mask = matcher.layout.cell_geometry[None, ..., 0] < 1
    return matcher.propose_poses(cells, valid_mask, matcher.compute_template_spectra(template[None]), count)[0]


@pytest.mark.parametrize(("level", "side"), [(0, 32), (4, 16)])
@pytest.mark.parametrize(
    ("transform", "linear_part", "expected_score"),
    [
        pytest.param(lambda window: window, [[1, 0], [0, 1]], 10.0, id="identity"),
        pytest.param(lambda window: window.rot90(-1, (1, 2)).roll(2, 0), [[0, -1], [1, 0]], 10.0, id="rotated"),
        pytest.param(lambda window: window[[0, 3, 2, 1]].flip(2), [[-1, 0], [0, 1]], 10 - 0.9, id="mirrored"),
    ],
)
def test_search_recovers_pose_and_score(level, side, transform, linear_part, expected_score, device):
    template = make_template(device)
    # The whitened window has norm 2 x 5, which is its correlation with the unit-norm whitened template.
    best = match_template(make_matcher(device), template, [(5 * transform(template), level, 6, 10)], count=1)
    translation = torch.tensor([[10.5], [6.5]]) / side
    expected_pose = torch.cat([torch.tensor(linear_part) / (side * CELL_SIZE), translation], 1)
    assert_close(best.poses[0].cpu(), expected_pose, atol=1e-6, rtol=0)
    assert float(best.scores[0]) == pytest.approx(expected_score, abs=0.02)


def test_nms_removes_duplicate_at_adjacent_scale_and_keeps_distant_instance(device):
    template = make_template(device)
    placements = [(5 * template, 0, 6, 6), (4.5 * template, 1, 5, 5), (4 * template, 0, 24, 24)]
    proposals = match_template(make_matcher(device), template, placements, count=2)
    assert proposals.scores.tolist() == pytest.approx([10, 8], abs=0.02)


@pytest.mark.parametrize("rotation", [0, 7, 20, 90, 180])
@pytest.mark.parametrize("step", [15, 40])
def test_rotation_grid_covers_range_without_duplicates(rotation, step, device):
    grid = RotationGrid.from_search(SearchSettings(rotation=rotation), step, CONFIG, device).to("cpu")
    degrees = grid.angles[~grid.mirrored].rad2deg()
    differences = (torch.linspace(-rotation, rotation, 721)[:, None] - degrees + 180) % 360 - 180
    assert differences.abs().amin(1).max() <= step / 2 + 1e-3
    assert len((degrees.round() % 360).unique()) == len(degrees)
    assert grid.angles[grid.mirrored].equal(grid.angles[~grid.mirrored])


def test_rotation_grid_omits_mirror_images_when_disabled(device):
    assert not RotationGrid.from_search(SearchSettings(mirror=False), 15, CONFIG, device).mirrored.any()


def test_rotation_and_mirror_penalties_add(device):
    grid = RotationGrid.from_search(SearchSettings(rotation=20), 15, CONFIG, device)
    assert grid.log_prior.tolist() == pytest.approx([0, -0.3, -0.3, -0.9, -1.2, -1.2])


def test_size_prior_is_logarithmic_up_to_limit(device):
    config = TemplateSearchConfig(object_size=80.0, size_penalty=2.0, size_penalty_limit=0.6)
    log_prior = compute_size_log_prior(torch.tensor([0.02, 0.1], device=device), 8.0, config)
    assert log_prior.tolist() == pytest.approx([2 * math.log(0.2), 2 * math.log(0.6)])


def test_pose_distance_is_in_object_sizes(device):
    translations = torch.tensor([[0.0, 0], [30, 40]], device=device)
    poses = make_similarity(translations, torch.zeros(2, device=device), torch.full((2,), 2.0, device=device))
    assert_close(compute_pose_distances(poses, poses, 100.0).tolist(), [[0.0, 0.25], [0.25, 0.0]])
