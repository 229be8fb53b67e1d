"""The null hypothesis, measured on the training images: their tiles in a random order show no object."""

from collections.abc import Sequence

import numpy as np

from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.learning.observations import ParsedBatch, parse_images
from hcm_torch.learning.training_set import TrainingBatch
from hcm_torch.segmentation.solver_pool import GraphCutSolver

TILE_COUNT = 4  # along each side of an image
NULL_IMAGE_COUNT = 12
VERIFIED_NULL_IMAGE_COUNT = 24  # The cues of verification vary more than the raw score does.


def shuffle_tiles(image: ResizedImage, generator: np.random.Generator) -> ResizedImage:
    """Return `image` with its tiles permuted, which keeps its colors, textures and local edges but no large shape."""
    tile_side = len(image.pixels) // TILE_COUNT
    tiles = image.pixels.reshape(TILE_COUNT, tile_side, TILE_COUNT, tile_side, 3).swapaxes(1, 2)
    shuffled = generator.permutation(tiles.reshape(-1, tile_side, tile_side, 3)).reshape(tiles.shape)
    return ResizedImage(shuffled.swapaxes(1, 2).reshape(image.pixels.shape), image.size)


def parse_null_images(
    images: Sequence[ResizedImage],
    batch: TrainingBatch,
    model: ObjectModel,
    seed: int,
    solver: GraphCutSolver,
    with_cues: bool,
) -> ParsedBatch:
    """Return the best parse of `model` in shuffled copies of `images`, searched as `batch` is."""
    generator = np.random.default_rng(abs(seed))
    count = VERIFIED_NULL_IMAGE_COUNT if with_cues else NULL_IMAGE_COUNT
    shuffled = [shuffle_tiles(images[index % len(images)], generator) for index in range(count)]
    null_batch = TrainingBatch(model.features.prepare_images(shuffled, model.device), batch.matcher, slice(0, 0))
    return parse_images(null_batch, model, model.template.cells, None, solver, with_cues)
