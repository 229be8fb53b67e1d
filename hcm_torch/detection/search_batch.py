"""A batch of images under search, and its views at the resolution that each pose needs."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hcm_torch.detection.parameters import ObjectModel
from hcm_torch.detection.windows import WINDOW_SIDE, SearchImage, crop_window
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.ops.batch import split_evenly
from hcm_torch.ops.transfer import upload_array

CROP_SIZE = 1.6  # side of the window around a small object, over the longer side of the model's frame
MIN_PIXEL_DENSITY = 0.8  # pixels of the resized image per model pixel, below which a pose always gets a window
SUFFICIENT_PIXEL_DENSITY = 1.2  # below which it gets one if the decoded image is more detailed
MIN_RESOLUTION_GAIN = 1.25


@dataclass(frozen=True)
class SearchBatch:
    """Images on the device, with their sources on the host. All models with the same features can share it."""

    sources: Sequence[SearchImage]
    images: ImageBatch
    chunk_size: int  # The windows, poses and cuts that are processed at once are small multiples of this.
    # The cells and the valid mask of each pyramid that was searched, which a model's further components search again.
    pyramids: dict[Hashable, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def from_sources(
        cls, sources: Sequence[SearchImage], features: FeatureExtractor, device: torch.device, chunk_size: int
    ) -> "SearchBatch":
        return cls(sources, features.prepare_images([source.resized for source in sources], device), chunk_size)

    def __len__(self) -> int:
        return len(self.sources)


@dataclass(frozen=True)
class ViewChunk:
    """One image or window for each of some poses."""

    indices: np.ndarray  # [view] of the poses
    images: ImageBatch
    to_image: Tensor  # [view, 2, 3] from the coordinates of `images` to those of the whole images


def iterate_views(
    batch: SearchBatch, rows: np.ndarray, poses: np.ndarray, model: ObjectModel, max_chunk_size: int
) -> Iterator[ViewChunk]:
    """Yield the views of `poses` [n, 2, 3] in the images `rows` [n] of `batch`, in chunks and in any order.

    A pose that the resized image undersamples gets a window of the decoded image around it.
    """
    device = model.device
    scales = np.hypot(poses[:, 0, 1], poses[:, 1, 1])
    gains = np.array([max(source.decoded.pixels.shape) for source in batch.sources])[rows] / WINDOW_SIDE
    min_densities = np.where(gains > MIN_RESOLUTION_GAIN, SUFFICIENT_PIXEL_DENSITY, MIN_PIXEL_DENSITY)
    needs_window = scales * WINDOW_SIDE < min_densities
    radii = scales * (CROP_SIZE * max(model.frame) / 2)
    centers = poses[..., 2]
    order = np.argsort(needs_window, kind="stable")
    for chunk in split_evenly(len(order), max_chunk_size):
        indices = order[chunk]
        whole_rows = rows[indices[~needs_window[indices]]]
        windows = [
            crop_window(
                batch.sources[rows[index]].decoded, centers[index] - radii[index], centers[index] + radii[index]
            )
            for index in indices[len(whole_rows) :]
        ]
        parts = batch.images.slice_rows(whole_rows)
        if windows:
            parts.append(model.features.prepare_images([window.image for window in windows], device))
        to_image = np.array([np.eye(2, 3)] * len(whole_rows) + [window.to_image for window in windows], np.float32)
        yield ViewChunk(indices, ImageBatch.cat(parts), upload_array(to_image, device))
