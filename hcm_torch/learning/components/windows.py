"""The windows of each training image that may frame its object, and their similarity to templates."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.template_matching import RotationGrid
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.rotation import FeatureRotations
from hcm_torch.learning.discovery.seed_mining import make_radial_window
from hcm_torch.learning.training_set import TrainingBatch
from hcm_torch.ops.batch import TensorBatch, gather_batched, select_top_k, split_evenly
from hcm_torch.ops.filters import resize_maps
from hcm_torch.ops.transforms import get_size, make_grid

WINDOW_SIZE = 13  # coarse cells along each side of a window
WINDOW_COUNT = 150  # in each image
BLOB_SIGMA = 3.6  # cells, of the Laplacian of Gaussian that responds to an object that fills a window
SIZE_PRIOR_WEIGHT = 0.5  # per unit of a window's log size
LOG_PRIOR_WEIGHT = 0.1  # relative to the cosine similarity, in the choice among an image's windows
DESCRIPTOR_WEIGHT = 0.7  # norm of a window's patch features relative to that of its cells
MAX_ROTATED_ELEMENTS = 1 << 24  # of the templates that are compared at once


@dataclass(frozen=True)
class Windows(TensorBatch):
    """Each image's candidate windows, the most probable first."""

    vectors: Tensor  # [image, window, dimension] unit vectors: the whitened cells, then any pooled patch features
    log_prior: Tensor  # [image, window]


def _compute_window_log_prior(batch: TrainingBatch, taper: Tensor) -> Tensor:
    """Return [image, H, W] for the window around each cell: high if it is large and contains all of the objectness."""
    layout = batch.matcher.layout
    objectness = batch.cells[:, -1:]
    radii = make_grid((WINDOW_SIZE + 2,) * 2, batch.device, 1 / BLOB_SIGMA).square().sum(-1) / 2
    blob_filter = (1 - radii) * torch.exp(-radii)
    contrast = F.conv2d(objectness, blob_filter[None, None] / blob_filter.relu().sum(), padding="same")[:, 0]
    cell_widths = layout.cell_geometry[..., 2]
    mass = objectness.square() * cell_widths**2
    top, left, side = layout.levels[0]
    total_mass = mass[..., top : top + side, left : left + side].sum((2, 3), keepdim=True).clamp_min(1e-6)
    coverage = F.conv2d(mass / total_mass, taper[None, None], padding="same")[:, 0]
    size_log_prior = SIZE_PRIOR_WEIGHT * (WINDOW_SIZE * cell_widths).clamp_max(1).log()
    return (contrast + coverage + size_log_prior).masked_fill(~batch.valid_mask, -1e3)


def _pool_patch_features(images: ImageBatch) -> Tensor:
    """Return [image, dimension] the direction of the patch features' mean under the objectness."""
    weights = resize_maps(images.objectness, get_size(images.patch_features)).square()
    return F.normalize((images.patch_features * weights).sum((2, 3)), dim=1)


def extract_windows(batch: TrainingBatch) -> Windows:
    """Return the `WINDOW_COUNT` most probable windows of each image of `batch`, whose pyramids have objectness."""
    taper = make_radial_window(WINDOW_SIZE, batch.device)
    log_prior_maps = _compute_window_log_prior(batch, taper)
    log_prior = log_prior_maps.flatten(1)
    indices = select_top_k(log_prior, WINDOW_COUNT)
    width = log_prior_maps.shape[2]
    whitened = F.pad(batch.matcher.background.whiten_cells(batch.cells), (WINDOW_SIZE // 2,) * 4)
    windows = whitened.unfold(2, WINDOW_SIZE, 1).unfold(3, WINDOW_SIZE, 1)
    rows = torch.arange(len(indices), device=batch.device)[:, None]
    cells = F.normalize((windows[rows, :, indices // width, indices % width] * taper).flatten(2), dim=2)
    descriptors = DESCRIPTOR_WEIGHT * _pool_patch_features(batch.images)[:, None].expand(-1, WINDOW_COUNT, -1)
    return Windows(F.normalize(torch.cat([cells, descriptors], 2), dim=2), gather_batched(log_prior, indices))


@dataclass(frozen=True)
class Matches(TensorBatch):
    """The best window of each image for each template."""

    similarities: Tensor  # [template, image] cosines
    vectors: Tensor  # [template, image, dimension] rotated and mirrored into the template's frame


def _rotate_vectors(vectors: Tensor, rotations: FeatureRotations) -> Tensor:
    """Return [n, p, dimension] for `vectors` [n, dimension]. Their pooled patch features do not rotate."""
    cell_count = rotations.mixing.shape[-1] * WINDOW_SIZE**2
    rotated = rotations.rotate_maps(vectors[:, :cell_count].unflatten(1, (-1, WINDOW_SIZE, WINDOW_SIZE))).flatten(2)
    return torch.cat([rotated, vectors[:, None, cell_count:].expand(-1, rotated.shape[1], -1)], 2)


class WindowMatcher:
    """Compares templates with windows at each of `rotations`."""

    def __init__(self, rotations: RotationGrid, channel_count: int, orientation_count: int) -> None:
        """`channel_count` is that of the cells."""
        self.forward = rotations.make_operators(channel_count, WINDOW_SIZE, orientation_count)
        self.backward = rotations.invert_rotations().make_operators(channel_count, WINDOW_SIZE, orientation_count)

    def _match_chunk(self, templates: Tensor, windows: Windows) -> Matches:
        """Return the matches [image, template] of `templates` [image or 1, template, dimension]."""
        window_count = windows.log_prior.shape[1]
        rotated = F.normalize(_rotate_vectors(templates.flatten(0, 1), self.forward), dim=2)
        cosines = rotated.view(len(templates), -1, rotated.shape[2]) @ windows.vectors.mT
        scores = cosines + LOG_PRIOR_WEIGHT * windows.log_prior[:, None]
        best = scores.view(len(windows), templates.shape[1], -1).argmax(2)
        matched = gather_batched(windows.vectors, best % window_count)
        vectors = _rotate_vectors(matched.flatten(0, 1), self.backward[best.view(-1, 1) // window_count])
        return Matches(cosines.view(*best.shape, -1).gather(2, best[..., None])[..., 0], vectors.view_as(matched))

    def match_templates(self, templates: Tensor, windows: Windows) -> Matches:
        """Match each image of `windows` with its own `templates` [template, image or 1, dimension]."""
        chunk_size = max(1, MAX_ROTATED_ELEMENTS // (templates[:, 0].numel() * len(self.forward)))
        by_image = templates.transpose(0, 1)
        chunks = [
            self._match_chunk(by_image[chunk] if len(by_image) > 1 else by_image, windows[chunk])
            for chunk in split_evenly(len(windows), chunk_size)
        ]
        return Matches.cat(chunks).map(lambda values: values.transpose(0, 1))
