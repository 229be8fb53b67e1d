"""An exemplar shape prior: each window of the frame takes the training masks that fit the image best there."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.filters import blur_binomial
from hcm_torch.ops.transfer import upload_tensor
from hcm_torch.ops.transforms import get_size, make_grid, sample_maps, transform_points
from hcm_torch.segmentation.boundary import compute_boundary


@dataclass(frozen=True)
class ExemplarConfig:
    """Constants of the exemplar shape prior. A model stores the values that it was learned with."""

    variant_count: int = 512  # randomly warped exemplars; 0 uses the mean shape alone
    stretch_std: float = 0.06  # of each entry of a warp's linear part
    shift_std: float = 1.6  # of its translation, in evidence cells
    contrast: float = 1.3  # sharpens the variants
    augmentation_penalty: float = 0.1  # per squared standard deviation of a warp
    block_size: int = 12  # evidence cells between windows
    log_odds_saturation: float = 2.2  # scale of the tanh that bounds a pixel's vote
    color_weight: float = 0.26  # of the pixels' votes
    edge_weight: float = 1.1  # of the edges along a variant's boundary
    neighbor_weight: float = 0.1  # of a variant's score in the adjacent windows
    global_weight: float = 0.045  # of its score in all windows
    blur_weight: float = 0.7  # of the binomial blur of the result
    mean_weight: float = 0.1  # of the mean shape in the result


class ExemplarShapePrior:
    """A softmax mixture of warped training masks in each of a grid of overlapping windows.

    A window covers 2 x 2 blocks. The variants are stored by block, so that the four windows on a block read it once.
    """

    def __init__(self, exemplar_masks: Tensor, config: ExemplarConfig) -> None:
        """`exemplar_masks` [exemplar, 1, h, w] are in the model's frame, at the resolution of the leaf evidence."""
        device = exemplar_masks.device
        self.config = config
        self.size = get_size(exemplar_masks)
        self.grid_size = (self.size[0] // config.block_size + 1, self.size[1] // config.block_size + 1)
        generator = torch.Generator().manual_seed(0)
        noise = upload_tensor(torch.randn(config.variant_count, 2, 3, generator=generator), device)
        perturbations = torch.cat([noise[..., :2] * config.stretch_std, noise[..., 2:] * config.shift_std], -1)
        warps = torch.eye(2, 3, device=device) + perturbations
        points = transform_points(warps, make_grid(self.size, device).flatten(0, 1)).unflatten(1, self.size)
        self.exemplar_indices = torch.arange(config.variant_count, device=device) % len(exemplar_masks)
        variants = sample_maps(exemplar_masks[self.exemplar_indices], points)
        variants = ((variants - 0.5) * config.contrast + 0.5).clamp(0, 1)
        self.variant_masks = self._split_blocks(variants)
        self.variant_boundaries = self._split_blocks(compute_boundary(variants)[:, 1:])
        self.variant_costs = config.augmentation_penalty * noise.square().sum((1, 2))

        window_halves = torch.hann_window(2 * config.block_size + 2, periodic=False, device=device)[1:-1].view(2, -1)
        self.window_quarters = torch.kron(window_halves, window_halves)[:, None]  # [quarter, 1, pixel]
        centers = make_grid(self.grid_size, device).flatten(0, 1)
        covering_windows = centers[:, None] + 0.5 - make_grid((2, 2), device).flatten(0, 1)
        # [block x quarter, window]
        self.membership = (covering_windows.flatten(0, 1)[:, None] == centers).all(-1).float()
        squared_distances = (centers[:, None] - centers).square().sum(-1)
        coupling = (squared_distances == 0) + config.neighbor_weight * (squared_distances < 3) + config.global_weight
        self.pooling = coupling @ self.membership.T
        self.total_weight = self._join_blocks(self.membership.sum(1).view(-1, 4, 1, 1))

    def _split_blocks(self, maps: Tensor) -> Tensor:
        """Rearrange `maps` [n, channel, h, w] as [block, n, channel x pixel]."""
        step = self.config.block_size
        rows, columns = self.grid_size
        padded = F.pad(maps, (0, columns * step - self.size[1], 0, rows * step - self.size[0]))
        blocks = padded.view(*maps.shape[:2], rows, step, columns, step).permute(2, 4, 0, 1, 3, 5)
        return blocks.reshape(rows * columns, len(maps), -1)

    def _join_blocks(self, quarters: Tensor) -> Tensor:
        """Return the windowed sum [view, 1, h, w] of `quarters` [block, quarter, view, pixel]."""
        step = self.config.block_size
        rows, columns = self.grid_size
        blocks = (quarters * self.window_quarters).sum(1).view(rows, columns, -1, step, step).permute(2, 0, 3, 1, 4)
        return blocks.reshape(-1, 1, rows * step, columns * step)[..., : self.size[0], : self.size[1]]

    def _correlate_variants(self, maps: Tensor, variants: Tensor) -> Tensor:
        """Return [window, view, variant]: windowed inner products of `maps` and `variants`, pooled over windows."""
        quarters = self._split_blocks(maps)[:, None] * self.window_quarters.repeat(1, 1, maps.shape[1])
        products = quarters.flatten(1, 2) @ variants.mT
        return (self.pooling @ products.view(len(self.membership), -1)).view(len(self.pooling), len(maps), -1)

    def score_boundaries(self, edge_vectors: Tensor, excluded_exemplars: Tensor | None = None) -> Tensor:
        """Return the variants' log prior [window, view, variant] given `edge_vectors` [view, 2, h, w].

        `excluded_exemplars` [view] prevents a training image from using its own mask.
        """
        scores = self._correlate_variants(edge_vectors * self.config.edge_weight, self.variant_boundaries)
        scores = scores - self.variant_costs
        if excluded_exemplars is None:
            return scores
        return scores.masked_fill(self.exemplar_indices == excluded_exemplars[:, None], -1e4)

    def fit(self, votes: Tensor, log_prior: Tensor) -> Tensor:
        """Return the posterior mean mask [view, 1, h, w], given foreground `votes` [view, 1, h, w] in [-1, 1]."""
        scores = self._correlate_variants(votes * self.config.color_weight, self.variant_masks) + log_prior
        # The lower bound avoids denormal numbers, which are slow.
        posterior = torch.maximum(scores, scores.amax(-1, keepdim=True) - 30).softmax(-1)
        block_weights = (self.membership @ posterior.flatten(1)).view(len(self.variant_masks), -1, posterior.shape[-1])
        mask = self._join_blocks((block_weights @ self.variant_masks).unflatten(1, (4, -1))) / self.total_weight
        return torch.lerp(mask, blur_binomial(mask), self.config.blur_weight)
