"""Conversion of arrays, tensors and all Pillow modes to 8-bit RGB or gray images."""

import io
from typing import Any

import numpy as np
from PIL import Image

from hcm_torch.data.intensity import scale_to_uint8
from hcm_torch.data.transparency import composite_on_background

CHANNEL_COUNTS = (1, 2, 3, 4)  # Gray and RGB, each with or without alpha.
MAX_NEGATIVE_FRACTION = 0.25  # Floats further below 0, relative to their white, are taken to be normalized.


def convert_array_to_image(source: Any) -> Image.Image:
    """Convert an array or tensor [h, w], [h, w, c] or [c, h, w], alone or as a batch of one, to an 8-bit image."""
    is_tensor = not isinstance(source, np.ndarray)
    if is_tensor:
        source = source.detach().cpu()
        is_half_precision = source.is_floating_point() and source.element_size() < 4  # NumPy has no bfloat16.
        source = (source.float() if is_half_precision else source).numpy()
    array = source[0] if source.ndim == 4 and len(source) == 1 else source
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] in CHANNEL_COUNTS and (is_tensor or array.shape[2] not in CHANNEL_COUNTS):
        array = array.transpose(1, 2, 0)
    if not array.size or array.ndim != 3 or array.shape[2] not in CHANNEL_COUNTS:
        raise ValueError(f"expected shape [h, w], [h, w, c] or [c, h, w] with 1 to 4 channels, got {source.shape}")
    if array.dtype.kind == "f":
        _check_float_range(array)
    return convert_samples_to_image(array)


def convert_samples_to_image(samples: np.ndarray, white_is_zero: bool = False) -> Image.Image:
    """Convert `samples` [h, w, channel] of any numeric type to 8 bits. A second or fourth channel is alpha."""
    if samples.shape[2] in (2, 4):
        pixels = np.dstack([scale_to_uint8(samples[..., :-1], white_is_zero), _scale_alpha(samples[..., -1])])
    else:
        pixels = scale_to_uint8(samples, white_is_zero)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def convert_to_rgb_or_gray(image: Image.Image) -> Image.Image:
    """Return `image` in mode RGB or L, without a copy if it already is."""
    if image.mode == "F" or image.mode.startswith("I"):
        return convert_samples_to_image(np.asarray(image)[..., None])
    if image.has_transparency_data:
        return composite_on_background(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        return _convert_cmyk_to_srgb(image, profile)
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _check_float_range(array: np.ndarray) -> None:
    """Refuse the output of a failed computation, or of a per-channel normalization that no single scale undoes."""
    low = float(array.min())
    high = float(array.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("the array contains NaN or infinite values")
    if low < -MAX_NEGATIVE_FRACTION * max(high, 1):
        raise ValueError(f"values range from {low:.3g} to {high:.3g}; undo any normalization, to 0-1 or 0-255")


def _scale_alpha(alpha: np.ndarray) -> np.ndarray:
    """Return uint8 opacities [h, w]. The bit depth of `alpha` may differ from that of the color channels."""
    if alpha.dtype == np.uint8:
        return alpha
    alpha = np.nan_to_num(alpha.astype(np.float32)).clip(0)
    return (alpha * (255 / max(float(alpha.max()), 1))).round().astype(np.uint8)


def _convert_cmyk_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    try:
        rgb = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    except ImageCms.PyCMSError:  # Converters often leave the RGB original's profile in the file.
        rgb = None
    return rgb or image.convert("RGB")
