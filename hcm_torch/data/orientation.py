"""EXIF orientation: the mapping from an image's stored frame to the frame in which viewers display it."""

from PIL import ExifTags, Image

# By orientation: the transposition to the displayed frame, and whether it reverses the displayed x and y axes.
_TRANSFORMS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, True, False),
    3: (Image.Transpose.ROTATE_180, True, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Image.Transpose.TRANSPOSE, False, False),
    6: (Image.Transpose.ROTATE_270, True, False),
    7: (Image.Transpose.TRANSVERSE, True, True),
    8: (Image.Transpose.ROTATE_90, False, True),
}


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8. Pillow applies a TIFF's orientation in `load` and then removes the tag."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation if orientation in _TRANSFORMS else 1
    except Exception:  # Viewers display an image with malformed metadata as it is stored.
        return 1


def orient_image(image: Image.Image, orientation: int) -> Image.Image:
    """Transpose `image` from the stored to the displayed frame."""
    return image.transpose(_TRANSFORMS[orientation][0]) if orientation in _TRANSFORMS else image


def orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Convert a (width, height) between the stored and the displayed frame, in either direction."""
    return (size[1], size[0]) if 5 <= orientation <= 8 else size


def orient_point(point: tuple[float, float], stored_size: tuple[int, int], orientation: int) -> tuple[float, float]:
    """Map (x, y) in pixels, measured from the image's corner, from the stored to the displayed frame."""
    if orientation not in _TRANSFORMS:
        return point
    _, reverses_x, reverses_y = _TRANSFORMS[orientation]
    width, height = orient_size(stored_size, orientation)
    x, y = point[::-1] if orientation >= 5 else point
    return (width - x if reverses_x else x), (height - y if reverses_y else y)
