import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.windows import SearchImage, crop_window


def make_image(width, height, reduction=1):
    return DecodedImage("", width, height, np.zeros((-(-height // reduction), -(-width // reduction), 3), np.uint8))


def test_default_minimum_length_follows_the_resolution():
    images = [SearchImage.from_image(make_image(side, side // 2, 10), None) for side in (300, 640, 800, 6000)]
    assert [round(image.min_length, 3) for image in images] == [0.2, 0.188, 0.15, 0.083]
    assert [len(image.tiles) for image in images] == [0, 0, 1, 3]
    assert [tile.level_count for image in images for tile in image.tiles] == [2, 3, 2, 2]


@settings(max_examples=15)
@given(st.integers(1, 900), st.integers(1, 900), st.floats(0.04, 0.18), st.floats(0, 0.999), st.floats(0, 0.999))
def test_each_object_is_inside_the_tile_that_owns_its_center(width, height, length, x, y):
    extent = np.array([width, height]) / max(width, height)
    center = extent * (x, y)
    tiles = SearchImage.from_image(make_image(width, height), length).tiles
    owners = [tile for tile in tiles if (tile.core[:2] <= center).all() and (center < tile.core[2:]).all()]
    window = owners[-1].window
    window_extent = np.array(window.image.size) / max(window.image.size)
    low, high = (window.to_image @ (*corner, 1) for corner in ((0, 0), window_extent))
    assert (low <= np.maximum(center - length / 2, 0) + 1e-6).all()
    assert (high >= np.minimum(center + length / 2, extent) - 1e-6).all()


def test_window_maps_to_the_full_size_of_a_reduced_image():
    window = crop_window(make_image(1000, 500, reduction=5), np.array([0.8, -0.1]), np.array([1.2, 0.3]))
    assert window.image.size == (40, 60)
    np.testing.assert_allclose(window.to_image, [[0.3, 0, 0.8], [0, 0.3, 0]])
