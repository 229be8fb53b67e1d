import math

import pytest
import torch

from hcm_torch.detection.pose_prior import LOG_ODDS_WEIGHT, MAX_SIZE_DEFICIT, SIZE_WEIGHT, PosePrior
from hcm_torch.ops.transforms import make_similarity


def make_poses(states, device):
    """Return poses for rows of degrees, scale and whether mirrored."""
    degrees, scales, mirrored = torch.tensor(states, dtype=torch.float32, device=device).T
    return make_similarity(scales.new_zeros(len(states), 2), degrees.deg2rad(), scales, mirrored > 0)


def test_poses_that_the_training_images_lack_are_penalized(device):
    prior = PosePrior.fit(make_poses([(0, 2, 0)] * 9, device), 1.0)
    poses = make_poses([(0, 2, 0), (0, 5, 0), (0, 2, 1), (-7.5, 2, 0), (0, 1.5, 0), (0, 0.1, 0)], device)
    rarity = LOG_ODDS_WEIGHT * math.log(10)
    expected = [0, 0, rarity, rarity / 2, SIZE_WEIGHT * math.log(2 / 1.5), SIZE_WEIGHT * MAX_SIZE_DEFICIT]
    assert prior.compute_penalties(poses, any_angle=False).tolist() == pytest.approx(expected, abs=1e-5)
    assert prior.compute_penalties(poses, any_angle=True)[3].item() == pytest.approx(0, abs=1e-5)


def test_poses_that_the_training_images_have_are_not_penalized(device):
    poses = make_poses([(0, 1, 0), (20, 1, 1), (-15, 3, 1), (0, 1, 0)], device)
    assert PosePrior.fit(poses, 1.0).compute_penalties(poses, any_angle=False).abs().max() < 1e-5
