"""Convert masks to polygons, for formats that have no raster masks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hcm_torch.export.rle import decode_mask_crop

RELATIVE_TOLERANCE = 0.002  # of the simplification, as a fraction of the mask's longer side
MIN_TOLERANCE = 0.6  # pixels; the staircase of a rasterized straight line deviates from it by up to 0.5


def trace_polygons(segmentation: dict[str, Any], relative_tolerance: float = RELATIVE_TOLERANCE) -> list[np.ndarray]:
    """Return one polygon [vertex, 2] per connected component of an RLE `segmentation`, as x and y in image pixels.

    Marching squares traces the contours, and the Douglas-Peucker algorithm simplifies them. Holes are joined to
    their outer contour with `join_rings`. The first vertex is not repeated.
    """
    from contourpy import contour_generator

    mask, origin = decode_mask_crop(segmentation)
    tolerance = max(relative_tolerance * max(mask.shape), MIN_TOLERANCE)
    contours: Any = contour_generator(z=np.pad(mask, 1), fill_type="OuterOffset").filled(0.5, 2)
    polygons = []
    for vertices, offsets in zip(*contours, strict=True):
        rings = [_simplify_ring(vertices[start:end], tolerance) for start, end in pairwise(offsets)]
        polygons.append((join_rings(rings) + origin - 0.5).round(2))  # -1 for the padding, +0.5 for pixel centers
    return polygons


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Join `rings` [vertex, 2] into one polygon with the same even-odd fill, by zero-width bridges.

    Each bridge connects the nearest pair of vertices, and is traversed once in each direction.
    """
    polygon = rings[0]
    for ring in rings[1:]:
        distances = np.linalg.norm(polygon[:, None] - ring[None], axis=2)
        polygon_index, ring_index = divmod(int(distances.argmin()), len(ring))
        detour = [ring[ring_index:], ring[: ring_index + 1]]
        polygon = np.concatenate([polygon[: polygon_index + 1], *detour, polygon[polygon_index:]])
    return polygon


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Simplify `ring` [vertex, 2], whose last vertex equals its first, to at least three distinct vertices."""
    points = ring[:, 0] + 1j * ring[:, 1]
    farthest_index = int(np.abs(points - points[0]).argmax())
    kept_indices = [0, farthest_index]
    pending = [(0, farthest_index), (farthest_index, len(points) - 1)]
    while pending:
        start, end = pending.pop()
        chord = points[end] - points[start]
        offsets = points[start:end] - points[start]
        distances = np.abs(offsets - (offsets / chord).real.clip(0, 1) * chord)
        if distances.max() > tolerance:
            split = start + int(distances.argmax())
            kept_indices.append(split)
            pending += [(start, split), (split, end)]
    if len(kept_indices) < 3:  # the ring is thinner than the tolerance
        return _simplify_ring(ring, tolerance / 2)
    return ring[sorted(kept_indices)]
