"""Fitting all landmarks jointly to their response maps, under a Gaussian process prior on the displacements.

This is regularized landmark mean shift (Saragih, Lucey and Cohn, 2011), started from samples of the prior.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.ops.batch import TensorBatch, select_top_k
from hcm_torch.ops.filters import dilate_maps
from hcm_torch.ops.transforms import make_grid, sample_maps

# Standard deviations of the prior's components are in cells, so that they shrink from level to level.
SHIFT_STD = 0.75
LINEAR_STD = 0.025  # per model pixel from the shape's centroid
RBF_COMPONENTS = ((1.0, 40.0), (0.4, 10.0))  # standard deviation, and correlation length in model pixels
AFFINE_RIDGE = 200.0  # squared model pixels per landmark, which pull a fitted linear map toward the identity
SAMPLE_COUNT = 400
SAMPLE_PRIOR_WEIGHT = 0.25  # A sample's prior density understates that of the nearby mode.
HYPOTHESIS_COUNT = 8
KERNEL_SIGMAS = (1.5, 1.5, 1.3, 1.1, 1.0, 0.9, 0.75)  # of mean shift at each iteration, in cells
KERNEL_GRID = (7, 7)
KERNEL_SPACING = 0.7  # in standard deviations


@dataclass(frozen=True)
class ShapeFit:
    """The posterior of the landmarks' displacements from the centers of their response maps, in cells."""

    displacements: Tensor  # [view, landmark, 2] the mean
    variances: Tensor  # [view, landmark] the trace of the covariance


def fit_linear_maps(mean_shape: Tensor, shapes: Tensor, weights: Tensor) -> Tensor:
    """Return the linear parts [view, 2, 2] of ridge-regularized affine maps from `mean_shape` to each of `shapes`.

    `mean_shape` is [landmark, 2], `shapes` [view, landmark, 2] and `weights` [view, landmark], in model pixels.
    """
    weights = weights[..., None]
    total = weights.sum(1, keepdim=True).clamp_min(1e-6)
    centered = mean_shape - (weights * mean_shape).sum(1, keepdim=True) / total
    ridge = AFFINE_RIDGE * total * torch.eye(2, device=shapes.device)
    weighted = weights * centered
    return (shapes.mT @ weighted + ridge) @ invert_2x2(centered.mT @ weighted + ridge)


def compute_nonaffine_residuals(mean_shape: Tensor, shapes: Tensor, weights: Tensor) -> Tensor:
    """Return [view, landmark, 2]: `shapes` minus `mean_shape` under the affine maps of `fit_linear_maps`."""
    residuals = shapes - mean_shape @ fit_linear_maps(mean_shape, shapes, weights).mT
    weights = weights[..., None]
    return residuals - (residuals * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp_min(1e-6)


def invert_2x2(matrices: Tensor) -> Tensor:
    """Return the inverses of `matrices` [..., 2, 2] by Cramer's rule, which does not synchronize a GPU."""
    a, b, c, d = matrices.flatten(-2).unbind(-1)
    return (torch.stack([d, -b, -c, a], -1) / (a * d - b * c)[..., None]).view(matrices.shape)


@dataclass(frozen=True)
class DisplacementPrior(TensorBatch):
    """A zero-mean Gaussian on the landmarks' displacements in cells. x and y are independent."""

    precision: Tensor  # [landmark, landmark]
    samples: Tensor  # [landmark, sample, 2]; the first is zero
    smoothers: Tensor  # [iteration, landmark, landmark] the posterior mean, given noise of each of `KERNEL_SIGMAS`

    @classmethod
    def from_shape(cls, shape: Tensor, independent_std: float) -> "DisplacementPrior":
        """Sum affine, radial and independent kernels at the positions `shape` [landmark, 2], in model pixels.

        `independent_std` is in cells.
        """
        positions = (shape - shape.mean(0)).cpu().double()
        identity = torch.eye(len(positions), dtype=torch.float64)
        squared_distances = (positions[:, None] - positions).square().sum(-1)
        covariance = SHIFT_STD**2 + LINEAR_STD**2 * positions @ positions.T
        covariance += independent_std**2 * identity
        for std, length in RBF_COMPONENTS:
            covariance += std**2 * torch.exp(-squared_distances / (2 * length**2))
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(len(positions), SAMPLE_COUNT, 2, generator=generator, dtype=torch.float64)
        noise[:, 0] = 0
        samples = _multiply_columns(torch.linalg.cholesky(covariance), noise)
        smoothers = [torch.linalg.solve(covariance + sigma**2 * identity, covariance) for sigma in KERNEL_SIGMAS]
        prior = cls(torch.linalg.inv(covariance).float(), samples.float(), torch.stack(smoothers).float())
        return prior.to(shape.device)

    def compute_energy(self, displacements: Tensor) -> Tensor:
        """Return the negative log density [..., k], up to a constant, of `displacements` [..., landmark, k, 2]."""
        return (displacements * _multiply_columns(self.precision, displacements)).sum((-3, -1)) / 2


def _multiply_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    return (matrix @ columns.flatten(-2)).unflatten(-1, (-1, 2))


def sample_responses(responses: Tensor, displacements: Tensor) -> Tensor:
    """Return `responses` [view, landmark, m, m] at `displacements` [view, landmark, k, n, 2] from their centers."""
    samples = sample_maps(responses.flatten(0, 1)[:, None], displacements.flatten(0, 1), padding_mode="border")
    return samples.view(displacements.shape[:-1])


def fit_shape(log_likelihoods: Tensor, prior: DisplacementPrior) -> ShapeFit:
    """Return the posterior of the displacements, given each landmark's `log_likelihoods` [view, landmark, m, m].

    The best samples of the prior are moved to their modes by mean shift, and averaged by posterior probability.
    """
    samples = prior.samples[:, :, None].expand(len(log_likelihoods), -1, -1, -1, -1)
    scores = sample_responses(dilate_maps(log_likelihoods), samples).sum((1, 3))
    scores = scores - SAMPLE_PRIOR_WEIGHT * prior.compute_energy(prior.samples)
    hypotheses = prior.samples.transpose(0, 1)[select_top_k(scores, HYPOTHESIS_COUNT)].transpose(1, 2)
    kernel_offsets = make_grid(KERNEL_GRID, scores.device, KERNEL_SPACING).flatten(0, 1)
    squared_offsets = kernel_offsets.square().sum(1)
    for sigma, smoother in zip(KERNEL_SIGMAS, prior.smoothers, strict=True):
        values = sample_responses(log_likelihoods, hypotheses[..., None, :] + sigma * kernel_offsets)
        kernel_weights = (values - squared_offsets / 2).softmax(-1)
        hypotheses = _multiply_columns(smoother, hypotheses + sigma * kernel_weights @ kernel_offsets)
    scores = sample_responses(log_likelihoods, hypotheses[..., None, :]).sum((1, 3)) - prior.compute_energy(hypotheses)
    weights = scores.softmax(1)[:, None]
    displacements = (hypotheses * weights[..., None]).sum(2)
    variances = (hypotheses - displacements[:, :, None]).square().sum(-1) + sigma**2 * kernel_weights @ squared_offsets
    return ShapeFit(displacements, (variances * weights).sum(2))
