"""Alternatives for a part, where the images that lack it agree on another shape, such as a lowered head."""

from dataclasses import replace

import torch
from torch import Tensor

from hcm_torch.config.settings import Settings
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.learning.bottom_up.concepts import Concepts
from hcm_torch.learning.bottom_up.expansion import expand_vocabularies
from hcm_torch.learning.bottom_up.process import VocabularyLevel, learn_vocabularies
from hcm_torch.learning.bottom_up.search_space import AlignedSpace
from hcm_torch.learning.leaves import find_uncovered_cells, fit_leaf_parameters, sample_leaf_responses
from hcm_torch.model.tree_builder import Node
from hcm_torch.ops.batch import select_top_k
from hcm_torch.ops.filters import dilate_maps
from hcm_torch.ops.transforms import get_size, make_grid

PART_LEVEL = 2
MAX_PARTS = 3  # for which an alternative is sought
IMAGE_FRACTION = 0.25  # those with the lowest response of a part, in which an alternative is sought
MIN_IMAGES = 6  # of that subset, of which a third is held out
MAX_DISTANCE = 36.0  # from the part, in model pixels
MIN_RESPONSE_RATIO = 1.0  # of an alternative to the part, on the held-out images
TRIPLET_COUNT = 4000


def append_vocabularies(levels: list[VocabularyLevel], further: list[VocabularyLevel]) -> list[VocabularyLevel]:
    """Return `levels` with the concepts of `further`, which has no more levels, after their own."""
    merged = list(levels)
    for index, addition in enumerate(further[1:], 1):
        level = levels[index]
        child_offset = len(levels[index - 1].concepts) if index > 1 else 0
        concepts = replace(addition.concepts, children=addition.concepts.children + child_offset)
        merged[index] = VocabularyLevel(
            concepts=Concepts.cat([level.concepts, concepts]),
            best=None,
            instance_counts=torch.cat([level.instance_counts, addition.instance_counts]),
            step_counts=tuple(map(sum, zip(level.step_counts, addition.step_counts, strict=True))),
            seconds=level.seconds + addition.seconds,
        )
    return merged


def add_alternatives(
    root: Node, levels: list[VocabularyLevel], responses: Tensor, evidence: Tensor, masks: Tensor, settings: Settings
) -> tuple[Node, list[VocabularyLevel]]:
    """Return `root` with alternatives for parts, and `levels` with their concepts.

    The bottom-up process runs on what the tree leaves unexplained of `responses` [image, orientation, h, w], near a
    part and in the images that lack it. Its best concept is accepted if it outscores the part on held-out images.
    `evidence` [image, channel, h, w] and `masks` [image, 1, h, w] give the leaves' parameters.
    """
    image_count = int(len(responses) * IMAGE_FRACTION)
    if len(levels) <= PART_LEVEL + 1 or image_count < MIN_IMAGES:
        return root, levels
    root = root.copy_subtree()
    settings = replace(settings, bottom_up=replace(settings.bottom_up, triplet_count=TRIPLET_COUNT))
    generator = torch.Generator().manual_seed(settings.seed)
    orientation_count = responses.shape[1]
    size = get_size(responses)
    positions = make_grid(size, responses.device, STRIDE)
    tolerant = dilate_maps(responses)

    def compute_mean_responses(node: Node) -> Tensor:
        edgelets = [leaf for leaf in node.list_leaves() if leaf.channel < orientation_count]
        return sample_leaf_responses(edgelets, tolerant).mean(1)

    slots = [slot for node in root.list_levels()[PART_LEVEL + 1] for slot in node.slots]
    part_responses = torch.stack([compute_mean_responses(slot[0]) for slot in slots])
    worst_images = select_top_k(-part_responses, image_count)
    deficits = part_responses.mean(1) - part_responses.gather(1, worst_images).mean(1)
    is_held_out = torch.arange(image_count) % 3 == 1
    for index in select_top_k(deficits, MAX_PARTS).tolist():
        slot = slots[index]
        rows = worst_images[index]
        held_out = rows[is_held_out]
        is_near = (positions - positions.new_tensor(slot[0].position)).norm(dim=-1) < MAX_DISTANCE
        residual = responses[rows[~is_held_out]] * (is_near & find_uncovered_cells(root, responses, orientation_count))
        further = learn_vocabularies(AlignedSpace.from_evidence(residual, prune_edgelets=True), generator, settings)
        if len(further) <= PART_LEVEL:
            continue
        merged = append_vocabularies(levels, further[: PART_LEVEL + 1])
        candidates = expand_vocabularies([level.concepts for level in merged[: PART_LEVEL + 1]], size)[-1]
        alternative = candidates[len(levels[PART_LEVEL].concepts)]
        if (
            compute_mean_responses(alternative)[held_out].mean()
            > MIN_RESPONSE_RATIO * part_responses[index, held_out].mean()
        ):
            weights = torch.ones_like(rows, dtype=torch.float32)
            alternative = fit_leaf_parameters(alternative, evidence[rows], masks[rows], weights, orientation_count)
            alternative.mark_top_down()
            slot.append(alternative)
            levels = merged
    return root, levels
