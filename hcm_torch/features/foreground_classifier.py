"""Linear classifiers that separate foreground patches from background patches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.filters import blur_binomial

SUBPATCH_COUNT = 3  # cells along each side of a patch that the sub-patch regressor predicts


def _flatten_to_rows(maps: Tensor) -> Tensor:
    """Rearrange `maps` [view, *batch, channel, h, w] as [*batch, view x h x w, channel]."""
    return maps.movedim(-3, -1).movedim(0, -4).flatten(-4, -2)


def _solve_ridge(moments: Tensor, ridge: float, targets: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve(moments.cpu() + ridge * torch.eye(moments.shape[-1]), targets.cpu())
    return solution.to(moments.device)


def fit_lda(patch_features: Tensor, class_weights: Tensor, ridge: float) -> Tensor:
    """Return Fisher's linear discriminants [*batch, dimension + 1], scaled to 1 and -1 at the means of the two classes.

    `patch_features` is [view, *batch, dimension, h, w]; `class_weights` [view, *batch, 2, h, w] weights each patch as
    foreground and as background. A large `ridge` tends to the difference of the means, which generalizes to mislabeled
    parts.
    """
    points = _flatten_to_rows(patch_features)
    weights = _flatten_to_rows(class_weights).mT + 1e-9
    foreground_mean, background_mean = (weights / weights.sum(-1, keepdim=True) @ points).split(1, -2)
    point_weights = weights.sum(-2, keepdim=True) / weights.sum((-2, -1), keepdim=True)
    centered = points - point_weights @ points
    difference = foreground_mean - background_mean
    direction = _solve_ridge((centered.mT * point_weights) @ centered, ridge, difference.mT)
    direction = 2 * direction / (difference @ direction).clamp_min(1e-9)
    return torch.cat([direction, -((foreground_mean + background_mean) @ direction) / 2], -2)[..., 0]


def score_foreground(patch_features: Tensor, classifier_weights: Tensor) -> Tensor:
    """Return the scores [view, *batch, 1, h, w] of `patch_features` under the discriminants from `fit_lda`."""
    scores = classifier_weights[..., None, :-1] @ patch_features.flatten(-2) + classifier_weights[..., None, -1:]
    return scores.unflatten(-1, patch_features.shape[-2:])


def _append_context(patch_features: Tensor, classifier_weights: Tensor) -> Tensor:
    """Return [view, dimension + 10, h, w]: the features, the scores of the 3 x 3 neighborhood, and a constant 1."""
    scores = F.pad(score_foreground(patch_features, classifier_weights).clamp(-1, 1), (1, 1, 1, 1), mode="replicate")
    neighbors = F.unfold(scores, 3).unflatten(2, patch_features.shape[2:])
    return torch.cat([patch_features, neighbors, torch.ones_like(neighbors[:, :1])], 1)


def fit_subpatch_regressor(
    patch_features: Tensor, classifier_weights: Tensor, targets: Tensor, patch_weights: Tensor, ridge: float
) -> Tensor:
    """Return the ridge regression [9, dimension + 10] of `targets` [view, 9, h, w] on each patch and its context.

    `patch_weights` [view, h, w] weights the squared errors.
    """
    points = _flatten_to_rows(_append_context(patch_features, classifier_weights))
    weights = patch_weights.flatten() / patch_weights.sum().clamp_min(1e-6)
    return _solve_ridge((points.T * weights) @ points, ridge, (points.T * weights) @ _flatten_to_rows(targets)).T


def predict_subpatch_scores(patch_features: Tensor, classifier_weights: Tensor, regressor: Tensor) -> Tensor:
    """Return the foreground score [view, 1, 3 h, 3 w] of each cell of each patch."""
    scores = regressor @ _append_context(patch_features, classifier_weights).flatten(2)
    return blur_binomial(F.pixel_shuffle(scores.unflatten(2, patch_features.shape[2:]), SUBPATCH_COUNT))
