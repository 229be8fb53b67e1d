"""Pasting masks from the model's frame into the image. Worker processes use this module; it does not import torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from hcm_torch.data.image_io import DecodedImage

Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class FrameMask:
    """The mask of one instance in the model's frame."""

    soft_mask: np.ndarray  # [H, W] uint8
    color_models: np.ndarray  # [4, H / 2, W / 2] from `fit_local_color_models`
    to_image: np.ndarray  # [2, 3] from the pixels of `soft_mask`, counted from its corner, to the image's
    shape_prior: np.ndarray  # [h, w] covers the frame, and decides the pixels that two masks contain
    matte_weight: float  # of the local color models


@dataclass(frozen=True)
class MaskCrop:
    """A mask within a rectangle of an image."""

    left: int
    top: int
    mask: np.ndarray  # [height, width] bool

    @property
    def slices(self) -> tuple[slice, slice]:
        height, width = self.mask.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


def _compute_bounding_box(corners: np.ndarray, width: int, height: int) -> Box:
    left, top = np.clip(np.floor(corners.min(0)), 0, (width, height)).astype(int).tolist()
    right, bottom = np.clip(np.ceil(corners.max(0)), 0, (width, height)).astype(int).tolist()
    return left, top, right, bottom


def _interpolate_mask(soft_mask: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the bilinear samples [n] of `soft_mask` at `points` [2, n], in pixels from its corner."""
    padded = np.pad(soft_mask, 1, "edge").astype(np.float32)
    points = np.clip(points, 0, np.array(soft_mask.shape[::-1], np.float32)[:, None]) + 0.5
    corners = np.floor(points)
    x_fractions, y_fractions = points - corners
    width = padded.shape[1]
    indices = (corners[1] * width + corners[0]).astype(np.intp)
    upper_left, upper_right, lower_left, lower_right = (
        padded.ravel()[offset:].take(indices) for offset in (0, 1, width, width + 1)
    )
    upper = upper_left + (upper_right - upper_left) * x_fractions
    lower = lower_left + (lower_right - lower_left) * x_fractions
    samples: np.ndarray = upper + (lower - upper) * y_fractions
    return samples


def _refine_boundary(frame_mask: FrameMask, points: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return the soft mask [n] at `points` [2, n], adjusted by the pixels' `colors` [n, 3] where it is uncertain."""
    values = _interpolate_mask(frame_mask.soft_mask, points).astype(np.uint8)
    _, height, width = frame_mask.color_models.shape
    columns = np.clip(points[0] / 2, 0, width - 1).astype(np.intp)
    rows = np.clip(points[1] / 2, 0, height - 1).astype(np.intp)
    red, green, blue, offsets = frame_mask.color_models.reshape(4, -1).take(rows * width + columns, 1)
    adjustments = np.clip(red * colors[:, 0] + green * colors[:, 1] + blue * colors[:, 2] + offsets, -0.5, 0.5)
    is_uncertain = (values >= 32) & (values < 224)
    adjusted: np.ndarray = np.clip(values + 255 * frame_mask.matte_weight * adjustments * is_uncertain, 0, 255)
    return adjusted.astype(np.uint8)


def paste_mask(frame_mask: FrameMask, image: DecodedImage) -> MaskCrop | None:
    """Return `frame_mask` at the full size of `image`, with its boundary refined; None if it is entirely outside."""
    source = Image.fromarray(frame_mask.soft_mask)
    height, width = image.pixels.shape[:2]
    if (source_box := source.getbbox()) is None:
        return None
    reduction = np.array([width / image.width, height / image.height])
    forward = np.vstack([frame_mask.to_image * reduction[:, None], (0, 0, 1)])
    corners = np.array([(x, y, 1) for x in source_box[0::2] for y in source_box[1::2]]) @ forward[:2].T
    left, top, right, bottom = _compute_bounding_box(corners, width, height)
    if left == right or top == bottom:
        return None
    backward = (np.linalg.inv(forward) @ ((1, 0, left), (0, 1, top), (0, 0, 1)))[:2]
    coefficients = backward.flatten().tolist()
    size = (right - left, bottom - top)
    # Bilinear interpolation is ten times as slow as this, and only the band around the boundary needs it.
    values = np.array(source.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.NEAREST))
    band = np.flatnonzero(values - np.uint8(1) < 254)  # The subtraction wraps, which selects 1 to 254.
    y = band // (right - left)
    x = band - y * (right - left)
    points = backward.astype(np.float32) @ np.stack([x + 0.5, y + 0.5, np.ones(len(band))], dtype=np.float32)
    colors = image.pixels.reshape(-1, 3).take((y + top) * width + x + left, 0)
    values.put(band, _refine_boundary(frame_mask, points, colors))
    if (width, height) == (image.width, image.height):
        return MaskCrop(left, top, values > 127)

    full_corners = np.array([(left, top), (right, bottom)]) / reduction
    inner_corners = np.array([np.ceil(full_corners[0]), np.floor(full_corners[1] + 1e-6)])
    x0, y0, x1, y1 = _compute_bounding_box(inner_corners, image.width, image.height)
    if x0 >= x1 or y0 >= y1:
        return None
    box = np.clip(np.array([(x0, y0), (x1, y1)]) * reduction - (left, top), 0, values.shape[::-1]).flatten()
    enlarged = Image.fromarray(values).resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR, tuple(box.tolist()))
    return MaskCrop(x0, y0, np.asarray(enlarged) > 127)


def _sample_shape_prior(frame_mask: FrameMask, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the shape prior of `frame_mask` at the image's pixels `x`, `y` [n]."""
    prior = frame_mask.shape_prior
    to_frame = np.linalg.inv(np.vstack([frame_mask.to_image, (0, 0, 1)]))
    columns, rows = (
        np.clip((a * (x + 0.5) + b * (y + 0.5) + c) * (length / mask_length), 0, length - 1).astype(np.intp)
        for (a, b, c), length, mask_length in zip(
            to_frame[:2], prior.shape[::-1], frame_mask.soft_mask.shape[::-1], strict=True
        )
    )
    return prior[rows, columns]


def paste_instances(frame_masks: list[FrameMask], image: DecodedImage) -> tuple[np.ndarray, dict[int, Box]]:
    """Return the label image [height, width] of `frame_masks`, and the boxes of the visible ones by their indices.

    The k-th visible mask has the label k + 1. A pixel in two masks goes to the one with the higher shape prior there.
    """
    labels = np.zeros((image.height, image.width), np.min_scalar_type(len(frame_masks)))
    crops: dict[int, MaskCrop] = {}
    for index, frame_mask in enumerate(frame_masks):
        if (crop := paste_mask(frame_mask, image)) is None:
            continue
        window = labels[crop.slices]
        label = labels.dtype.type(index + 1)
        if crops:
            y, x = np.nonzero(crop.mask & (window > 0))
            owners = window[y, x]
            priors = _sample_shape_prior(frame_mask, x + crop.left, y + crop.top)
            for owner in np.unique(owners).tolist():
                owner_priors = _sample_shape_prior(frame_masks[owner - 1], x + crop.left, y + crop.top)
                is_won = (owners == owner) & (priors > owner_priors)
                window[y[is_won], x[is_won]] = label
        window += (crop.mask & (window == 0) if crops else crop.mask).view(np.uint8) * label
        crops[index] = crop

    boxes: dict[int, Box] = {}
    for index, crop in crops.items():
        window = labels[crop.slices]
        is_visible = window == index + 1 if len(crops) > 1 else crop.mask
        columns = np.flatnonzero(is_visible.any(0)) + crop.left
        rows = np.flatnonzero(is_visible.any(1)) + crop.top
        if len(rows):
            boxes[index] = (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)
            if len(boxes) != index + 1:
                window[is_visible] = len(boxes)
    return labels.astype(np.min_scalar_type(len(boxes)), copy=False), boxes
