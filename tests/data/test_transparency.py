import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.image_io import read_image
from tests.data.helpers import save_image

MASK = make_demo_image(0)[1][::2, ::2]


def make_cutout(*colors):
    """An RGBA object striped in `colors`, which the transparent pixels also contain."""
    stripes = np.array(colors, np.uint8)[np.indices(MASK.shape)[1] // 8 % len(colors)]
    return Image.fromarray(np.dstack([stripes, MASK * np.uint8(255)]))


def compute_min_contrast(pixels):
    (background,) = np.unique(pixels[~MASK], axis=0)
    return np.linalg.norm(pixels[MASK].astype(float) - background, axis=1).min()


def test_partial_opacity_is_blended_with_white_by_default():
    rgba = np.array([[[9, 9, 9, 0], [10, 20, 30, 255], [0, 0, 0, 128]]], np.uint8)
    assert read_image(Image.fromarray(rgba)).pixels.tolist() == [[[255] * 3, [10, 20, 30], [127] * 3]]


@given(st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=1, max_size=3))
def test_the_background_contrasts_with_any_object(colors):
    cutout = make_cutout(*colors)
    pixels = read_image(cutout).pixels
    assert np.array_equal(pixels[MASK], np.asarray(cutout)[MASK, :3])
    assert compute_min_contrast(pixels) > 80


def test_an_object_in_white_black_and_gray():
    assert compute_min_contrast(read_image(make_cutout((255,) * 3, (0,) * 3, (128,) * 3)).pixels) > 128


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.tif", "RGBA"), ("a.webp", "RGBA"), ("a.gif", "RGBA")],
)
def test_a_white_object_is_visible_in_every_format(tmp_path, name, mode):
    path = save_image(tmp_path / name, make_cutout((255, 255, 255)).convert(mode), lossless=True)
    assert np.array_equal(read_image(path).pixels[..., 0] > 127, MASK)
