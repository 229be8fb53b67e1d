"""Running a backbone, and the PCA basis and k-means codebook of its patch features."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.backbones.registry import Backbone
from hcm_torch.features.image_batch import RGB_TO_OPPONENT
from hcm_torch.ops.batch import TensorContainer
from hcm_torch.ops.filters import resize_maps
from hcm_torch.ops.kmeans import run_kmeans
from hcm_torch.ops.transfer import get_constant
from hcm_torch.ops.transforms import Size, get_size

OPPONENT_TO_UNIT_RGB = tuple(map(tuple, (np.linalg.inv(RGB_TO_OPPONENT) / 255).tolist()))
POSITIONAL_COMPONENT_COUNT = 20
PCA_DIMENSION = 256
CODEBOOK_SIZE = 16
KMEANS_ITERATIONS = 12
NOISE_PIXELS_PER_PATCH = (2, 3, 5, 7, 10, 14)


def extract_tokens(backbone: Backbone, color: Tensor, grid_size: Size, patch_indices: Tensor | None = None) -> Tensor:
    """Return unit-length features [view, feature, *grid_size] of opponent `color` [view, 3, H, W].

    With `patch_indices` [view, k], only those patches are valid.
    """
    input_size = (grid_size[0] * backbone.patch, grid_size[1] * backbone.patch)
    if get_size(color) != input_size:
        color = resize_maps(color, input_size)
    rgb = (get_constant(OPPONENT_TO_UNIT_RGB, color.device) @ color.flatten(2)).view_as(color)
    chunk_size = 64 if rgb.is_cuda else 4
    chunks = (slice(start, start + chunk_size) for start in range(0, len(rgb), chunk_size))
    tokens = [
        backbone.describe(rgb[chunk], None if patch_indices is None else patch_indices[chunk]) for chunk in chunks
    ]
    return F.normalize(torch.cat(tokens), dim=1)


def _compute_principal_axes(centered: Tensor, count: int) -> Tensor:
    """Return the first `count` principal axes [count, feature] of `centered` points [n, feature]."""
    axes: Tensor = torch.linalg.eigh((centered.T @ centered).cpu().double())[1].T.flip(0)[:count]
    return axes.float().to(centered.device)


def _estimate_positional_subspace(
    backbone: Backbone, grid_side: int, generator: torch.Generator, device: torch.device
) -> Tensor:
    """Return the axes [axis, feature] along which the features of noise images vary. They encode only position."""
    noise = [torch.rand(1, 3, *[grid_side * count] * 2, generator=generator) for count in NOISE_PIXELS_PER_PATCH]
    colors = [(torch.tensor(RGB_TO_OPPONENT) @ (255 * rgb).flatten(2)).view_as(rgb).to(device) for rgb in noise]
    tokens = torch.cat([extract_tokens(backbone, color, (grid_side, grid_side)) for color in colors])
    points = tokens.mean(0).flatten(1).T
    return _compute_principal_axes(points - points.mean(0), min(POSITIONAL_COMPONENT_COUNT, points.shape[1] // 16))


@dataclass(frozen=True)
class PatchCodebook(TensorContainer):
    """The subspace and the cluster centers of the training images' patch features."""

    mean: Tensor  # [feature]
    basis: Tensor  # [dimension, feature] principal axes, orthogonal to the positional subspace
    codewords: Tensor  # [codeword, dimension] of unit length

    @classmethod
    def fit(cls, backbone: Backbone, tokens: Tensor, generator: torch.Generator) -> "PatchCodebook":
        """Fit to the `tokens` [image, feature, n, n] that `backbone` gave for the training images."""
        points = tokens.permute(0, 2, 3, 1).flatten(0, 2)
        mean = points.mean(0)
        centered = (points - mean)[torch.randperm(len(points), generator=generator).to(mean.device)]
        positional_axes = _estimate_positional_subspace(backbone, tokens.shape[-1], generator, mean.device)
        centered -= centered @ positional_axes.T @ positional_axes
        basis = _compute_principal_axes(centered, min(PCA_DIMENSION, len(mean) - len(positional_axes)))
        projected = F.normalize(centered @ basis.T, dim=1)[None]
        valid_mask = torch.ones_like(projected[..., 0], dtype=torch.bool)
        cluster_counts = torch.full_like(projected[:, 0, 0], CODEBOOK_SIZE)
        centers, _ = run_kmeans(projected, valid_mask, cluster_counts, CODEBOOK_SIZE, KMEANS_ITERATIONS)
        return cls(mean, basis, F.normalize(centers[0], dim=1))

    def project_tokens(self, tokens: Tensor) -> Tensor:
        """Return unit-length patch features [view, dimension, h, w] of `tokens` [view, feature, h, w]."""
        projected = self.basis @ (tokens.flatten(2) - self.mean[:, None])
        return F.normalize(projected, dim=1).unflatten(2, tokens.shape[2:])
