"""An index of the model's tree for the figures: each node's ancestors, leaves and color."""

import math
from collections import defaultdict
from typing import TypedDict

import numpy as np

from hcm_torch.results import Structure
from hcm_torch.visualization.colors import TEXT_COLOR, get_palette_color

TARGET_PART_COUNT = 10  # about the number of colors that a reader can distinguish


class HighlightAttributes(TypedDict):
    part: str
    lineage: str


class PartHierarchy:
    """Colors each component at the level whose node count is closest to `TARGET_PART_COUNT`.

    The colors depend only on the structure, so they agree between images, reports and notebooks.
    """

    def __init__(self, structure: Structure) -> None:
        node_count = len(structure.ids)
        self.structure = structure
        self.root = node_count - 1
        self.children: list[list[int]] = [[] for _ in range(node_count)]
        self.lineage = [[node] for node in range(node_count)]  # each node, then its ancestors up to the root
        for node in reversed(range(self.root)):
            parent = int(structure.parent[node])
            self.children[parent].insert(0, node)
            self.lineage[node] += self.lineage[parent]

        self.leaves: list[list[int]] = [[] for _ in range(node_count)]  # each node's descendant leaves
        leaves_by_parent = defaultdict(list)
        for leaf in range(structure.leaf_count):
            leaves_by_parent[int(structure.parent[leaf])].append(leaf)
            for node in self.lineage[leaf]:
                self.leaves[node].append(leaf)
        self.leaves_by_parent: dict[int, list[int]] = dict(leaves_by_parent)

        self._color_levels = [1] * node_count  # of each node's component
        self._colors: dict[int, str] = {}
        for component_root in self.children[self.root] if structure.component_count > 1 else [self.root]:
            self._color_component(component_root)
        self.colored_parts = list(self._colors)

    def _color_component(self, root: int) -> None:
        parents = [node for node in self.leaves_by_parent if root in self.lineage[node]]
        parts_by_level = {
            level: sorted({self._find_highest_ancestor(node, level) for node in parents})
            for level in range(1, max(int(self.structure.level[root]), 2))
        }
        level = min(parts_by_level, key=lambda level: abs(math.log(len(parts_by_level[level]) / TARGET_PART_COUNT)))
        self._colors |= {part: get_palette_color(index) for index, part in enumerate(parts_by_level[level])}
        for node, lineage in enumerate(self.lineage):
            if root in lineage:
                self._color_levels[node] = level

    def _find_highest_ancestor(self, node: int, max_level: int) -> int:
        return max([node] + [other for other in self.lineage[node] if self.structure.level[other] <= max_level])

    def get_part(self, node: int) -> int:
        """Return the colored part that contains `node`, or `node` itself if it lies above the colored level."""
        return self._find_highest_ancestor(node, self._color_levels[node])

    def get_color(self, node: int) -> str:
        return self._colors.get(self.get_part(node), TEXT_COLOR)

    def get_component_root(self, node: int) -> int:
        """Return the highest ancestor of `node` within its component."""
        return self.lineage[node][-2] if self.structure.component_count > 1 and node != self.root else self.root

    def split_components(self) -> list["PartHierarchy"]:
        """Return the hierarchy of each component, in which its nodes have the same ids and colors."""
        structure = self.structure
        return [PartHierarchy(structure.select_component(index)) for index in range(structure.component_count)]

    def is_alternative(self, node: int) -> bool:
        """Return whether `node` or an ancestor is a non-default alternative of an OR node."""
        return bool(self.structure.alternative[self.lineage[node]].any())

    def get_attributes(self, node: int, selected_node: int | None = None) -> HighlightAttributes:
        """Return the attributes that highlight a shape when `node` or an ancestor is selected.

        Hovering over the shape selects `selected_node`, which defaults to `node`.
        """
        ids = self.structure.ids
        lineage = " ".join(ids[ancestor] for ancestor in self.lineage[node])
        return {"part": ids[node if selected_node is None else selected_node], "lineage": lineage}

    @property
    def leaf_states(self) -> np.ndarray:
        """[leaf, 3] x, y and angle of the leaves in model coordinates."""
        return self.structure.state[: self.structure.leaf_count, :3]
