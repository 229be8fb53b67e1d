import torch
from pytest import approx
from torch.testing import assert_close

from hcm_torch.learning.gaussians import PRIOR_SAMPLE_COUNT, derive_stiffness, initialize_gaussians, update_gaussians
from hcm_torch.ops.itv import ITV_SIZE, compute_itv
from tests.model.synthetic import make_parses, make_part, make_tree, make_triplet

WEIGHT = 0.5


def initialize_tree(root, device):
    return initialize_gaussians(make_tree(root, device), root, WEIGHT)


def test_the_gaussian_of_a_concept_starts_from_its_cluster(device):
    root = make_triplet(0, 0, count=4)
    without_cluster = initialize_tree(root, device)
    root.cluster_moments = (0.1,) * ITV_SIZE + (0.3,) * ITV_SIZE
    tree = initialize_tree(root, device)
    # Only the first triplet consists of the concept's own children.
    assert (tree.mean - without_cluster.mean)[0, :4, 0].tolist() == approx([0.1, 0, 0, 0], abs=1e-6)
    added_variance = WEIGHT / tree.precision - WEIGHT / without_cluster.precision
    assert added_variance[0, :4, 0].tolist() == approx([0.3, 0, 0, 0], abs=1e-6)


def test_parses_shift_the_mean_and_widen_the_variance_by_their_weight(device):
    tree = initialize_tree(make_triplet(0, 0), device)
    states = tree.reference_state[:3].repeat(2, 1, 1)
    states[:, 2, 1] += torch.tensor([4.0, 50.0], device=device)
    weights = torch.tensor([PRIOR_SAMPLE_COUNT, 0.0], device=device)
    updated = update_gaussians(tree, WEIGHT, make_parses(tree, states), weights)
    residual = compute_itv(states[0], are_edgelets=True) - tree.mean[0, 0]
    assert_close(updated.mean[0, 0], tree.mean[0, 0] + residual / 2)
    assert_close(WEIGHT / updated.precision[0, 0], WEIGHT / tree.precision[0, 0] + residual.square() / 8)


def test_stiffness_is_the_curvature_of_the_horizontal_term(device):
    tree = derive_stiffness(make_tree(make_part(0, 0), device, precision=3.0))
    # A unit of angle or of log scale moves the ITV by a unit, so both cost half the precision.
    assert tree.stiffness[tree.get_node_slice(1), 2:].flatten().tolist() == approx([1.5] * 6, rel=0.05)
    assert (tree.stiffness[tree.get_node_slice(1), :2] > 0).all()
