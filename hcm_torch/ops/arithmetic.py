"""Elementwise functions that avoid the slow cases of torch's CPU kernels."""

from torch import Tensor

SQRT_OFFSET = 1e-12


def compute_sqrt(values: Tensor) -> Tensor:
    """Return the square root of non-negative `values`, to within 1e-6. MKL's is many times slower at exactly 0."""
    return (values + SQRT_OFFSET).sqrt_()
