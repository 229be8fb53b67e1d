"""Background statistics of coarse cells, and whitening by them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.batch import TensorContainer

KERNEL_SIZE = 5  # cells over which the covariance is modeled
EIGENVALUE_FLOOR = 0.45  # added to the covariance's eigenvalues, as a fraction of their mean


@dataclass(frozen=True)
class BackgroundStatistics(TensorContainer):
    """The mean and covariance of cells at any position in the training images.

    Whitening by them discounts common structure, such as long lines, parallel lines and texture.
    """

    mean: Tensor  # [channel, 1, 1]
    whitening_filter: Tensor  # [channel, channel, k, k] the central row of the covariance's inverse square root

    @property
    def whitened_count(self) -> int:
        """The number of leading channels that are whitened. Later channels have a `mean` of 0."""
        return len(self.whitening_filter)

    @classmethod
    def fit(
        cls, cells: Tensor, valid_mask: Tensor, orientation_count: int, channel_count: int
    ) -> "BackgroundStatistics":
        """Estimate from the first `channel_count` channels of `cells` [image, channel, H, W] and their mirror images.

        `valid_mask` [image, H, W] selects the cells.
        """
        mean_padding = (0, 0, 0, 0, 0, cells.shape[1] - channel_count)
        cells = cells[:, :channel_count]
        window_shape = (channel_count, KERNEL_SIZE, KERNEL_SIZE)
        mirrored_channels = torch.arange(channel_count, device=cells.device)
        mirrored_channels[:orientation_count] = -mirrored_channels[:orientation_count] % orientation_count
        mean = (cells * valid_mask[:, None]).sum((0, 2, 3)) / valid_mask.sum()
        mean = ((mean + mean[mirrored_channels]) / 2)[:, None, None]
        centered = (cells - mean) * valid_mask[:, None]
        windows = (F.unfold(pyramid[None], KERNEL_SIZE)[0] for pyramid in centered)
        covariance = torch.stack([columns @ columns.T for columns in windows]).sum(0) / valid_mask.sum()
        covariance = covariance.view(*window_shape, *window_shape)
        mirrored_covariance = covariance[mirrored_channels][:, :, :, mirrored_channels].flip(2, 5)
        covariance = (covariance + mirrored_covariance).view(channel_count * KERNEL_SIZE**2, -1) / 2
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance.cpu().double())
        gains = (eigenvalues + EIGENVALUE_FLOOR * eigenvalues.mean() + 1e-9).rsqrt()
        inverse_root = ((eigenvectors * gains) @ eigenvectors.T).view(*window_shape, *window_shape)
        return cls(
            F.pad(mean, mean_padding), inverse_root[:, KERNEL_SIZE // 2, KERNEL_SIZE // 2].float().to(cells.device)
        )

    def whiten_cells(self, centered: Tensor) -> Tensor:
        """Whiten cells [..., channel, H, W] from which `mean` has been subtracted, and drop the other channels."""
        centered = centered[..., : self.whitened_count, :, :]
        padding = self.whitening_filter.shape[-1] // 2
        return F.conv2d(centered.flatten(0, -4), self.whitening_filter, padding=padding).view(centered.shape)
