import math

import torch

from tests.model.synthetic import SIDE, make_evidence, make_leaf, make_parent, make_tree, render_leaves


def test_a_boundary_leaf_responds_to_the_foreground_on_its_own_side(device):
    leaves = [make_leaf(x, 0) for x in (-4, 0, 4)]
    leaves[0].polarity = 1
    leaves[1].polarity = -1
    tree = make_tree(make_parent(leaves), device)
    lower_half = (torch.arange(SIDE, device=device) > SIDE // 2).float()[:, None].expand(1, 1, SIDE, SIDE)
    evidence = make_evidence(0.5 * render_leaves(*leaves), device).add_foreground(lower_half, 2.0)
    states = tree.reference_state[None, :3, None].repeat(1, 1, 2, 1)
    states[:, :, 1, 2] += math.pi
    assert evidence.sample_responses(tree, states)[0].tolist() == [[2.5, 0.5], [0.5, 2.5], [0.5, 0.5]]
