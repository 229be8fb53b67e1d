"""Several trees as the alternatives of one root."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.model.tree import MAX_SLOTS, Tree


@dataclass(frozen=True)
class TreeUnion:
    """`tree` describes the nodes of all components. It is not parsed: each component's own tree is."""

    tree: Tree
    node_indices: tuple[Tensor, ...]  # for each component, [node] the index in `tree` of each of its nodes


def join_trees(trees: Sequence[Tree]) -> TreeUnion:
    """Return a tree whose root has one slot, with the roots of `trees` as its alternatives.

    The root is one level above the deepest of `trees`, and has no energy. Each level has its nodes in the order of
    `trees`. A single tree is returned as it is.
    """
    device = trees[0].children.device
    node_counts = [len(tree.reference_state) for tree in trees]
    if len(trees) == 1:
        return TreeUnion(trees[0], (torch.arange(node_counts[0], device=device),))
    levels = [level for tree in trees for level, size in enumerate(tree.level_sizes) for _ in range(size)]
    order = torch.tensor(levels, device=device).argsort(stable=True)
    node_indices = order.argsort().split(node_counts)
    inner_indices = [indices[tree.level_sizes[0] :] for tree, indices in zip(trees, node_indices, strict=True)]
    inner_order = torch.cat(inner_indices).argsort()

    def join_values(name: str, indices: Tensor, root_value: float | tuple[float, ...]) -> Tensor:
        values = torch.cat([getattr(tree, name) for tree in trees])[indices]
        return torch.cat([values, values.new_tensor(root_value).expand_as(values[:1])])

    alternative_count = max(len(trees), *(tree.children.shape[2] for tree in trees))
    children = [
        F.pad(
            torch.where(tree.children < 0, -1, indices[tree.children]),
            (0, alternative_count - tree.children.shape[2]),
            value=-1,
        )
        for tree, indices in zip(trees, node_indices, strict=True)
    ]
    root_children = torch.full((1, MAX_SLOTS, alternative_count), -1, device=device)
    root_children[0, 0, : len(trees)] = torch.stack([indices[-1] for indices in node_indices])
    component_levels = range(max(levels) + 1)
    slot_counts = [max(tree.slot_counts[level] for tree in trees if level <= tree.depth) for level in component_levels]
    joined = Tree(
        level_sizes=(*map(levels.count, component_levels), 1),
        slot_counts=(*slot_counts, 1),
        reference_state=join_values("reference_state", order, (0.0, 0.0, 0.0, 1.0)),
        children=torch.cat([torch.cat(children)[inner_order], root_children]),
        leaf_channels=torch.cat([tree.leaf_channels for tree in trees]),
        leaf_weights=torch.cat([tree.leaf_weights for tree in trees]),
        leaf_polarities=torch.cat([tree.leaf_polarities for tree in trees]),
        joints=join_values("joints", order, 0.0),
        missing_cost=join_values("missing_cost", order, 0.0),
        expected_score=max(tree.expected_score for tree in trees),
        mean=join_values("mean", inner_order, 0.0),
        precision=join_values("precision", inner_order, 0.0),
        stiffness=join_values("stiffness", order, 0.0),
        added_top_down=join_values("added_top_down", order, False),
        concepts=join_values("concepts", order, -1),
    )
    return TreeUnion(joined, tuple(node_indices))
