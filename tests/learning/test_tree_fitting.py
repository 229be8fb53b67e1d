import pytest
import torch

from hcm_torch.config.settings import Settings
from hcm_torch.learning.bottom_up.process import summarize_vocabularies
from hcm_torch.learning.tree_fitting import AlignedEvidence, learn_structure
from hcm_torch.model.leaf_evidence import compute_signed_gradients
from hcm_torch.ops.filters import blur_binomial
from hcm_torch.ops.transforms import make_grid
from tests.model.synthetic import ORIENTATION_COUNT, SIDE, make_noise


def render_object(head_y):
    """Return the mask [1, 1, SIDE, SIDE] of a rectangular body with a head on its left, at `head_y` pixels."""
    x, y = make_grid((SIDE, SIDE), torch.device("cpu"), 2).unbind(-1)
    body = ((x - 14).abs() < 34) & (y.abs() < 30)
    head = ((x + 32).abs() < 16) & ((y - head_y).abs() < 7)
    return blur_binomial((body | head).float()[None, None])


def learn_from_masks(masks, device, settings):
    edges = compute_signed_gradients(masks, ORIENTATION_COUNT).unflatten(1, (2, -1)).amax(1)
    evidence = 0.5 * edges + 0.3 * make_noise(len(masks), seed=0) ** 40
    tensors = (evidence, masks, torch.ones(len(masks)), masks.mean(0)[0])
    aligned = AlignedEvidence(*(tensor.to(device) for tensor in tensors), ORIENTATION_COUNT)
    return learn_structure(aligned, 1.0, settings, is_final=True)


@pytest.mark.parametrize("top_down", [False, True])
def test_every_inner_node_is_a_concept_of_a_pruned_vocabulary(top_down, device):
    settings = Settings()
    settings.learn.top_down = top_down
    structure = learn_from_masks(render_object(-12).expand(8, -1, -1, -1), device, settings)
    vocabularies = summarize_vocabularies(structure.levels)
    levels = structure.root.list_levels()
    assert len(levels) == len(vocabularies) >= 3
    assert vocabularies[-1].after_exclusion < 3
    assert vocabularies[1].after_exclusion < min(settings.bottom_up.vocabulary, vocabularies[1].after_coincidence / 10)
    for vocabulary, nodes in zip(vocabularies[1:], levels[1:], strict=True):
        for node in nodes:
            children = [child.concept if child.slots else child.channel for child, *_ in node.slots[:3]]
            assert vocabulary.children[node.concept].tolist() == children
            assert all(child.added_top_down for child, *_ in node.slots[3:])
    assert any(node.added_top_down for nodes in levels[1:] for node in nodes) == top_down
    assert sum(leaf.polarity != 0 for leaf in levels[0]) > 0.9 * len(levels[0])


@pytest.mark.parametrize("lowered_count", [0, 8])
def test_an_alternative_arises_only_where_images_show_one(lowered_count, device):
    masks = torch.cat([render_object(14 if index < lowered_count else -12) for index in range(32)])
    structure = learn_from_masks(masks, device, Settings())
    slots = [slot for nodes in structure.root.list_levels() for node in nodes for slot in node.slots]
    alternatives = [node for slot in slots for node in slot[1:]]
    assert lowered_count or not alternatives
    assert any(node.position[0] < -16 and node.position[1] > 0 for node in alternatives) == bool(lowered_count)
    for node in alternatives:
        assert structure.levels[2].concepts.children[node.concept].tolist() == [slot[0].concept for slot in node.slots]
