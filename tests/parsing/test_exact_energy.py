import math
from itertools import product

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model.energy import compute_energy
from hcm_torch.model.tree_builder import Node
from hcm_torch.parsing import exact_energy
from hcm_torch.parsing.backtracking import parse_evidence
from hcm_torch.parsing.config import ParserConfig
from tests.model.synthetic import (
    ORIENTATION_COUNT,
    make_evidence,
    make_noise,
    make_parent,
    make_parses,
    make_part,
    make_reference_parses,
    make_tree,
    make_triplet,
    render_leaves,
)


def make_config(proposal_count):
    config = ParserConfig(proposal_count=proposal_count, max_displacements=(1,), leaf_sliding_cost=0.0)
    return config.disable_articulation()


def search_exhaustively(tree, evidence, options):
    """Return the parse of least energy, and that energy, over every choice from `options` [leaf, k, 4]."""
    count, k = options.shape[:2]
    choices = torch.cartesian_prod(*[torch.arange(k)] * count)
    parses = make_parses(tree, options[torch.arange(count), choices])
    totals = compute_energy(
        tree, make_evidence(evidence.maps.expand(len(parses), -1, -1, -1), options.device), parses
    ).sum((1, 2))
    return parses.state[totals.argmin()], float(totals.min())


@pytest.mark.parametrize("seed", range(3))
def test_without_pruning_one_node_is_parsed_as_by_brute_force(seed, device):
    tree, evidence = make_tree(make_triplet(0, 0), device, precision=0.5), make_evidence(make_noise(1, seed), device)
    displacements = [
        (STRIDE * x, STRIDE * y, rotation * math.pi / ORIENTATION_COUNT, 0)
        for x, y, rotation in product((-1, 0, 1), repeat=3)
    ]
    state, min_energy = search_exhaustively(
        tree, evidence, tree.reference_state[:3, None] + torch.tensor(displacements, device=device)
    )
    actual, pruned = (
        exact_energy.refine_parses(tree, evidence, make_reference_parses(tree), make_config(count)) for count in (27, 1)
    )
    assert -actual.score.item() == approx(min_energy, abs=1e-4)
    assert_close(actual.state[0], state)
    assert pruned.score < actual.score


@pytest.mark.parametrize("seed", range(3))
def test_without_pruning_above_the_leaves_two_levels_are_parsed_as_by_brute_force(seed, device, monkeypatch):
    root = make_parent([make_triplet(-12, 0), make_triplet(12, 0, 1, count=4), make_triplet(0, 16, 2)])
    tree, evidence = make_tree(root, device, precision=0.1), make_evidence(make_noise(1, seed), device)
    tree.precision[-1] = 30  # so that the root overrules what its children prefer
    start = make_reference_parses(tree)
    options = exact_energy.propose_leaf_states(tree, evidence, start, make_config(2))
    state, min_energy = search_exhaustively(tree, evidence, options[0][0])
    monkeypatch.setattr(exact_energy, "propose_leaf_states", lambda *_: options)
    actual, pruned = (exact_energy.refine_parses(tree, evidence, start, make_config(count)) for count in (2**4, 1))
    assert -actual.score.item() == approx(min_energy, abs=1e-4)
    assert_close(actual.state[0], state)
    assert pruned.score < actual.score


def test_the_score_is_the_energy_of_the_parse_with_alternatives_and_missing_parts(device):
    first, second = make_part(0, 24, 2), make_part(6, 30, 5)
    left, right = make_part(-24, -12), make_part(24, -12, 1)
    tree = make_tree(Node([[left], [right], [first, second]]), device, precision=0.2, stiffness=0.05, missing_ratio=0.4)
    visible = [(left, right, first), (left, right, second), (left, second), (left, first, *right.list_levels()[1][:2])]
    evidence = make_evidence(
        torch.cat([render_leaves(*nodes) for nodes in visible]) + 0.3 * make_noise(4, seed=0), device
    )
    config = make_config(3)
    parses = exact_energy.refine_parses(tree, evidence, parse_evidence(tree, evidence, config), config)
    assert parses.present[:, tree.get_node_slice(0)].sum(1).tolist() == [27, 27, 18, 24]
    assert parses.selected[:, -2].tolist() == [False, True, True, False]
    terms = compute_energy(tree, evidence, parses)
    assert not terms[:, 2].any()
    assert_close(-parses.score, terms.sum((1, 2)), atol=1e-3, rtol=0)


def test_a_wider_variance_lets_a_leaf_go_to_better_evidence(device):
    root = make_triplet(0, 0)
    evidence = make_evidence(0.8 * render_leaves(root) + render_leaves(root.list_leaves()[0], shift=(0, 2)), device)
    for precision, displacement in (100.0, 0), (0.01, 2):
        tree = make_tree(root, device, precision)
        parses = exact_energy.refine_parses(tree, evidence, make_reference_parses(tree), make_config(4))
        assert (parses.state[0] - tree.reference_state)[:3, :2].tolist() == [[0, displacement], [0, 0], [0, 0]]
