import torch

from hcm_torch.learning.top_down import add_boundary_leaves, extend_top_down
from hcm_torch.model.tree import MAX_SLOTS
from hcm_torch.ops.transforms import make_grid
from tests.model.synthetic import ORIENTATION_COUNT, SIDE, make_parent, make_triplet


def make_root():
    return make_parent([make_triplet(-16, 0), make_triplet(16, 0, 1), make_triplet(0, -16, 2)])


def list_extensions(*concepts):
    root = make_root()
    return [slot[0] for slot in extend_top_down(root, [[*root.list_levels()[1], *concepts], [root]]).slots[3:]]


def test_an_unused_concept_is_added_once_and_marked():
    concept = make_triplet(2, 14, 5)
    concept.concept = 3
    (extension,) = list_extensions(concept, concept)
    assert (extension.concept, extension.position) == (3, (2, 14))
    assert all(node.added_top_down for level in extension.list_levels() for node in level)
    assert not concept.added_top_down


def test_a_distant_concept_is_not_added():
    assert not list_extensions(make_triplet(50, 50, 5))


def test_a_node_has_at_most_six_children():
    assert len(list_extensions(*(make_triplet(x, 14) for x in range(-10, 11, 5)))) == MAX_SLOTS - 3


def test_boundary_leaves_are_on_the_boundary_and_tangent_to_it(device):
    disk = (make_grid((SIDE, SIDE), device, 2).norm(dim=-1) < 24).float()
    root = add_boundary_leaves(make_root(), disk, ORIENTATION_COUNT)
    leaves = torch.tensor([(leaf.x, leaf.y, leaf.channel) for leaf in root.list_leaves() if leaf.added_top_down])
    assert len(leaves) == 9
    assert ((leaves[:, :2].norm(dim=1) - 24).abs() < 2).all()
    tangents = leaves[:, 2] * torch.pi / ORIENTATION_COUNT
    assert ((leaves[:, 0] * tangents.cos() + leaves[:, 1] * tangents.sin()).abs() < 0.35 * 24).all()
