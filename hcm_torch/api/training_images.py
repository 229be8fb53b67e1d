"""Sampling, reading and deduplicating the training images."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from hcm_torch.api.sources import CapturedSource, UnreadableImage, capture_source, is_lazy_iterable, read_source
from hcm_torch.config.settings import MIN_TRAINING_IMAGES
from hcm_torch.data.image_io import ImageSource, get_source_name, list_sources
from hcm_torch.errors import HcmError, PhotoError
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.ops.prefetch import map_with_prefetch

TRAINING_IMAGE_SIZE = 384
DECODED_SIDE = 2 * TRAINING_IMAGE_SIZE
THUMBNAIL_SIZE = 32
DUPLICATE_TOLERANCE = 10  # maximum difference of any thumbnail pixel between duplicates


@dataclass(frozen=True)
class TrainingImages:
    names: list[str]
    images: list[ResizedImage]
    excluded: dict[str, str]  # the reason for each image that is not used, by name
    unreadable: tuple[str, ...]  # the names in `excluded` that could not be decoded
    warnings: tuple[str, ...]


def _find_duplicate(thumbnail: np.ndarray, previous: np.ndarray) -> int | None:
    """Return the index of the first of the `previous` thumbnails that equals `thumbnail` or its mirror image."""
    candidates = np.flatnonzero(np.abs(previous[:, 0].mean((1, 2)) - thumbnail[0].mean()) <= DUPLICATE_TOLERANCE)
    variants = (thumbnail, thumbnail[:, ::-1])
    distances = [np.abs(previous[candidates] - variant).max((1, 2, 3), initial=0) for variant in variants]
    return next(iter(candidates[np.minimum(*distances) <= DUPLICATE_TOLERANCE].tolist()), None)


def _sample_sources(
    images: Iterable[ImageSource], max_count: int, seed: int
) -> tuple[list[str], dict[int, CapturedSource]]:
    """Return the names of all `images`, and a reservoir sample of them by index. Only the sample is kept in memory."""
    is_lazy = is_lazy_iterable(images)
    generator = random.Random(seed)
    names = []
    sample: dict[int, CapturedSource] = {}
    heap: list[tuple[float, int]] = []  # the sampled indices, which have the highest random keys
    for index, source in enumerate(images if is_lazy else list_sources(images)[0]):
        names.append(get_source_name(source) or f"photo {index}")
        heapq.heappush(heap, (generator.random(), index))
        evicted_index = heapq.heappop(heap)[1] if len(heap) > max_count else -1
        if evicted_index != index:
            sample.pop(evicted_index, None)
            sample[index] = (
                read_source(source, DECODED_SIDE) if is_lazy else capture_source(source, DECODED_SIDE, False)
            )
    return names, sample


def read_training_images(images: Iterable[ImageSource], max_count: int, seed: int) -> TrainingImages:
    """Read a sample of at most `max_count` of `images`, in an order that depends only on the pixels and `seed`."""
    names, sources = _sample_sources(images, max_count, seed)
    sample = sorted(sources)
    excluded = {name: "not in the sample" for index, name in enumerate(names) if index not in sources}

    def read_resized(index: int) -> tuple[ResizedImage | PhotoError, tuple[str, ...]]:
        decoded = read_source(sources[index], DECODED_SIDE)
        if isinstance(decoded, UnreadableImage):
            return PhotoError(decoded.error), ()
        return ResizedImage.from_image(decoded, TRAINING_IMAGE_SIZE), decoded.warnings

    unreadable: list[str] = []
    warnings: list[str] = []
    entries: list[tuple[float, str, ResizedImage]] = []
    thumbnails = np.zeros((len(sample), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.int16)
    decoded_images = map_with_prefetch(read_resized, sample, torch.get_num_threads(), 32)
    for index, (image, image_warnings) in zip(sample, decoded_images, strict=True):
        warnings += image_warnings
        if isinstance(image, PhotoError):
            excluded[names[index]] = str(image)
            unreadable.append(names[index])
            continue
        thumbnail = np.asarray(Image.fromarray(image.pixels).reduce(TRAINING_IMAGE_SIZE // THUMBNAIL_SIZE), np.int16)
        if (duplicate := _find_duplicate(thumbnail, thumbnails[: len(entries)])) is not None:
            excluded[names[index]] = f"a duplicate of {entries[duplicate][1]}"
            continue
        thumbnails[len(entries)] = thumbnail
        entries.append((float(thumbnail.std()), names[index], image))
    if len(entries) < MIN_TRAINING_IMAGES:
        example = next((f" ({name}: {reason})" for name, reason in excluded.items()), "")
        raise HcmError(
            f"too few images: {len(entries)} of {len(names)} are readable and distinct{example}; "
            f"learning needs {MIN_TRAINING_IMAGES}, and works well with 12"
        )
    entries.sort(key=lambda entry: entry[0])
    random.Random(seed).shuffle(entries)
    return TrainingImages(
        [name for _, name, _ in entries],
        [image for _, _, image in entries],
        excluded,
        tuple(unreadable),
        tuple(warnings),
    )
