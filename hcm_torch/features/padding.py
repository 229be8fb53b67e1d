"""Detection of padding: letterboxing, margins, scanned borders and the corners that a rotation leaves.

Padding is a region of one color outside a rectangle whose sides are edges along most of their length. A plain backdrop
around an object fails that test, unless the object is a rectangle; then the color of its rim decides.
"""

from dataclasses import dataclass

import numpy as np

GRID_SIZE = 100  # samples along each side of the image
COLOR_TOLERANCE = 14  # of 8-bit values, for compression noise
ANGLES = np.deg2rad(np.arange(-45.0, 45.0))
MIN_SIDE_SUPPORT = 0.8  # fraction of the rectangle's visible perimeter at which the content starts
RIM_DEPTH = 0.025  # inside a side, in image coordinates
INSET = 0.012  # by which the sides move inward, past their blurred transition
MIN_RIM_VARIATION = 14.0  # of 8-bit values, below which a rim has one color
MIN_BORDER_AREA = 0.75  # of the image; a floating rectangle with a uniform rim that covers less is an object
MIN_CONTENT_AREA = 0.1


@dataclass(frozen=True)
class _Rectangle:
    axes: np.ndarray  # [2, 2] unit vectors as rows
    low: np.ndarray  # [2] along each axis, in image coordinates
    high: np.ndarray  # [2]


def _fit_rectangle(is_content: np.ndarray, points: np.ndarray) -> _Rectangle:
    """Return the rectangle around the content `is_content` [n, n] at `points` [n, n, 2] that covers least image."""
    last = len(is_content) - 1
    rows = np.flatnonzero(is_content.any(1))
    ends = [is_content[rows].argmax(1), last - is_content[rows, ::-1].argmax(1)]
    boundary = np.concatenate([points[rows, columns] for columns in ends])
    axes = np.stack([[np.cos(ANGLES), np.sin(ANGLES)], [-np.sin(ANGLES), np.cos(ANGLES)]]).transpose(2, 0, 1)
    projections = axes @ boundary.T
    low = projections.min(2)
    high = projections.max(2)
    samples = axes @ points[2::4, 2::4].reshape(-1, 2).T
    depth = np.minimum(samples - low[..., None], high[..., None] - samples).min(1)
    best = np.clip(depth * GRID_SIZE / 4 + 0.5, 0, 1).sum(1).argmin()
    return _Rectangle(axes[best], low[best], high[best])


def _compute_rim_variation(colors: np.ndarray, points: np.ndarray) -> float:
    """Return the mean absolute deviation between the mean `colors` [n, 3] of eight sectors of a rim at `points`."""
    x, y = (points - points.mean(0)).T
    sectors = np.array_split(colors[np.argsort(np.arctan2(y, x))], min(8, len(colors)))
    means = np.stack([sector.mean(0) for sector in sectors])
    return float(np.abs(means - means.mean(0)).max(1).mean())


def _test_padding_color(samples: np.ndarray, color: np.ndarray, extent: np.ndarray) -> np.ndarray | None:
    """Return the content transform if `color` is the color of padding in `samples` [n, n, 3], else None."""
    is_content = np.abs(samples - color).max(2) > COLOR_TOLERANCE
    # Remove isolated samples, such as compression artifacts.
    is_content &= (np.roll(is_content, 1, 0) | np.roll(is_content, -1, 0)) & (
        np.roll(is_content, 1, 1) | np.roll(is_content, -1, 1)
    )
    if is_content.mean() < MIN_CONTENT_AREA:
        return None
    centers = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
    points = np.stack(np.meshgrid(centers * extent[0], centers * extent[1]), -1)
    rectangle = _fit_rectangle(is_content, points)
    projections = points @ rectangle.axes.T
    depths = np.concatenate([projections - rectangle.low, rectangle.high - projections], -1)  # [n, n, side]
    is_visible = (depths < -1e-6).mean((0, 1)) > 0.004  # whether the image continues beyond each side
    if not is_visible.any():
        return None
    depth = depths[..., is_visible].min(-1)
    is_rim = (depth > RIM_DEPTH / 2) & (depth < 1.5 * RIM_DEPTH)
    if not is_rim.any() or is_content[is_rim].mean() < MIN_SIDE_SUPPORT:
        return None

    if _compute_rim_variation(samples[is_rim], points[is_rim]) < MIN_RIM_VARIATION:
        reaches_border = any(is_content[[0, 1, -2, -1]].any(1)) and any(is_content[:, [0, 1, -2, -1]].any(0))
        is_floating = is_visible.all() and not reaches_border
        is_cropped = np.prod(rectangle.high - rectangle.low) > 1.1 * (depth > 0).mean() * extent.prod()
        is_octagon = is_cropped and abs(rectangle.axes[0, 1]) > 0.6
        if is_octagon or (is_floating and (depth > 0).mean() < MIN_BORDER_AREA):
            return None
    low = rectangle.low + np.where(is_visible[:2], INSET, -1)
    high = rectangle.high - np.where(is_visible[2:], INSET, -1)
    return np.hstack([rectangle.axes, -(low + high)[:, None] / 2]) * (2 / (high - low))[:, None]


def find_content_transform(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
    """Return the affine map [2, 3] from image coordinates to those in which the content spans [-1, 1], or None.

    `pixels` [n, n, 3] is the image stretched to a square, and `size` its original width and height. None means that
    the image has no padding.
    """
    corners = pixels[[1, 1, -2, -2], [1, -2, 1, -2]].astype(np.int16)
    agreement = (np.abs(corners[:, None] - corners).max(2) <= COLOR_TOLERANCE // 2).sum(1)
    if agreement.max() < 2:
        return None
    indices = ((np.arange(GRID_SIZE) + 0.5) * (len(pixels) / GRID_SIZE)).astype(np.intp)
    samples = pixels[indices][:, indices].astype(np.int16)
    color = corners[agreement.argmax()]
    border = np.concatenate([samples[0], samples[-1], samples[:, 0], samples[:, -1]])
    if (np.abs(border - color).max(1) <= COLOR_TOLERANCE // 2).mean() < 0.4:
        return None
    return _test_padding_color(samples, color, np.divide(size, max(size)))


def fill_padding(pixels: np.ndarray, size: tuple[int, int], to_content: np.ndarray) -> np.ndarray:
    """Return `pixels` [n, n, 3] with the padding replaced by the nearest content, so that its edge has no gradient."""
    side = len(pixels)
    centers = (np.arange(side, dtype=np.float32) + 0.5) / side
    to_unit = (to_content * (*np.divide(size, max(size)), 1)).astype(np.float32)
    u, v = (a * centers + (b * centers + c)[:, None] for a, b, c in to_unit)
    outside = np.flatnonzero((np.abs(u) > 1) | (np.abs(v) > 1))
    nearest = np.clip(np.stack([u.flat[outside], v.flat[outside]]), -1, 1) - to_unit[:, 2:]
    columns, rows = np.clip(np.linalg.inv(to_unit[:, :2]) @ nearest * side, 0, side - 1).astype(np.intp)
    filled = pixels.copy()
    filled.reshape(-1, 3)[outside] = pixels[rows, columns]
    return filled
