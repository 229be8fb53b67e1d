import cmath
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hcm_torch.ops.itv import ITV_SIZE, compute_itv, compute_parent_state

seeds = st.integers(0, 10_000)
angles = st.floats(-7, 7)
scales = st.floats(0.05, 20)
shifts = st.floats(-100, 100)


def make_random_states(seed, count=3):
    states = torch.randn(8, count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return torch.cat([states[..., :3] * 10, states[..., 3:].exp()], -1)


def transform_states(states, angle, scale, shift):
    positions = torch.complex(states[..., 0], states[..., 1]) * cmath.rect(scale, angle) + shift
    return torch.stack([positions.real, positions.imag, states[..., 2] + angle, states[..., 3] * scale], -1)


@given(seeds, angles, scales, shifts, shifts, st.booleans())
def test_itv_is_invariant_to_similarity_transforms(seed, angle, scale, x, y, are_edgelets):
    states = make_random_states(seed)
    assert_close(
        compute_itv(transform_states(states, angle, scale, complex(x, y)), are_edgelets),
        compute_itv(states, are_edgelets),
    )


def test_itv_of_equilateral_triangle(device):
    # Each child points along the opposite side, except the last: it is rotated by 90 degrees and has scale 2.
    states = [[0, 0, 2 * math.pi / 3, 1], [1, 0, -2 * math.pi / 3, 1], [0.5, math.sqrt(3) / 2, math.pi / 2, 2]]
    expected = torch.tensor([0, 0, 1, 1, 1, 0, 0, 0, 1, 0, 0, math.log(2)])
    assert len(expected) == ITV_SIZE
    assert_close(compute_itv(torch.tensor(states, device=device), are_edgelets=False).cpu(), expected)


@given(seeds, st.booleans())
def test_mirroring_negates_handedness_and_sines(seed, are_edgelets):
    states = make_random_states(seed)
    mirrored = states * torch.tensor([1, -1, -1, 1])
    signs = torch.tensor([1, 1, -1, 1, 1, 1, -1, -1, -1, 1, 1, 1])
    assert_close(compute_itv(mirrored, are_edgelets), compute_itv(states, are_edgelets) * signs)


@given(seeds)
def test_only_edgelet_angles_have_period_pi(seed):
    states = make_random_states(seed)
    rotated = states + torch.tensor([0, 0, math.pi, 0], dtype=torch.float64)
    assert_close(compute_itv(rotated, are_edgelets=True), compute_itv(states, are_edgelets=True))
    assert (compute_itv(rotated, are_edgelets=False) - compute_itv(states, are_edgelets=False)).norm(dim=-1).min() > 3


@pytest.mark.parametrize("third_x", [-3.0, 0.5, 1.0, 5.0])
def test_itv_is_continuous_at_collinear_points(third_x, device):
    states = torch.tensor([[[0, 0, 0.3, 1], [2, 0, 1, 1], [third_x, y, 2, 1]] for y in (-1e-4, 0, 1e-4)], device=device)
    below, collinear, above = compute_itv(states, are_edgelets=True)
    assert collinear[2] == 0
    assert below[2] < 0 < above[2]
    assert_close(below, collinear, atol=1e-3, rtol=0)
    assert_close(above, collinear, atol=1e-3, rtol=0)


@pytest.mark.parametrize("scale", [0, 1])
def test_itv_is_finite_for_coincident_points(scale, device):
    assert compute_itv(torch.tensor([[4.0, 5, 0, scale]] * 3, device=device), are_edgelets=False).isfinite().all()


@given(seeds, st.floats(-3, 3), scales, shifts, shifts)
def test_parent_state_recovers_similarity_of_children(seed, angle, scale, x, y):
    reference_states = make_random_states(seed, count=6)
    positions = transform_states(reference_states, angle, scale, complex(x, y))[..., :2]
    positions[:, 4:] = 999  # Unoccupied slots must be ignored.
    parent = compute_parent_state(positions, reference_states[..., :2], torch.arange(6) < 4)
    assert_close(parent[:, :2], positions[:, :4].mean(1))
    assert_close(parent[:, 2:], parent.new_tensor([angle, scale]).expand(8, 2))
