import math

import torch
from pytest import approx
from torch.testing import assert_close

from hcm_torch.model.deformation import fit_similarity, warp_points
from hcm_torch.model.tree_builder import Node
from hcm_torch.ops.transforms import make_similarity, transform_points
from tests.model.synthetic import (
    make_parent,
    make_parses,
    make_part,
    make_reference_parses,
    make_tree,
    make_triplet,
)


def test_nodes_are_numbered_by_level_and_indexed_by_parent(device):
    root = Node([[make_triplet(-12, 0)], [make_triplet(12, 0), make_triplet(12, 20, count=4)], [make_triplet(0, 18)]])
    tree = make_tree(root, device)
    assert (tree.level_sizes, tree.slot_counts, tree.depth) == ((13, 4, 1), (0, 4, 3), 2)
    parent_indices = tree.get_parent_indices().tolist()
    assert parent_indices[13:17] == [[17, 0, 0], [17, 1, 0], [17, 1, 1], [17, 2, 0]]
    assert [parent for parent, _, _ in parent_indices[:13]] == [13] * 3 + [14] * 3 + [15] * 4 + [16] * 3
    assert parent_indices[-1][0] == -1
    assert tree.reference_state[-1].tolist() == [0, 6, 0, 1]  # further alternatives do not displacement their parent
    assert tree.reference_state[:3, 2].tolist() == approx([0, math.pi / 4, math.pi / 2])
    assert tree.expected_score == 9


def test_points_follow_the_nearest_part_in_both_directions(device):
    tree = make_tree(make_part(0, 0), device)
    leaves = tree.reference_state[None, :9].clone()
    leaves[0, :3, 0] -= 3
    parses, points = make_parses(tree, leaves), tree.reference_state[None, 9:12, :2] + 0.5
    warped = warp_points(tree, parses, points, sigma=2.0)
    assert_close((warped - points).cpu(), torch.tensor([[[-3.0, 0], [0, 0], [0, 0]]]), atol=1e-3, rtol=0)
    assert_close(warp_points(tree, parses, warped, sigma=2.0, inverse=True), points, atol=1e-3, rtol=0)


def test_the_best_fit_to_a_rigid_parse_is_its_pose(device):
    tree = make_tree(make_part(6, -10), device)
    pose = make_similarity(*(torch.tensor(value, device=device) for value in ([5.0, -2.0], 0.4, 1.3)))
    parses = make_reference_parses(tree)
    parses.state[..., :2] = transform_points(pose, parses.state[..., :2])
    assert_close(fit_similarity(tree, parses)[0], pose)


def test_a_joint_is_the_end_of_a_part_that_faces_the_center(device):
    tree = make_tree(make_parent([make_part(-40, 0), make_part(40, 0), make_part(0, 0)]), device)
    assert tree.joints[tree.get_node_slice(2)].tolist() == [[-28, 0], [28, 0], [0, 0]]
