import pytest
import torch

from hcm_torch.ops.batch import compute_soft_iou
from hcm_torch.segmentation.shape_prior import ExemplarConfig, ExemplarShapePrior

UNAUGMENTED = ExemplarConfig(variant_count=2, stretch_std=0.0, shift_std=0.0, augmentation_penalty=0.0, blur_weight=0.0)


def make_exemplars(width, device):
    """Return two masks with the same body: the first has two legs on the left, the second two on the right."""
    masks = torch.zeros(2, 1, 36, width, device=device)
    masks[..., 4:14, 4:-4] = 1
    masks[0, :, 14:32, 4:8] = masks[0, :, 14:32, 12:16] = 1
    masks[1, :, 14:32, -8:-4] = masks[1, :, 14:32, -16:-12] = 1
    return masks


def fit_shape_prior(exemplars, targets, excluded_exemplars=None):
    prior = ExemplarShapePrior(exemplars, UNAUGMENTED)
    edge_vectors = targets.new_zeros(len(targets), 2, *targets.shape[2:])
    return prior.fit(2 * targets - 1, prior.score_boundaries(edge_vectors, excluded_exemplars))


@pytest.mark.parametrize("width", [72, 79])
def test_each_window_selects_best_matching_exemplar(width, device):
    exemplars = make_exemplars(width, device)
    targets = torch.cat([exemplars, exemplars.amax(0, keepdim=True)])
    assert compute_soft_iou(fit_shape_prior(exemplars, targets), targets).min() > 0.95


def test_excluded_exemplar_is_not_selected(device):
    exemplars = make_exemplars(72, device)
    fitted = fit_shape_prior(exemplars, exemplars, torch.arange(2, device=device))
    assert compute_soft_iou(fitted, exemplars.flip(0)).min() > 0.99
