import torch

from hcm_torch.landmarks.transfer import fuse_stages
from hcm_torch.ops.transforms import make_grid

SHAPE = make_grid((3, 4), torch.device("cpu"), 30).flatten(0, 1)


def test_certain_landmarks_keep_the_finest_stage_and_uncertain_ones_get_the_mean():
    stage_points = (SHAPE + torch.tensor([0.0, 1.0, 5.0])[:, None, None, None]).expand(-1, 2, -1, -1)
    uncertainty = torch.tensor([[0.1], [20.0]]).expand(-1, len(SHAPE))
    certain, uncertain = fuse_stages(stage_points, uncertainty, SHAPE)
    assert torch.allclose(certain, SHAPE + 5, atol=0.01)
    assert torch.allclose(uncertain, SHAPE + 2, atol=0.01)


def test_only_an_uncertain_deviation_is_shrunk_toward_the_mean_shape():
    stage_points = SHAPE.repeat(3, 2, 1, 1)
    stage_points[:, :, 5, 0] += 10
    uncertainty = torch.tensor([[0.1], [20.0]]).expand(-1, len(SHAPE))
    certain, uncertain = (fuse_stages(stage_points, uncertainty, SHAPE) - SHAPE)[:, 5, 0]
    assert 5 < uncertain < 9 < 9.99 < certain
