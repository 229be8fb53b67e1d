"""Weighted means over the first dimension of a tensor."""

from torch import Tensor


def _normalize_weights(values: Tensor, weights: Tensor) -> Tensor:
    return (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (values.dim() - weights.dim()))


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean [1, *batch, ...] of `values` [n, *batch, ...] under `weights` [n, *batch]."""
    return (_normalize_weights(values, weights) * values).sum(0, keepdim=True)


def compute_leave_one_out_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return for each of `values` [n, *batch, ...] the mean of the other n - 1 under `weights` [n, *batch]."""
    fractions = _normalize_weights(values, weights)
    terms = fractions * values
    return (terms.sum(0) - terms) / (1 - fractions)
