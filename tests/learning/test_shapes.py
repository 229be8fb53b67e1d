import math

import pytest

from hcm_torch.learning.shapes import MAX_MIRROR_PENALTY, add_mirror_prior, compute_mirror_penalty
from hcm_torch.ops.transforms import make_grid


def make_rotated_coordinates(degrees, device):
    x, y = make_grid((96, 128), device).unbind(-1)
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return x * cos + y * sin, y * cos - x * sin


@pytest.mark.parametrize("degrees", [0, 10, -10])
def test_symmetric_shape_has_the_full_mirror_penalty_in_a_rotated_frame(degrees, device):
    along, across = make_rotated_coordinates(degrees, device)
    bar = ((along.abs() < 55) & (across.abs() < 10)).float()[None, None]
    assert compute_mirror_penalty(bar) == MAX_MIRROR_PENALTY


def test_asymmetric_shape_has_no_mirror_penalty(device):
    x, y = make_rotated_coordinates(0, device)
    corner = (x.abs() < 50) & (y.abs() < 36) & ((x > 30) | (y > 20))
    assert compute_mirror_penalty(corner.float()[None, None]) == 0


@pytest.mark.parametrize(
    ("symmetry", "log_prior", "added"), [(1, 0.3, 0.3), (0.5, 0.3, 0.15), (0, 0.3, 0), (1, -0.3, 0)]
)
def test_prior_against_mirror_images_counts_in_proportion_to_symmetry(symmetry, log_prior, added):
    penalty = symmetry * MAX_MIRROR_PENALTY
    assert add_mirror_prior(penalty, log_prior) == pytest.approx(penalty + added)
