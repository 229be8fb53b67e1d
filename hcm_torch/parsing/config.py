"""Constants of the parser (section 3.2)."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ParserConfig:
    """A model stores the values that it was learned with. In a tuple by level, the last entry repeats."""

    max_displacements: tuple[int, ...] = (1, 3, 3, 2)  # evidence cells from the parent's prediction, by level
    max_rotations: tuple[int, ...] = (0, 1, 2, 3)  # angle steps from the parent's angle, by level
    angle_step_degrees: float = 16.0
    rotation_cost_ratio: float = 1.0  # of a rotation's cost to the curvature of the horizontal term
    scales: tuple[float, ...] = (1.0, 0.85, 1.18)  # of the offsets of a node's children, above level 1
    max_offset: int = 12  # evidence cells from a node's reference position, in an articulated parse
    proposal_count: int = 2  # kept for each node under the exact energy
    leaf_displacement_cost: float = 0.01  # per squared pixel, in the selection of a leaf's proposals
    leaf_sliding_cost: float = 0.05  # added to it along the edge, which keeps the leaves evenly spaced
    foreground_weight: float = 1.0  # of the foreground's gradient in a boundary leaf's response, relative to edgelets
    energy_weight: float = 0.15  # of the exact energy, over its expected value, in a detection's raw score
    flow_sigma: float = 8.0  # of the deformation that warps the shape prior for scoring, in model pixels

    def disable_articulation(self) -> "ParserConfig":
        """Return a copy in which nodes only translate."""
        return replace(self, max_rotations=(0,), scales=(1.0,))

    def list_max_displacements(self, depth: int) -> list[int]:
        """Return the maximum displacement from the parent's prediction for each level from 0 to `depth`."""
        return [self.max_displacements[min(level, len(self.max_displacements) - 1)] for level in range(depth + 1)]

    def list_max_rotations(self, depth: int) -> list[int]:
        """Return the maximum rotation for each level from 0 to `depth`.

        The root has the angle of the pose, and its children have the largest range whatever their level.
        """
        below = [self.max_rotations[min(level, len(self.max_rotations) - 1)] for level in range(depth - 1)]
        return [*below, self.max_rotations[-1], 0]
