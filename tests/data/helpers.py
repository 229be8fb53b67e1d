"""Writers of test images."""

import numpy as np
from PIL import ExifTags, Image

INVERSE_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def save_image(path, image=None, **options):
    """Save `image`, by default 8 x 6 black pixels, creating the parent directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (8, 6))).save(path, **options)
    return path


def make_stored_image(image, orientation):
    """Return the pixels and the EXIF data of a file that viewers display as `image`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return image.transpose(INVERSE_TRANSPOSITIONS[orientation]), exif


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()
