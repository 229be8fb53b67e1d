"""Edgelets as line segments in a tile."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from hcm_torch.visualization.canvas import LineSegments
from hcm_torch.visualization.parts import PartHierarchy

EDGELET_LENGTH = 4.0  # as drawn, in model pixels


@dataclass(frozen=True)
class ViewportTransform:
    """A uniform scaling and translation from model or image coordinates to tile coordinates."""

    scale: float
    offset: np.ndarray  # [2]

    @classmethod
    def from_points(cls, points: np.ndarray, width: int, height: int, margin: float = 0.0) -> "ViewportTransform":
        """Center `points` [n, 2 or more] in a tile at the largest scale that fits, with `margin` in their units."""
        minimum = points[:, :2].min(0) - margin
        maximum = points[:, :2].max(0) + margin
        tile_size = np.array([width, height])
        scale = float((tile_size / (maximum - minimum)).min())
        return cls(scale, (tile_size - scale * (minimum + maximum)) / 2)

    @classmethod
    def from_frame(cls, frame_width: int, frame_height: int, width: int, height: int) -> "ViewportTransform":
        return cls.from_points(np.array([[0, 0], [frame_width, frame_height]]), width, height)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the tile coordinates [..., 2] of `points` [..., 2 or more]."""
        return points[..., :2] * self.scale + self.offset

    def compute_endpoints(self, edgelets: np.ndarray, length: float = EDGELET_LENGTH) -> np.ndarray:
        """Return the endpoints [n, 4] in the tile of `edgelets` [n, 3], given as x, y and angle in degrees."""
        angles = np.radians(edgelets[:, 2])
        half_vectors = np.stack([np.cos(angles), np.sin(angles)], 1) * (length * self.scale / 2)
        centers = self(edgelets)
        return np.concatenate([centers - half_vectors, centers + half_vectors], 1)

    @property
    def line_width(self) -> float:
        return float(np.clip(self.scale * 1.1, 1.2, 3.6))


def make_part_segments(
    parts: PartHierarchy,
    endpoints: np.ndarray,
    line_width: float,
    outline_color: str | None = None,
    leaf_subset: Collection[int] | None = None,
    selected_node: int | None = None,
) -> list[LineSegments]:
    """Return the leaves' segments, grouped by parent and colored by part.

    `endpoints` [leaf, 4] is NaN for missing leaves. Hovering over a segment selects `selected_node`, or else its part.
    """
    is_present = np.isfinite(endpoints).all(1).tolist()
    segments = []
    for parent, leaves in parts.leaves_by_parent.items():
        visible_leaves = [leaf for leaf in leaves if is_present[leaf] and (leaf_subset is None or leaf in leaf_subset)]
        if visible_leaves:
            color = parts.get_color(parent)
            target = parts.get_part(parent) if selected_node is None else selected_node
            attributes = parts.get_attributes(parent, target)
            segments.append(LineSegments(endpoints[visible_leaves], color, line_width, outline_color, **attributes))
    return segments
