import pytest
import torch

from hcm_torch.landmarks.shape_model import (
    MAX_GAIN,
    VARIANCE_RATIO,
    apply_shape_gains,
    find_modeled_landmarks,
    fit_shape_gains,
    fit_shape_model,
    regularize_shapes,
)
from hcm_torch.ops.transforms import make_grid

SHAPE = make_grid((3, 4), torch.device("cpu"), 30).flatten(0, 1)
IS_VALID = torch.ones(200, 12, dtype=torch.bool)
UNCERTAINTY = torch.ones(200, 12)


def make_deviations(seed):
    return torch.randn(200, 12, 2, generator=torch.Generator().manual_seed(seed))


def make_sliding_estimates(labeled, seed):
    """Return estimates of `labeled` that are precise, except for the x coordinate of landmark 5."""
    stds = torch.full((12, 2), 0.1)
    stds[5, 0] = 8
    return labeled + stds * make_deviations(seed)


@pytest.fixture(scope="module")
def shape_model():
    labeled = SHAPE + make_deviations(0)
    return fit_shape_model(labeled, make_sliding_estimates(labeled, 1), UNCERTAINTY, IS_VALID)


def test_landmark_that_slides_along_an_edge_is_corrected_along_that_edge(shape_model):
    labeled = SHAPE + make_deviations(2)
    errors = (regularize_shapes(shape_model, make_sliding_estimates(labeled, 3), UNCERTAINTY) - labeled).abs().mean(0)
    assert errors[5, 0] < 1.5  # 6.4 before the correction
    assert errors.flatten().sort().values[-2] < 0.4


def test_uncertain_landmark_is_corrected_more_than_a_certain_one(shape_model):
    located = SHAPE.repeat(2, 1, 1)
    located[:, 6, 1] += 2
    uncertainty = UNCERTAINTY[:2].clone()
    uncertainty[1, 6] = 10
    certain, uncertain = (regularize_shapes(shape_model, located, uncertainty) - SHAPE)[:, 6, 1]
    assert certain > 1.9
    assert uncertain < 0.5


def test_affine_image_of_the_mean_shape_is_unchanged(shape_model):
    located = shape_model.mean_shape[None] @ torch.tensor([[1.1, 0.05], [-0.1, 0.9]]) + 7
    assert torch.allclose(regularize_shapes(shape_model, located, UNCERTAINTY[:1]), located, atol=0.05)


def test_noise_of_the_labels_causes_no_shrinkage():
    located = SHAPE + make_deviations(0)
    model = fit_shape_model(located + make_deviations(1), located, UNCERTAINTY, IS_VALID)
    assert (regularize_shapes(model, located, UNCERTAINTY) - located).norm(dim=-1).mean() < 0.05


@pytest.mark.parametrize("modeled_count", [0, 1, 2, 9])
def test_landmarks_with_few_references_are_unchanged_and_affect_no_other(modeled_count):
    is_labeled = IS_VALID.clone()
    is_labeled[4:, modeled_count:] = False
    is_valid = is_labeled & find_modeled_landmarks(is_labeled)
    labeled = SHAPE + make_deviations(0)
    located = labeled + make_deviations(1)
    model = fit_shape_model(labeled, located, UNCERTAINTY, is_valid)
    shapes = regularize_shapes(model, located, UNCERTAINTY)
    gains = fit_shape_gains(model.mean_shape, shapes, labeled, is_valid, 0.1)
    assert torch.equal(apply_shape_gains(model, shapes, gains)[:, modeled_count:], located[:, modeled_count:])
    located[:, modeled_count:] += 50
    assert torch.equal(regularize_shapes(model, located, UNCERTAINTY)[:, :modeled_count], shapes[:, :modeled_count])


@pytest.mark.parametrize(("shrinkage", "expected"), [(0.8, VARIANCE_RATIO**0.5 / 0.8), (0.3, MAX_GAIN), (1.5, 1)])
def test_gain_undoes_shrinkage_toward_the_mean_shape(shape_model, shrinkage, expected):
    predicted = SHAPE + shrinkage * make_deviations(0)
    gains = fit_shape_gains(SHAPE, predicted, SHAPE + make_deviations(0), IS_VALID, 0.1)
    assert gains.tolist() == pytest.approx([expected] * 12, abs=0.01)
    deviations = apply_shape_gains(shape_model, predicted, gains) - SHAPE
    assert deviations.std() == pytest.approx(expected * shrinkage, rel=0.07)


def test_uncertain_landmarks_get_a_smaller_gain():
    gains = fit_shape_gains(SHAPE, SHAPE + 0.3 * make_deviations(0), SHAPE + make_deviations(0), IS_VALID, 1.2)
    assert gains.tolist() == pytest.approx([1.1] * 12)
