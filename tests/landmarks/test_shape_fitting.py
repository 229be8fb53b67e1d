import torch
from hypothesis import given
from hypothesis import strategies as st

from hcm_torch.landmarks.shape_fitting import DisplacementPrior, compute_nonaffine_residuals, fit_linear_maps, fit_shape
from hcm_torch.ops.transforms import make_grid

CPU = torch.device("cpu")
SHAPE = make_grid((2, 3), CPU, 50).flatten(0, 1)


def make_peaks(displacements, height=10.0):
    """Return log-likelihoods [1, landmark, 19, 19] with one Gaussian peak for each landmark."""
    squared_distances = (make_grid((19, 19), CPU) - displacements[:, None, None]).square().sum(-1)
    return height * torch.exp(-squared_distances / 4)[None]


@given(st.floats(-2, 2), st.floats(-2, 2), st.floats(-0.04, 0.04))
def test_smooth_displacement_is_recovered(x, y, stretch):
    expected = stretch * SHAPE + torch.tensor([x, y])
    fit = fit_shape(make_peaks(expected), DisplacementPrior.from_shape(SHAPE, 0.5))
    assert (fit.displacements[0] - expected).norm(dim=1).max() < 0.5  # The prior shrinks it slightly.


def test_landmark_without_response_follows_its_neighbors_and_has_the_largest_variance():
    log_likelihoods = make_peaks(torch.tensor([2.0, 0.0]).expand(6, 2))
    log_likelihoods[0, 1] = 0
    fit = fit_shape(log_likelihoods, DisplacementPrior.from_shape(SHAPE, 0.2))
    assert 1 < fit.displacements[0, 1, 0] < 2.2
    assert fit.variances[0].argmax() == 1


def test_distant_distractor_loses_to_a_weaker_peak_that_fits_the_shape():
    log_likelihoods = make_peaks(torch.zeros(6, 2))
    log_likelihoods[0, 0] += make_peaks(torch.tensor([[7.0, 7.0]]), 14.0)[0, 0]
    fit = fit_shape(log_likelihoods, DisplacementPrior.from_shape(SHAPE, 0.2))
    assert fit.displacements.abs().max() < 0.2


def test_linear_map_ignores_unlabeled_points_and_is_the_identity_for_one_point():
    expected = torch.tensor([[1.2, 0.1], [0.0, 0.9]])
    shapes = (10 * SHAPE @ expected.T + 5).repeat(2, 1, 1)
    shapes[:, 0] = 1000
    weights = torch.tensor([[0.0, 1, 1, 1, 1, 1], [0, 1, 0, 0, 0, 0]])
    linear_maps = fit_linear_maps(10 * SHAPE, shapes, weights)
    torch.testing.assert_close(linear_maps, torch.stack([expected, torch.eye(2)]), atol=2e-3, rtol=0)
    assert compute_nonaffine_residuals(10 * SHAPE, shapes, weights)[0, 1:].abs().max() < 0.5
