"""Size measurements of a detection, in pixels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hcm_torch.export.rle import decode_mask_crop

FERET_DIRECTION_COUNT = 180  # the diameter is underestimated by at most 1 - cos(0.5 degrees), or 0.004%


def compute_feret_diameter(segmentation: dict[str, Any]) -> float:
    """Return the maximum Feret (caliper) diameter of an RLE `segmentation`, over the corners of its pixels."""
    mask, _ = decode_mask_crop(segmentation)
    if not mask.size:
        return 0.0
    columns = np.flatnonzero(mask.any(0))
    tops = mask.argmax(0)[columns]
    bottoms = len(mask) - mask[::-1].argmax(0)[columns]
    corners = np.concatenate([np.column_stack([x, y]) for x in (columns, columns + 1) for y in (tops, bottoms)])
    angles = np.linspace(0, np.pi, FERET_DIRECTION_COUNT, endpoint=False)
    return float(np.ptp(corners @ np.stack([np.cos(angles), np.sin(angles)]), axis=0).max())


def compute_centroid_size(landmarks: Mapping[str, Sequence[float]], names: Sequence[str]) -> float | None:
    """Return the root of the summed squared distances of the landmarks `names` from their centroid.

    The result is None if a landmark is missing, because sizes of different landmark sets are not comparable.
    """
    if len(names) < 2 or any(name not in landmarks for name in names):
        return None
    positions = np.array([landmarks[name] for name in names], float)
    return float(np.linalg.norm(positions - positions.mean(0)))
