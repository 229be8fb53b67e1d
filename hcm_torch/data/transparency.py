"""Alpha compositing onto a background color that contrasts with the opaque content."""

import numpy as np
from PIL import Image, ImageFilter

# In order of preference. The saturated colors serve objects that contain white, black and gray.
BACKGROUND_COLORS = ((255, 255, 255), (0, 0, 0), (128, 128, 128), (0, 160, 0), (0, 96, 255), (255, 0, 255))
MIN_CONTRAST = 128  # Euclidean RGB distance from the background below which a pixel has a cost.
COST_TOLERANCE = 0.02  # A preferred color is kept unless another lowers the cost by more than this.
THUMBNAIL_SIDE = 128  # Pixels.


def composite_on_background(image: Image.Image) -> Image.Image:
    """Return the RGB composite of an image that has an alpha channel or a transparent color."""
    rgba = image.convert("RGBA")
    composite = Image.new("RGB", image.size, select_background_color(rgba))
    composite.paste(rgba, mask=rgba)
    return composite


def select_background_color(rgba: Image.Image) -> tuple[int, int, int]:
    """Return the first of `BACKGROUND_COLORS` whose cost is within `COST_TOLERANCE` of the lowest.

    A pixel at distance d from the color costs max(0, 1 - d / MIN_CONTRAST)^2. The color's cost is the mean over the
    opaque pixels, which decide the segmentation, plus the mean over their boundary, which decides the edges.
    """
    thumbnail = rgba.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.NEAREST)
    alpha = np.asarray(thumbnail.getchannel("A"))
    is_opaque = alpha > alpha.max() / 2
    if is_opaque.all() or not is_opaque.any():
        return BACKGROUND_COLORS[0]
    eroded_alpha = np.asarray(thumbnail.getchannel("A").filter(ImageFilter.MinFilter(3)))
    is_boundary = eroded_alpha[is_opaque] <= alpha.max() / 2  # [pixel]

    colors = np.asarray(thumbnail)[is_opaque][:, :3].astype(np.float32)  # [pixel, 3]
    distances = np.linalg.norm(colors - np.array(BACKGROUND_COLORS, np.float32)[:, None], axis=2)  # [color, pixel]
    pixel_costs = np.maximum(0, 1 - distances / MIN_CONTRAST) ** 2
    costs = pixel_costs.mean(1) + pixel_costs[:, is_boundary].mean(1)
    return BACKGROUND_COLORS[int(np.argmax(costs <= costs.min() + COST_TOLERANCE))]
