"""Structure learning on aligned images: bottom-up to a root, then top-down extension and alternatives."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcm_torch.config.settings import Settings
from hcm_torch.errors import NoObjectError
from hcm_torch.learning.alternatives import add_alternatives
from hcm_torch.learning.bottom_up.expansion import expand_vocabularies
from hcm_torch.learning.bottom_up.process import VocabularyLevel, learn_vocabularies
from hcm_torch.learning.bottom_up.search_space import AlignedSpace
from hcm_torch.learning.leaves import fit_leaf_parameters
from hcm_torch.learning.top_down import add_boundary_leaves, add_codeword_leaves, extend_top_down
from hcm_torch.model.leaf_evidence import compute_signed_gradients
from hcm_torch.model.tree_builder import Node
from hcm_torch.ops.batch import select_top_k
from hcm_torch.ops.filters import blur_gaussian, dilate_maps
from hcm_torch.ops.statistics import compute_weighted_mean
from hcm_torch.ops.transforms import get_size

MIN_SAMPLE_WEIGHT = 0.3  # of an image that contributes an exemplar mask and compositions
MAX_IMAGES = 16  # of the bottom-up process
MAX_ALTERNATIVE_IMAGES = 64
DILATION_WEIGHT = 0.5  # of the evidence one cell away, when images are averaged
TRIPLET_FRACTION = 0.25  # of `bottom_up.triplet_count`; aligned images have one view and no clutter
MASK_WEIGHT_RATIO = 0.5  # of a mask's boundary in learning, to that of the foreground estimate in parsing
MEAN_SHAPE_WEIGHT = 0.6  # of the mean shape's boundary, which lets a part recur before any parse has aligned it
MEAN_SHAPE_LEVEL = 0.45  # foreground probability at that boundary
MEAN_SHAPE_SHARPNESS = 14.0
REGION_SIGMA = 3.0  # cells around the mean shape in which edgelets count
ALTERNATIVE_REGION_SIGMA = 8.0
MIN_DEPTH = 2  # below which suspicious coincidence is relaxed


@dataclass(frozen=True)
class AlignedEvidence:
    """The training images in the model's frame, at the resolution of the leaf evidence."""

    evidence: Tensor  # [image, channel, h, w]
    masks: Tensor  # [image, 1, h, w]
    weights: Tensor  # [image]
    shape_prior: Tensor  # [h, w]
    orientation_count: int

    def compute_edge_responses(
        self, rows: Tensor, foreground_weight: float, mean_shape_weight: float, region_sigma: float
    ) -> Tensor:
        """Return [row, orientation, h, w]: the edgelets near the object, plus weighted boundaries.

        These are the boundaries of each image's own mask, and that of the mean shape.
        """
        mean_shape = torch.sigmoid(MEAN_SHAPE_SHARPNESS * (self.shape_prior - MEAN_SHAPE_LEVEL))
        gradients = compute_signed_gradients(
            torch.cat([mean_shape[None, None], self.masks[rows]]), self.orientation_count
        )
        boundaries = gradients.unflatten(1, (2, -1)).amax(1)
        boundaries = mean_shape_weight * boundaries[:1] + foreground_weight * boundaries[1:]
        region = (6 * blur_gaussian(self.shape_prior, region_sigma)).clamp_max(1)
        return self.evidence[rows, : self.orientation_count] * region + boundaries


@dataclass(frozen=True)
class LearnedStructure:
    """A tree, and the vocabularies that its nodes' `concept` indices refer to."""

    root: Node
    levels: list[VocabularyLevel]


def learn_structure(
    aligned: AlignedEvidence, foreground_weight: float, settings: Settings, is_final: bool
) -> LearnedStructure:
    """Return the best concept of the top level, extended top-down. Raises NoObjectError if nothing can be composed."""
    learn = settings.learn
    orientation_count = aligned.orientation_count
    generator = torch.Generator().manual_seed(settings.seed)
    triplet_count = round(TRIPLET_FRACTION * settings.bottom_up.triplet_count)
    settings = replace(settings, bottom_up=replace(settings.bottom_up, triplet_count=triplet_count))
    inlier_count = max(3, int((aligned.weights > MIN_SAMPLE_WEIGHT).sum()))
    rows = select_top_k(aligned.weights, min(inlier_count, MAX_IMAGES))
    responses = aligned.compute_edge_responses(
        rows, MASK_WEIGHT_RATIO * foreground_weight, MEAN_SHAPE_WEIGHT, REGION_SIGMA
    )
    space = AlignedSpace.from_evidence(responses, prune_edgelets=learn.coincidence and not learn.use_random_vocabulary)
    levels = learn_vocabularies(space, generator, settings)
    if len(levels) <= MIN_DEPTH:  # The test for a common object needs a model of any images.
        levels = learn_vocabularies(space, generator, replace(settings, learn=replace(learn, coincidence=False)))
    if len(levels) < 2:
        raise NoObjectError("no shape recurs in the training images: they are blank, or have almost no edges")

    vocabularies = expand_vocabularies([level.concepts for level in levels], get_size(aligned.shape_prior))
    root = vocabularies[-1][0]
    mean_evidence = compute_weighted_mean(aligned.evidence, aligned.weights)[0]
    if learn.top_down:
        root = extend_top_down(root, vocabularies)
        root = add_boundary_leaves(root, aligned.shape_prior, orientation_count)
    root = add_codeword_leaves(root, mean_evidence, aligned.shape_prior, orientation_count)
    tolerant_evidence = torch.lerp(aligned.evidence, dilate_maps(aligned.evidence), DILATION_WEIGHT)
    root = fit_leaf_parameters(root, tolerant_evidence, aligned.masks, aligned.weights, orientation_count)
    if is_final and learn.use_alternatives and learn.top_down:
        rows = select_top_k(aligned.weights, min(inlier_count, MAX_ALTERNATIVE_IMAGES))
        responses = aligned.compute_edge_responses(rows, foreground_weight, 0.0, ALTERNATIVE_REGION_SIGMA)
        root, levels = add_alternatives(root, levels, responses, tolerant_evidence[rows], aligned.masks[rows], settings)
    return LearnedStructure(root, levels)
