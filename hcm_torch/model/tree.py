"""The hierarchical compositional model as flat tensors (section 3.1)."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from hcm_torch.ops.batch import TensorBatch, TensorContainer

MAX_SLOTS = 6  # children of one node, not counting alternatives


@dataclass(frozen=True)
class Tree(TensorContainer):
    """Nodes are numbered level by level, the leaves first and the root last. `inner` indexes the non-leaf nodes."""

    level_sizes: tuple[int, ...]  # number of nodes on each level
    slot_counts: tuple[int, ...]  # maximum number of occupied slots of a node on each level; 0 for the leaves
    reference_state: Tensor  # [node, 4] x, y, angle and scale in the model's frame
    children: Tensor  # [inner, slot, alternative] node indices, or -1
    leaf_channels: Tensor  # [leaf] the evidence channel that each leaf responds to
    leaf_weights: Tensor  # [leaf]
    leaf_polarities: Tensor  # [leaf] 1 or -1 if the foreground is at +90 or -90 degrees to a boundary leaf, else 0
    joints: Tensor  # [node, 2] the point of the model's frame about which a node rotates
    missing_cost: Tensor  # [node] the data term of a missing node
    expected_score: float  # the negated sum of the data terms when every leaf has its mean response
    mean: Tensor  # [inner, triplet, 12] of the ITV
    precision: Tensor  # [inner, triplet, 12] the weighted inverse variance of the ITV
    stiffness: Tensor  # [node, 4] curvature of the horizontal term: x and y in cells, angle in radians, log scale
    added_top_down: Tensor  # [node] bool
    concepts: Tensor  # [node] index in the vocabulary of the node's level; -1 if it was not recorded

    @property
    def depth(self) -> int:
        """The root's level."""
        return len(self.level_sizes) - 1

    def get_node_slice(self, level: int) -> slice:
        """Return the indices of the nodes of `level`."""
        starts = [0, *accumulate(self.level_sizes)]
        return slice(starts[level], starts[level + 1])

    def get_inner_slice(self, level: int) -> slice:
        """Return the `inner` indices of the nodes of `level`."""
        nodes = self.get_node_slice(level)
        return slice(nodes.start - self.level_sizes[0], nodes.stop - self.level_sizes[0])

    def get_child_indices(self, level: int) -> Tensor:
        """Return [node, slot, alternative]: the children of `level`, indexed within their level; negative if none."""
        children = self.children[self.get_inner_slice(level), : self.slot_counts[level]]
        return children - self.get_node_slice(level - 1).start

    def get_parent_indices(self) -> Tensor:
        """Return [node, 3]: each node's parent (-1 for the root), its slot there, and its index in that slot.

        The result is cached, and must not be modified.
        """
        return self._parent_indices

    @cached_property
    def _parent_indices(self) -> Tensor:
        children = self.children.flatten()
        nodes = torch.arange(len(self.reference_state), device=children.device)
        position = (children == nodes[:, None]).float().argmax(1)
        alternative_count = self.children.shape[2]
        parent = position // (MAX_SLOTS * alternative_count) + self.level_sizes[0]
        indices = torch.stack([parent, position // alternative_count % MAX_SLOTS, position % alternative_count], 1)
        indices[-1, 0] = -1
        return indices


@dataclass(frozen=True)
class Parses(TensorBatch):
    """A state for every node of a tree, in each of several views."""

    state: Tensor  # [view, node, 4] in the view's frame; a missing node has the state that its parent predicts
    selected: Tensor  # [view, node] false in alternatives that were not chosen
    present: Tensor  # [view, node] false where not selected, missing, or below a missing node
    score: Tensor  # [view] the negated energy
