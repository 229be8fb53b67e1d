"""Small maps of an instance, and the dense descriptors by which it is matched with other instances."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.instance_segmentation import SegmentedInstances
from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.features.edgelets import compute_edgelets
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.ops.batch import select_top_k
from hcm_torch.ops.filters import blur_gaussian, resize_maps
from hcm_torch.ops.transforms import compose_transforms, get_size, make_grid, sample_maps, transform_points

CELL_SIZE = 4  # model pixels per cell of an instance map
GOLDEN_RATIO = 0.618034  # Its multiples modulo 1 are a low-discrepancy sequence.
MASK_WEIGHT = 0.75  # in a descriptor, relative to the edgelets
PATCH_WEIGHT = 1.3
PATCH_DIMENSION = 64
BLUR_SIGMA = 0.55  # in cells
BACKGROUND_WEIGHT = 0.3  # of the edgelets outside the mask
ANCHOR_COUNT = 128


def compute_instance_maps(
    images: ImageBatch, instances: SegmentedInstances, corrections: Tensor, model: ObjectModel
) -> Tensor:
    """Return [view, channel, h, w]: mask, edgelets and patch features, under affine `corrections` [view, 2, 3]."""
    frame = model.frame
    size = (frame[0] // CELL_SIZE, frame[1] // CELL_SIZE)
    points = transform_points(corrections, make_grid(size, images.device, CELL_SIZE).flatten(0, 1)).unflatten(1, size)
    masks = sample_maps(resize_maps(instances.masks, size), points, CELL_SIZE)
    crops = images.crop_frame(compose_transforms(instances.poses, corrections), frame, (2 * frame[0], 2 * frame[1]))

    def subtract_foreground_mean(maps: Tensor) -> Tensor:
        return maps - (maps * masks).sum((2, 3), keepdim=True) / masks.sum((2, 3), keepdim=True).clamp_min(1e-3)

    edges = blur_gaussian(resize_maps(compute_edgelets(crops, model.features.edgelets), size).sqrt(), BLUR_SIGMA)
    edges = subtract_foreground_mean(edges - edges.mean(1, keepdim=True) / 2)
    edges = edges * (2 * blur_gaussian(masks, 1.0)).clamp(BACKGROUND_WEIGHT, 1)
    patches = sample_maps(resize_maps(instances.patch_features[:, :PATCH_DIMENSION], size), points, CELL_SIZE, "border")
    return torch.cat([masks, edges, F.normalize(subtract_foreground_mean(patches), dim=1)], 1)


def _stack_neighbors(maps: Tensor, side: int) -> Tensor:
    """Return each cell's `side` x `side` neighborhood in `maps` [view, channel, h, w] as channels."""
    return F.unfold(F.pad(maps, (side // 2,) * 4, mode="replicate"), side).unflatten(2, maps.shape[2:])


def compute_descriptor_maps(instance_maps: Tensor, orientation_count: int) -> Tensor:
    """Return descriptors [view, feature, h, w] of `instance_maps`, to be compared by Euclidean distance."""
    patch_start = 1 + orientation_count
    masks = _stack_neighbors(2 * blur_gaussian(instance_maps[:, :1], BLUR_SIGMA) - 1, 5) * (MASK_WEIGHT / 5)
    edges = F.normalize(_stack_neighbors(instance_maps[:, 1:patch_start], 7), dim=1)
    return torch.cat([masks, edges, instance_maps[:, patch_start:] * PATCH_WEIGHT], 1)


def sample_descriptors(descriptor_maps: Tensor, points: Tensor) -> Tensor:
    """Return the descriptors [view, point, feature] at `points` [view, point, 2]."""
    return sample_maps(descriptor_maps, points[:, None], CELL_SIZE, "border")[:, :, 0].mT


def select_anchors(instance_maps: Tensor) -> Tensor:
    """Return quasi-random points [view, anchor, 2] on and near each instance's mask."""
    coverage = blur_gaussian(instance_maps[:, :1], 1.5).flatten(1).clamp_max(0.3)
    offsets = (torch.arange(coverage.shape[1], device=coverage.device) * GOLDEN_RATIO) % 1
    cells = make_grid(get_size(instance_maps), coverage.device, CELL_SIZE).flatten(0, 1)
    return cells[select_top_k(coverage / (offsets + 0.01), ANCHOR_COUNT)]


def compute_similarity_maps(queries: Tensor, descriptor_maps: Tensor) -> Tensor:
    """Return [view, point, h, w]: minus half the squared distance of each cell to `queries`.

    `queries` is [point, feature] or [view, point, feature], and `descriptor_maps` [view, feature, h, w].
    """
    products = (queries @ descriptor_maps.flatten(2)).unflatten(2, descriptor_maps.shape[2:])
    products.sub_(descriptor_maps.square().sum(1, keepdim=True) / 2)
    return products.sub_(queries.square().sum(-1)[..., None, None] / 2)
