"""Linear and morphological filters on the last dimensions of a tensor.

Torch's pooling is one launch on CUDA, but is many times slower than arithmetic on shifted slices on the CPU.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.ops.transfer import upload_tensor

MAX_MATRIX_LENGTH = 200  # of maps that the CPU resizes faster by matrix products than by `interpolate`
MAX_CUDA_REDUCTION = 16  # CUDA's antialiased `interpolate` keeps its filters in shared memory, and fails near 100.


@functools.lru_cache(maxsize=512)
def _make_blur_matrix(sizes: tuple[int, ...], sigma: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the matrix that blurs flattened dimensions of `sizes`."""
    size, *others = sizes
    if others:
        return torch.kron(*(_make_blur_matrix(tuple(part), sigma, device, dtype) for part in ([size], others)))
    index = torch.arange(size, device="cpu", dtype=dtype)
    distance = (index[:, None] - index) / sigma
    return upload_tensor((-0.5 * distance**2).masked_fill(distance.abs() > 4, -torch.inf).softmax(1), device)


def blur_gaussian(maps: Tensor, sigma: float, dimension_count: int = 2) -> Tensor:
    """Blur small `maps` along their last `dimension_count` dimensions by matrix products; `sigma` is in cells.

    The kernel is renormalized at the borders, and the cost does not depend on `sigma`.
    """
    sizes = maps.shape[-dimension_count:]
    first = _make_blur_matrix(sizes[:1], sigma, maps.device, maps.dtype)
    combined = _make_blur_matrix(sizes[1:], sigma, maps.device, maps.dtype)  # One long product is faster than several.
    return (first @ (maps.flatten(1 - dimension_count) @ combined.T)).view(maps.shape)


def _pool_maps(pool: Callable[..., Tensor], maps: Tensor, size: int, stride: int, padding: int = 0) -> Tensor:
    """Apply the 2-D pooling function `pool` to `maps` [..., H, W]."""
    pooled = pool(maps.reshape(-1, 1, *maps.shape[-2:]), size, stride, padding)
    return pooled.view(*maps.shape[:-2], *pooled.shape[-2:])


def blur_binomial(maps: Tensor) -> Tensor:
    """Filter `maps` [n, channel, H, W] with the 3 x 3 binomial kernel, replicating the border."""
    maps = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    if maps.is_cuda:
        return _pool_maps(F.avg_pool2d, _pool_maps(F.avg_pool2d, maps, 2, 1), 2, 1)
    maps = (maps[..., 2:] + maps[..., :-2]).add_(maps[..., 1:-1], alpha=2)
    return (maps[..., 2:, :] + maps[..., :-2, :]).add_(maps[..., 1:-1, :], alpha=2).div_(16)


@functools.cache
def _get_diagonal_kernels(device: torch.device) -> Tensor:
    from kornia.filters import get_sobel_kernel2d  # The import takes 0.4 s, and only CUDA needs it.

    along_x, along_y = get_sobel_kernel2d(dtype=torch.float32)
    return (torch.stack([along_x + along_y, along_x - along_y])[:, None, None] / 2).to(device)


def compute_diagonal_derivatives(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return half the sum and half the difference of the Sobel responses along x and y of `maps` [n, channel, H, W].

    They are the diagonal differences of the sums of 2 x 2 blocks. The border is replicated.
    """
    padded = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    if maps.is_cuda:
        planes = padded.flatten(0, 1)[None]  # A depthwise convolution does not round to TF32.
        kernels = _get_diagonal_kernels(maps.device).expand(-1, planes.shape[1], -1, -1, -1)
        first, second = (F.conv2d(planes, kernel, groups=len(kernel)).view(maps.shape) for kernel in kernels)
        return first, second
    sums = padded[..., 1:, :] + padded[..., :-1, :]
    sums = sums[..., 1:] + sums[..., :-1]
    return sums[..., 1:, 1:] - sums[..., :-1, :-1], sums[..., :-1, 1:] - sums[..., 1:, :-1]


def dilate_maps(maps: Tensor, radius: int = 1) -> Tensor:
    """Return the maximum of `maps` [..., H, W] over a square of side 2 `radius` + 1."""
    if maps.is_cuda:
        return _pool_maps(F.max_pool2d, maps, 2 * radius + 1, 1, radius)
    for _ in range(radius):
        maps = F.pad(maps, (1, 1, 1, 1), value=-torch.inf)
        maps = torch.maximum(torch.maximum(maps[..., 2:], maps[..., :-2]), maps[..., 1:-1])
        maps = torch.maximum(torch.maximum(maps[..., 2:, :], maps[..., :-2, :]), maps[..., 1:-1, :])
    return maps


def downsample_2x(maps: Tensor) -> Tensor:
    """Return the means of the 2 x 2 blocks of `maps` [..., H, W]. H and W must be even."""
    if maps.is_cuda:
        return _pool_maps(F.avg_pool2d, maps, 2, 2)
    maps = maps[..., ::2, :] + maps[..., 1::2, :]
    return (maps[..., ::2] + maps[..., 1::2]).div_(4)


def subsample_2x(maps: Tensor) -> Tensor:
    """Return every second row and column of `maps` [..., H, W], which keeps the distribution of their values."""
    return maps[..., ::2, ::2].contiguous()


def blur_and_downsample(maps: Tensor) -> Tensor:
    """Return `downsample_2x(blur_binomial(maps))`, on the CPU with one separable [1, 3, 3, 1] kernel."""
    if maps.is_cuda:
        return downsample_2x(blur_binomial(maps))
    maps = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    maps = (maps[..., :-2:2, :] + maps[..., 3::2, :]).add_(maps[..., 1:-1:2, :] + maps[..., 2::2, :], alpha=3)
    return (maps[..., :-2:2] + maps[..., 3::2]).add_(maps[..., 1:-1:2] + maps[..., 2::2], alpha=3).div_(64)


def _interpolate_maps(maps: Tensor, size: tuple[int, int], antialias: bool) -> Tensor:
    return F.interpolate(maps, size=size, mode="bilinear", antialias=antialias)


@functools.lru_cache(maxsize=512)
def get_resize_matrix(length: int, new_length: int, antialias: bool, device: torch.device) -> Tensor:
    """Return the matrix [length, new_length] that resizes a row bilinearly. It must not be modified."""
    identity = torch.eye(length, dtype=torch.float32, device="cpu")
    return upload_tensor(_interpolate_maps(identity[None, None], (length, new_length), antialias)[0, 0], device)


def resize_maps(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize `maps` [n, channel, H, W] to `size` (height, width) bilinearly, with antialiasing when reducing."""
    if not maps.shape[1]:  # `interpolate` rejects a tensor without channels.
        return maps.new_empty(len(maps), 0, *size)
    height, width = maps.shape[2:]
    antialias = size[1] < width
    reduction = max(height / size[0], width / size[1])
    uses_matrices = reduction > MAX_CUDA_REDUCTION if maps.is_cuda else max(height, width) <= MAX_MATRIX_LENGTH
    if not uses_matrices or maps.dtype != torch.float32:
        return _interpolate_maps(maps, size, antialias)
    rows = get_resize_matrix(height, size[0], antialias, maps.device).T
    return rows @ (maps @ get_resize_matrix(width, size[1], antialias, maps.device))
