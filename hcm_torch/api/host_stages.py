"""The pipeline's work on single images. Worker processes use this module; it does not import torch."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hcm_torch.api.sources import CapturedSource, UnreadableImage, read_source
from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.windows import SearchImage, get_decoded_side
from hcm_torch.segmentation.mask_pasting import Box, FrameMask, paste_instances

MAX_PREVIEW_SIDE = 400
NO_PREVIEW = np.zeros((0, 0, 3), np.uint8)


@dataclass(frozen=True)
class RenderedImage:
    """The image-sized parts of a result."""

    labels: np.ndarray  # `Result.instances`
    boxes: dict[int, Box]  # of the visible instances, by their indices
    preview: np.ndarray


def load_images(smallest: float | None, sources: list[CapturedSource]) -> list[SearchImage | UnreadableImage]:
    """Decode `sources`, and prepare them for `search.smallest`."""
    images = (read_source(source, get_decoded_side(smallest)) for source in sources)
    return [SearchImage.from_image(image, smallest) if isinstance(image, DecodedImage) else image for image in images]


def _make_preview(pixels: np.ndarray) -> np.ndarray:
    factor = math.ceil(max(pixels.shape[:2]) / MAX_PREVIEW_SIDE)
    return np.asarray(Image.fromarray(pixels).reduce(factor)) if factor > 1 else pixels


def render_images(with_previews: bool, items: list[tuple[DecodedImage, list[FrameMask]]]) -> list[RenderedImage]:
    """Paste the masks of each image, and reduce it to a preview if `with_previews`."""
    return [
        RenderedImage(
            *paste_instances(frame_masks, image), _make_preview(image.pixels) if with_previews else NO_PREVIEW
        )
        for image, frame_masks in items
    ]
