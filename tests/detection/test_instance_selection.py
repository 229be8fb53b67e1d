import torch
from torch.testing import assert_close

from hcm_torch.detection.instance_selection import NEIGHBOR_COUNT, OVERLAP_GRID, compute_mask_overlap
from hcm_torch.ops.transforms import make_similarity

FRAME = (32, 64)


def make_poses(x, scales):
    return make_similarity(torch.stack([x, 0 * x], 1), 0 * x, scales)[None]


def test_overlap_is_the_covered_fraction_of_the_second_instance():
    poses = make_poses(torch.tensor([0.0, 32.0, 0.0]), torch.tensor([1.0, 1.0, 0.5]))
    expected = torch.tensor([[[1.0, 0.5, 1.0], [0.5, 1.0, 0.5], [0.25, 0.125, 1.0]]])
    assert_close(compute_mask_overlap(poses, torch.ones(1, 1, *OVERLAP_GRID), FRAME), expected, atol=0.02, rtol=0)


def test_large_instance_covers_more_small_ones_than_the_neighbor_count():
    count = 3 * NEIGHBOR_COUNT
    x = torch.cat([torch.zeros(1), 64 * (torch.arange(count) - count / 2)])
    scales = torch.cat([torch.tensor([2.0 * count]), torch.ones(count)])
    overlap = compute_mask_overlap(make_poses(x, scales), torch.ones(1, 1, *OVERLAP_GRID), FRAME)[0]
    assert_close(overlap[0, 1:], torch.ones(count), atol=0.01, rtol=0)
    assert_close(overlap[1:, 1:], torch.eye(count), atol=0.01, rtol=0)
