"""Trees as nested Python objects, which learning edits, and their conversion to tensors."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hcm_torch.model.tree import MAX_SLOTS, Tree
from hcm_torch.ops.itv import ITV_SIZE
from hcm_torch.ops.transfer import upload_tensor

MAX_TRIPLETS = 20  # of six slots
PROHIBITIVE_COST = 1e3


@dataclass(eq=False)
class Node:
    """A leaf, or a node whose `slots` each contain one or more alternatives. All leaves have the same depth."""

    slots: list[list["Node"]] = field(default_factory=list)
    x: float = 0.0  # of a leaf, in model pixels
    y: float = 0.0
    channel: int = 0
    weight: float = 0.0
    mean_response: float = 0.0
    polarity: int = 0
    added_top_down: bool = False
    concept: int = -1  # of an inner node, in the vocabulary of its level
    # The ITV of the first three slots in the concept's cluster: its mean less the reference value, then its variance.
    cluster_moments: tuple[float, ...] = (0.0,) * (2 * ITV_SIZE)

    def list_levels(self) -> list[list["Node"]]:
        """Return the nodes of this subtree level by level, from the leaves up."""
        levels = [[self]]
        while levels[0][0].slots:
            levels.insert(0, [child for node in levels[0] for slot in node.slots for child in slot])
        return levels

    def list_leaves(self) -> list["Node"]:
        return self.list_levels()[0]

    def copy_subtree(self) -> "Node":
        return replace(self, slots=[[child.copy_subtree() for child in slot] for slot in self.slots])

    def mark_top_down(self) -> None:
        """Record that the top-down process added this subtree."""
        for level in self.list_levels():
            for node in level:
                node.added_top_down = True

    def locate_joint(self, center: tuple[float, float]) -> tuple[float, float]:
        """Return the point up to which the subtree's leaves extend from its position toward the object's `center`."""
        x, y = self.position
        distance = max(math.dist((x, y), center), 1e-6)
        dx = (center[0] - x) / distance
        dy = (center[1] - y) / distance
        extent = min(distance, max((leaf.x - x) * dx + (leaf.y - y) * dy for leaf in self.list_leaves()))
        return x + extent * dx, y + extent * dy

    @property
    def position(self) -> tuple[float, float]:
        """A parent's position is the mean of its children's (equation 5)."""
        if not self.slots:
            return self.x, self.y
        xs, ys = zip(*(slot[0].position for slot in self.slots), strict=True)
        return sum(xs) / len(xs), sum(ys) / len(ys)

    @property
    def expected_score(self) -> float:
        """The subtree's score when every leaf has its mean response."""
        return sum(slot[0].expected_score for slot in self.slots) if self.slots else self.weight * self.mean_response


def stack_leaves(leaves: list[Node], device: torch.device) -> Tensor:
    """Return [leaf, 3]: x, y and channel."""
    return upload_tensor(torch.tensor([(leaf.x, leaf.y, leaf.channel) for leaf in leaves], dtype=torch.float32), device)


def flatten_tree(root: Node, orientation_count: int, missing_score_ratio: float | None, device: torch.device) -> Tree:
    """Return the tensors of the tree under `root`, with a horizontal term of zero.

    A missing node keeps `missing_score_ratio` of its expected score; with None, no node can be missing.
    """
    levels = root.list_levels()
    nodes = [node for level in levels for node in level]
    node_indices = {node: index for index, node in enumerate(nodes)}
    leaves = levels[0]
    inner_nodes = nodes[len(leaves) :]
    alternative_count = max(len(slot) for node in inner_nodes for slot in node.slots)
    children = [
        [[node_indices[child] for child in slot] + [-1] * (alternative_count - len(slot)) for slot in node.slots]
        + [[-1] * alternative_count] * (MAX_SLOTS - len(node.slots))
        for node in inner_nodes
    ]
    reference_state = [
        (*node.position, (node.channel < orientation_count) * node.channel * torch.pi / orientation_count, 1.0)
        for node in nodes
    ]
    missing_cost = [
        PROHIBITIVE_COST if missing_score_ratio is None else -missing_score_ratio * node.expected_score
        for node in nodes
    ]
    center = root.position
    joints = [node.position for node in leaves + levels[1]]
    joints += [node.locate_joint(center) for node in nodes[len(joints) :]]
    tree = Tree(
        level_sizes=tuple(map(len, levels)),
        slot_counts=tuple(max(len(node.slots) for node in level) for level in levels),
        reference_state=torch.tensor(reference_state),
        children=torch.tensor(children),
        leaf_channels=torch.tensor([leaf.channel for leaf in leaves]),
        leaf_weights=torch.tensor([leaf.weight for leaf in leaves]),
        leaf_polarities=torch.tensor([leaf.polarity for leaf in leaves]),
        joints=torch.tensor(joints),
        missing_cost=torch.tensor(missing_cost),
        expected_score=root.expected_score,
        mean=torch.zeros(len(inner_nodes), MAX_TRIPLETS, ITV_SIZE),
        precision=torch.zeros(len(inner_nodes), MAX_TRIPLETS, ITV_SIZE),
        stiffness=torch.zeros(len(nodes), 4),
        added_top_down=torch.tensor([node.added_top_down for node in nodes]),
        concepts=torch.tensor([node.concept if node.slots else node.channel for node in nodes]),
    )
    return tree.map(lambda tensor: upload_tensor(tensor, device))
