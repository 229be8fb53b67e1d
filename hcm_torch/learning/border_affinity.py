"""Background in patch features: what resembles the border of the other training images, such as a horizon.

A horizon lies behind the object in every image, so alignment alone cannot tell the two apart. The maps are too
coarse for thin parts, so only the first alignment uses them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.objectness import find_border_cells
from hcm_torch.ops.filters import resize_maps
from hcm_torch.ops.transforms import get_size

TEMPERATURE = 0.1  # of the softmax over cosine similarities
# Fractions of a patch's neighbors that are on a border, at which its background probability is 0 and 1.
BORDER_FRACTION_RANGE = (0.07, 0.15)
MAX_OBJECT_SIMILARITY = -0.2  # of the salient background, from -1 at the borders' mean to 1 at the object's
EXCLUSION_PENALTY = 4.0  # twice the range of a cosine


def _measure_object_similarity(points: Tensor, is_border: Tensor, probability: Tensor, objectness: Tensor) -> Tensor:
    """Return the similarity of the salient patches with a high background `probability` to the other salient ones.

    `points` is [patch, dimension], and the other arguments are [patch].
    """
    weights = torch.stack([is_border, objectness * (1 - probability), objectness * probability])
    border, foreground, background = F.normalize(weights, p=1) @ points
    direction = foreground - border
    return 2 * (background - border) @ direction / direction.square().sum().clamp_min(1e-9) - 1


def compute_background_probability(images: ImageBatch) -> Tensor:
    """Return maps [image, 1, n, n] that cover `images`.

    They are 0 if it is the object that continues to the borders, as a watch's strap does.
    """
    features = images.patch_features
    valid_mask = images.compute_content_mask(get_size(features))
    is_border = find_border_cells(valid_mask, 1).float()
    points = features.flatten(2).mT
    similarities = points.flatten(0, 1) @ points.flatten(0, 1).T
    similarities.sub_(1 - valid_mask.flatten(), alpha=2 * EXCLUSION_PENALTY)
    similarities.view(*points.shape[:2], *points.shape[:2]).diagonal(dim1=0, dim2=2).sub_(EXCLUSION_PENALTY)
    fractions = similarities.div_(TEMPERATURE).softmax(1) @ is_border.flatten()
    low, high = BORDER_FRACTION_RANGE
    probability = torch.clamp((fractions - low) / (high - low), 0, 1)
    objectness = resize_maps(images.objectness, get_size(features)).flatten()
    similarity = _measure_object_similarity(
        points.flatten(0, 1), (is_border * valid_mask).flatten(), probability, objectness
    )
    return probability.view_as(valid_mask) * (similarity < MAX_OBJECT_SIMILARITY)
