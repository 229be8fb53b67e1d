import torch

from hcm_torch.model.tree_union import join_trees
from tests.model.synthetic import make_parent, make_part, make_tree, make_triplet


def test_components_of_different_depths_are_the_alternatives_of_one_root(device):
    shallow = make_tree(make_part(0, 0), device, precision=2.0)
    deep = make_tree(make_parent([make_part(-20, 0), make_part(20, 0), make_part(0, 20)]), device, precision=3.0)
    union = join_trees([shallow, deep])
    tree = union.tree
    assert tree.level_sizes == (9 + 27, 3 + 9, 1 + 3, 1, 1)
    assert sorted(torch.cat(union.node_indices).tolist()) == list(range(53))
    parents = tree.get_parent_indices()
    for index, (component, nodes) in enumerate(zip((shallow, deep), union.node_indices, strict=True)):
        inner_nodes = nodes[component.level_sizes[0] :] - tree.level_sizes[0]
        assert parents[nodes[-1]].tolist() == [53, 0, index]
        assert torch.equal(parents[nodes[:-1], 0], nodes[component.get_parent_indices()[:-1, 0]])
        assert torch.equal(tree.reference_state[nodes], component.reference_state)
        assert torch.equal(tree.leaf_channels[nodes[: component.level_sizes[0]]], component.leaf_channels)
        assert torch.equal(tree.mean[inner_nodes], component.mean)
        assert torch.equal(tree.precision[inner_nodes], component.precision)
    assert not tree.precision[-1].any()


def test_a_single_tree_gets_no_further_root(device):
    tree = make_tree(make_triplet(0, 0), device)
    union = join_trees([tree])
    assert union.tree is tree
    assert union.node_indices[0].tolist() == [0, 1, 2, 3]
