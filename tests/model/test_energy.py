import math

import pytest
import torch
from pytest import approx

from hcm_torch.model.energy import KAPPA, compute_energy, compute_triplet_weights, get_triplet_indices
from tests.model.synthetic import (
    make_evidence,
    make_leaf,
    make_parent,
    make_parses,
    make_part,
    make_reference_parses,
    make_tree,
    make_triplet,
    render_leaves,
)

DATA, HORIZONTAL, VERTICAL = range(3)


def compute_terms(tree, evidence, parses):
    return compute_energy(tree, make_evidence(evidence, tree.mean.device), parses)[0].cpu()


def test_the_data_term_is_weight_times_response(device):
    root = make_triplet(0, 0)
    a, b, c = root.list_leaves()
    a.weight = 2.0
    b.weight = 0.5
    c.weight = 3.0
    tree = make_tree(root, device)
    actual = compute_terms(tree, 0.75 * render_leaves(a) + 0.2 * render_leaves(b), make_reference_parses(tree))
    assert actual[DATA].tolist() == approx([-1.5, -0.1, 0, 0])
    assert actual[HORIZONTAL:].abs().max() < 1e-6


def test_a_leaf_responds_at_its_own_position_and_angle_and_not_beyond_the_map(device):
    tree = make_tree(make_triplet(0, 0), device)
    leaves = tree.reference_state[None, :3] + torch.tensor(
        [[2, -4, math.pi / 8, 0], [0, 0, math.pi, 0], [500, 0, 0, 0]]
    ).to(device)
    evidence = torch.full_like(render_leaves(), 0.1)
    evidence[0, 1, 27, 29] = 0.9  # (-2, -6), the next orientation
    evidence[0, 2, 29, 32] = 0.7  # (4, -2); a rotation by 180 degrees changes nothing
    assert compute_terms(tree, evidence, make_parses(tree, leaves))[DATA, :3].tolist() == approx([-0.9, -0.7, 0])


@pytest.mark.parametrize(
    ("change", "squared_distance"),
    [
        ((0, 0, math.pi / 2, 0), 4),  # the doubled angle goes to the far side of the unit circle
        ((0, 0, math.pi / 4, 0), 2),
        ((0, 0, 0, math.e - 1), 1),  # one unit of log scale
    ],
)
@pytest.mark.parametrize("leaves", [3, 4, 6])
def test_the_horizontal_term_is_a_gaussian_on_the_itv(change, squared_distance, leaves, device):
    # A child of n is in C(n - 1, 2) triplets, each of which weighs one over that.
    tree = make_tree(make_triplet(0, 0, count=leaves), device, precision=5.0)
    state = tree.reference_state[None, :leaves].clone()
    state[0, 1] += torch.tensor(change, device=device)
    actual = compute_terms(tree, render_leaves(), make_parses(tree, state))
    assert actual[HORIZONTAL].tolist() == approx([0] * leaves + [5.0 * squared_distance / 2], abs=1e-4)


def test_mirroring_an_equilateral_triangle_costs_the_diameter_of_the_shape_sphere(device):
    root = make_parent([make_leaf(x, y) for x, y in ((-4, 0), (4, 0), (0, 4 * math.sqrt(3)))])
    tree = make_tree(root, device)
    tree.precision[..., 3:] = 0
    mirrored = tree.reference_state[None, :3] * torch.tensor([1, -1, 1, 1], device=device)
    assert compute_terms(tree, render_leaves(), make_parses(tree, mirrored))[HORIZONTAL, -1] == approx(2**2 / 2)


def test_a_similarity_of_the_whole_costs_nothing(device):
    tree = make_tree(make_part(0, 0), device, precision=100.0)
    x, y, angle, scale = tree.reference_state[None, tree.get_node_slice(0)].unbind(-1)
    parses = make_parses(tree, torch.stack([7 - 1.5 * y, 1.5 * x - 3, angle + math.pi / 2, 1.5 * scale], -1))
    assert parses.state[0, -1].tolist() == approx([7, -3, math.pi / 2, 1.5], abs=1e-5)
    assert compute_terms(tree, render_leaves(), parses).abs().max() < 1e-4


@pytest.mark.parametrize("component", range(4))
def test_the_vertical_term_forbids_a_parent_that_deviates_from_its_children(component, device):
    tree = make_tree(make_part(0, 0), device)
    parses = make_reference_parses(tree)
    parses.state[0, -1, component] += 0.1
    assert compute_terms(tree, render_leaves(), parses)[VERTICAL].tolist() == [0] * 12 + [KAPPA]


def test_a_missing_node_costs_a_fixed_amount_once(device):
    root = make_part(0, 0)
    tree = make_tree(root, device, missing_ratio=0.2)
    parses = make_reference_parses(tree)
    parses.present[0, [0, 1, 2, 9]] = False
    assert compute_terms(tree, render_leaves(root), parses)[DATA].tolist() == approx(
        [0] * 3 + [-1] * 6 + [-0.2 * 3, 0, 0, 0]
    )


@pytest.mark.parametrize("count", [3, 4, 5, 6])
def test_every_child_weighs_one_over_all_its_triplets(count, device):
    weights = compute_triplet_weights(torch.arange(6, device=device) < count)
    sums = [float(weights[(get_triplet_indices(6, device) == slot).any(1)].sum()) for slot in range(6)]
    assert sums == approx([1] * count + [0] * (6 - count))
