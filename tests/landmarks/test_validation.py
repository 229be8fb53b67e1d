import pytest
import torch

from hcm_torch.landmarks.validation import BIAS_FRACTION, estimate_biases, find_swapped_labels, fit_error_scales
from hcm_torch.ops.transforms import make_grid

SHAPE = make_grid((3, 4), torch.device("cpu"), 30).flatten(0, 1)
IS_VALID = torch.ones(200, 12, dtype=torch.bool)


def test_error_scale_is_the_ratio_of_error_to_uncertainty():
    distances = torch.tensor([1.0, 6.0]).expand(200, 2)
    uncertainty = torch.full((200, 2), 2.0)
    assert fit_error_scales(distances, uncertainty, IS_VALID[:, :2]).tolist() == pytest.approx([0.5, 3], abs=0.06)
    assert fit_error_scales(distances, uncertainty, ~IS_VALID[:, :2]).tolist() == [1, 1]


def test_exchange_is_found_and_a_single_misplaced_label_is_not():
    labeled = SHAPE.repeat(2, 1, 1)
    labeled[0, [2, 7]] = SHAPE[[7, 2]]
    labeled[1, 2] = SHAPE[7]
    is_swapped = find_swapped_labels(SHAPE.expand(2, -1, -1) + 0.5, labeled, IS_VALID[:2])
    assert is_swapped.nonzero().tolist() == [[0, 2, 7], [0, 7, 2]]


def test_bias_ignores_outliers_and_invalid_labels():
    residuals = torch.tensor([1.0, -2.0]).repeat(7, 2, 1)
    residuals[0] = 50
    is_valid = torch.tensor([True, False]).expand(7, 2)
    expected = BIAS_FRACTION * torch.tensor([[1.0, -2.0], [0, 0]])
    torch.testing.assert_close(estimate_biases(residuals, is_valid), expected)
