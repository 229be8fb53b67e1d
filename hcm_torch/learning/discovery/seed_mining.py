"""Template mining: start from many windows, and keep those that recur in the other images."""

from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.config.settings import LearnSettings, SearchSettings
from hcm_torch.detection.template_matching import RotationGrid, compute_pose_distances, compute_size_log_prior
from hcm_torch.learning.training_set import MIN_CELL_COUNT, TrainingBatch
from hcm_torch.ops.batch import TensorBatch, select_top_k
from hcm_torch.ops.nms import select_first_kept, suppress_non_maxima
from hcm_torch.ops.transfer import get_constant, upload_tensor
from hcm_torch.ops.transforms import make_grid, make_similarity

WINDOW_SIZE = 11  # coarse cells along each side of a mined template
SEED_SCALE_RANGE = 2.8  # largest window over smallest
ROTATION_STEP_DEGREES = 40.0
SIZE_PRIOR_WEIGHT = 0.9
SEED_NMS_DISTANCE = 0.25  # in windows
# For each iteration: the fraction of images whose matches are averaged, and the fraction of templates that are kept.
SCHEDULE = ((0.25, 1.0), (0.4, 0.6), (0.6, 0.6), (0.75, 0.6), (0.8, 0.8), (0.8, 1.0), (0.8, 1.0))


@dataclass(frozen=True)
class Seeds(TensorBatch):
    """Initial windows."""

    image_indices: Tensor  # [seed]
    geometry: Tensor  # [seed, 3] x, y and cell width in image coordinates


@dataclass(frozen=True)
class MinedTemplates(TensorBatch):
    """Recurring windows, best first."""

    poses: Tensor  # [template, image, 2, 3]
    scores: Tensor  # [template, image]
    cells: Tensor  # [template, channel, WINDOW_SIZE, WINDOW_SIZE] whitened means


def make_radial_window(side: int, device: torch.device) -> Tensor:
    """Return a super-Gaussian window [side, side]."""
    return torch.exp(-0.5 * (make_grid((side, side), device, 2 / side).square().sum(-1) / 1.1) ** 4)


def sample_seeds(extents: Tensor, count: int, generator: torch.Generator) -> Seeds:
    """Draw `count` windows of uniform position and log-uniform scale in images of `extents` [image, 2]."""
    uniform = upload_tensor(torch.rand(count, 4, generator=generator), extents.device)
    image_indices = (uniform[:, 0] * len(extents)).long()
    cell_counts = MIN_CELL_COUNT * SEED_SCALE_RANGE ** uniform[:, 1:2]
    return Seeds(image_indices, torch.cat([uniform[:, 2:] * extents[image_indices], 1 / cell_counts], 1))


def _extract_windows(batch: TrainingBatch) -> tuple[Tensor, Tensor, list[slice]]:
    """Return the whitened windows [window, dimension] around all valid cells, their geometry, and each image's rows."""
    whitened = F.pad(batch.matcher.background.whiten_cells(batch.cells), (WINDOW_SIZE // 2,) * 4)
    unfolded = whitened.unfold(2, WINDOW_SIZE, 1).unfold(3, WINDOW_SIZE, 1)
    images, rows, columns = batch.valid_mask.nonzero().unbind(1)
    windows = unfolded[images, :, rows, columns].mul_(make_radial_window(WINDOW_SIZE, batch.device)).flatten(1)
    bounds = [0, *accumulate(batch.valid_mask.sum((1, 2)).tolist())]
    return windows, batch.matcher.layout.cell_geometry[rows, columns], list(starmap(slice, pairwise(bounds)))


def mine_templates(batch: TrainingBatch, seeds: Seeds, search: SearchSettings, learn: LearnSettings) -> MinedTemplates:
    """Alternate between matching each seed's template in every image and averaging its best matches.

    An image is matched against the mean of the other images' matches. Templates with low scores are dropped according
    to `SCHEDULE`, and templates with the same matches are merged.
    """
    device = batch.device
    matcher = batch.matcher
    image_count = len(batch.images)
    orientation_count = batch.features.orientation_count
    cell_size = batch.features.pyramid.cell_size
    rotations = RotationGrid.from_search(search, ROTATION_STEP_DEGREES, matcher.config, device)
    window_shape = (matcher.background.whitened_count, WINDOW_SIZE, WINDOW_SIZE)
    forward = rotations.make_operators(*window_shape[:2], orientation_count)
    backward = rotations.invert_rotations().make_operators(*window_shape[:2], orientation_count)
    windows, geometry, image_rows = _extract_windows(batch)
    size_log_prior = SIZE_PRIOR_WEIGHT * compute_size_log_prior(geometry[:, 2], cell_size, matcher.config)
    log_priors = [(rotations.log_prior[:, None] + size_log_prior[rows]).flatten() for rows in image_rows]

    distances = (geometry[:, 2] / seeds.geometry[:, 2:]).log_().square_()
    for axis in 0, 1:
        distances += (geometry[:, axis] - seeds.geometry[:, axis, None]).square_()
    matches = torch.stack([windows[rows][distances[:, rows].argmin(1)] for rows in image_rows], 1)
    weights = (seeds.image_indices[:, None] == torch.arange(image_count, device=device)).float()
    for iteration, (inlier_fraction, kept_fraction) in enumerate(SCHEDULE):
        total = (weights[:, None] @ matches)[:, 0]
        own_weights = weights[..., None] * (iteration > 0)
        best_matches = []
        # Each image's match updates the template for the next image, so this loop is sequential.
        for index, rows in enumerate(image_rows):
            total.addcmul_(own_weights[:, index], matches[:, index], value=-1)
            templates = F.normalize(forward.rotate_maps(total.unflatten(1, window_shape)).flatten(2), dim=2)
            best_scores, best = (templates @ windows[rows].T).flatten(1).add_(log_priors[index]).max(1)
            rotation = best // (rows.stop - rows.start)
            cell = best.sub_(rotation, alpha=rows.stop - rows.start)
            matched = windows[rows][cell].unflatten(1, window_shape)
            matches[:, index] = backward[rotation[:, None]].rotate_maps(matched).flatten(1)
            total.addcmul_(own_weights[:, index], matches[:, index])
            best_matches.append((best_scores, rotation, cell + rows.start))
        scores, rotation_indices, cells = (torch.stack(values, 1) for values in zip(*best_matches, strict=True))
        sorted_scores = scores.sort(1, descending=True).values
        inlier_count = max(2, round(inlier_fraction * image_count))
        weights = (scores >= sorted_scores[:, inlier_count - 1, None]).float()
        recurrence = sorted_scores[:, 1 : max(inlier_count, round(0.6 * image_count))].mean(1)
        template_scores = recurrence if learn.coincidence else sorted_scores[:, 0]
        order = select_top_k(template_scores, max(learn.hypothesis_count, round(kept_fraction * len(scores))))
        matches, weights, scores = (values[order] for values in (matches, weights, scores))

    best_rotations = rotations[rotation_indices[order]]
    centers, widths = geometry[cells[order]].split((2, 1), -1)
    poses = make_similarity(centers, best_rotations.angles, widths[..., 0] / cell_size, best_rotations.mirrored)
    poses_by_image = poses.transpose(0, 1)
    mirrored_poses = poses_by_image * get_constant((-1, 1, 1), device)
    distances = torch.minimum(
        compute_pose_distances(poses_by_image, poses_by_image, WINDOW_SIZE * cell_size),
        compute_pose_distances(poses_by_image, mirrored_poses, WINDOW_SIZE * cell_size),
    )
    is_duplicate = ((distances < SEED_NMS_DISTANCE).float().mean(0) > 0.5) & learn.exclusion
    kept = select_first_kept(
        suppress_non_maxima(is_duplicate, torch.ones_like(is_duplicate[0])), learn.hypothesis_count
    )
    means = (weights[kept, None] @ matches[kept])[:, 0] / weights[kept].sum(1, keepdim=True)
    return MinedTemplates(poses[kept], scores[kept], means.unflatten(1, window_shape))
