import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.image_io import read_image
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.ops.transforms import make_grid

SIDE = 192
SCENE = Image.fromarray(make_demo_image(3)[0])


def resize_image(image):
    return ResizedImage.from_image(read_image(image), SIDE)


def compute_content_mask(image):
    batch = ImageBatch.from_images([resize_image(image)], torch.device("cpu"))
    points = (make_grid((SIDE, SIDE), batch.device, 1 / SIDE) + 0.5) * batch.extent[:, None, None]
    return batch.compute_valid_mask(points)[0].numpy()


def assert_content_matches(image, expected_mask):
    actual = compute_content_mask(image)
    expected = np.asarray(expected_mask.resize((SIDE, SIDE))) > 127
    assert (actual & ~expected).mean() < 0.003
    assert (actual & expected).sum() > 0.85 * expected.sum()


@settings(max_examples=12)
@given(st.floats(4, 86), st.sampled_from(["black", "white"]), st.booleans())
def test_corners_of_a_rotation_are_padding(degrees, color, expand):
    expected = Image.new("L", SCENE.size, 255).rotate(degrees, expand=expand)
    assert_content_matches(SCENE.rotate(degrees, Image.BICUBIC, expand=expand, fillcolor=color), expected)


@pytest.mark.parametrize("margins", [(0, 40), (60, 0), (12, 12), (90, 70)], ids=str)
def test_margins_are_padding(margins):
    expected = ImageOps.expand(Image.new("L", SCENE.size, 255), margins)
    assert_content_matches(ImageOps.expand(SCENE, margins, "black"), expected)


def test_padding_is_replaced_by_the_nearest_content():
    pixels = resize_image(ImageOps.expand(SCENE, (0, 40), "black")).pixels
    assert pixels[0].mean() > 100
    assert (pixels[0] == pixels[15]).all()


@pytest.mark.parametrize("side_count", [3, 4, 8, 40])
def test_backdrop_of_a_specimen_is_not_padding(side_count):
    image = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(image).regular_polygon((150, 150, 150 if side_count == 8 else 110), side_count, fill="darkred")
    assert resize_image(image).to_content is None


def test_crops_are_invalid_on_padding_only(device):
    images = [resize_image(SCENE), resize_image(ImageOps.expand(SCENE, (0, 40), "black"))]
    batch = ImageBatch.cat([ImageBatch.from_images([image], device) for image in images])
    poses = torch.tensor([[0.01, 0, 0.5], [0, 0.01, 0.05]], device=device).expand(2, 1, 2, 3)
    assert batch.sample_crops(poses, make_grid((4, 4), device)).valid_mask.mean((1, 2, 3)).tolist() == [1, 0]
