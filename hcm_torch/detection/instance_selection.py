"""Competition among the proposals of an image: which are segmented, and which are separate instances."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.parameters import ObjectModel, ScoringConfig
from hcm_torch.detection.template_matching import Proposals, compute_pose_distances
from hcm_torch.ops.batch import gather_batched, split_evenly
from hcm_torch.ops.filters import dilate_maps, resize_maps
from hcm_torch.ops.nms import suppress_non_maxima
from hcm_torch.ops.transforms import (
    Size,
    compose_transforms,
    get_scale,
    invert_similarity,
    make_frame_grid,
    sample_maps,
    transform_points,
)

OVERLAP_GRID = (16, 16)  # cells of the model's frame in which instances are compared
NEIGHBOR_COUNT = 32  # nearest instances with which each instance is compared
MAX_PAIR_COUNT = 1 << 16  # of instances that are compared at once


def compute_mask_overlap(poses: Tensor, masks: Tensor, frame: Size) -> Tensor:
    """Return [image, i, j]: the fraction of instance j that instance i covers, or 0 unless i is among j's neighbors.

    `poses` is [image, k, 2, 3], and `masks` [image or 1, k or 1, *OVERLAP_GRID] cover `frame`.
    """
    image_count, count = poses.shape[:2]
    rows, columns = OVERLAP_GRID
    masks = masks.expand(image_count, count, -1, -1)
    atlas = F.pad(masks, (0, 0, 1, 1)).view(image_count, 1, -1, columns)  # the masks in a column, with empty gaps
    scales = get_scale(poses)
    distances = (poses[:, :, None, :, 2] - poses[:, None, :, :, 2]).norm(dim=-1) / (scales[..., None] + scales[:, None])
    neighbors = distances.topk(min(count, NEIGHBOR_COUNT), largest=False).indices  # [image, j, neighbor]
    inverses = invert_similarity(poses)
    cell_centers = make_frame_grid(frame, OVERLAP_GRID, poses.device).flatten(0, 1)
    intersections = []
    for chunk in split_evenly(count, max(1, MAX_PAIR_COUNT // neighbors[:, 0].numel())):
        indices = neighbors[:, chunk]
        neighbor_inverses = gather_batched(inverses, indices.flatten(1)).unflatten(1, indices.shape[1:])
        x, y = transform_points(compose_transforms(neighbor_inverses, poses[:, chunk, None]), cell_centers).unbind(-1)
        y = (y * (rows / frame[0])).clamp(-(rows + 1) / 2, (rows + 1) / 2)
        y = y + (indices[..., None] - (count - 1) / 2) * (rows + 2)
        samples = sample_maps(atlas, torch.stack([x * (columns / frame[1]), y], -1).flatten(1, 2)).view_as(x)
        intersections.append((samples * masks[:, chunk].flatten(2)[:, :, None]).sum(-1))
    fractions = torch.cat(intersections, 1) / masks.sum((2, 3)).clamp_min(1e-3)[..., None]
    return torch.zeros_like(distances).scatter_(2, neighbors, fractions).mT


def _compute_mutual_overlap(poses: Tensor, masks: Tensor, frame: Size) -> Tensor:
    overlap = compute_mask_overlap(poses, masks, frame)
    return torch.maximum(overlap, overlap.mT)


def _compute_overlap_penalties(overlap: Tensor, is_kept: Tensor, config: ScoringConfig) -> Tensor:
    """Return [image, k] the penalties of sorted instances for their `overlap` with better ones that `is_kept`."""
    contact = (overlap * is_kept[..., None]).triu(1).amax(1)
    return config.overlap_penalty * (contact / config.overlap_saturation).clamp_max(1)


def compute_coarse_shape(model: ObjectModel) -> Tensor:
    """Return the model's mean shape as a binary mask [1, 1, *OVERLAP_GRID]."""
    shape_prior = model.segmentation.shape_prior
    return (resize_maps(shape_prior, OVERLAP_GRID) > 0.4 * shape_prior.max()).float()


def select_for_segmentation(
    proposals: Proposals, min_raw_score: float, count: int | None, model: ObjectModel
) -> Tensor:
    """Return [image, k]: the best pose of each instance that can reach `min_raw_score`, and close alternatives.

    `proposals` are sorted by descending score, and each image's first is selected whatever its score. If `count` is
    set, only instances that can be among the best `count` are selected.
    """
    config = model.scoring
    template_config = model.template.config
    scores = proposals.scores
    overlap = _compute_mutual_overlap(proposals.poses, compute_coarse_shape(model), model.frame)
    is_same_instance = overlap > config.nms_overlap
    min_score = min_raw_score - config.max_mask_score
    is_eligible = scores > min_score
    is_eligible[:, 0] = scores[:, 0].isfinite()
    local_maxima = suppress_non_maxima(is_same_instance, is_eligible)
    local_maxima &= scores - _compute_overlap_penalties(overlap, local_maxima, config) > min_score
    local_maxima[:, 0] = is_eligible[:, 0]
    if count:
        ranks = local_maxima.cumsum(1)
        min_reported_score = torch.where(local_maxima & (ranks <= count), scores, torch.inf).amin(1, keepdim=True)
        local_maxima &= (ranks <= count + 1) & (scores >= min_reported_score - config.alternative_pose_margin)
    distances = compute_pose_distances(proposals.poses, proposals.poses, template_config.object_size)
    is_distinct = suppress_non_maxima(distances < template_config.pose_nms_distance, is_eligible)
    is_close = scores[:, None] > scores[..., None] - config.alternative_pose_margin
    alternatives = local_maxima[..., None] & is_same_instance & is_close & (is_distinct & ~local_maxima)[:, None]
    return local_maxima | (alternatives & (alternatives.cumsum(2) <= config.alternative_pose_count)).any(1)


def suppress_duplicates(instances: Proposals, masks: Tensor, model: ObjectModel) -> Tensor:
    """Return the scores [image, k] of segmented `instances`, which are sorted by descending score, after NMS.

    `masks` is [image, k, *OVERLAP_GRID]. A duplicate or an empty mask scores -inf. An instance that touches a better
    one is penalized, because it may explain that one's boundary again.
    """
    config = model.scoring
    poses = instances.poses
    overlap = _compute_mutual_overlap(poses, torch.maximum(masks, compute_coarse_shape(model)), model.frame)
    keep = suppress_non_maxima(overlap > config.nms_overlap, masks.amax((2, 3)) > 0)
    penalties = _compute_overlap_penalties(
        _compute_mutual_overlap(poses, dilate_maps(masks), model.frame), keep, config
    )
    return torch.where(keep, instances.scores - penalties, -torch.inf)
