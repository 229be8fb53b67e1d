"""Learning with the default settings from images with outliers and overlays."""

import random

import numpy as np
import pytest
from PIL import Image, ImageDraw

import hcm_torch
from hcm_torch import NoObjectError
from tests.api.samples import compute_demo_iou, make_images, make_scenery


def add_ruler(pixels):
    image = Image.fromarray(np.pad(pixels, ((0, 30), (0, 0), (0, 0)), mode="edge"))
    draw = ImageDraw.Draw(image)
    draw.rectangle((40, 244, 280, 266), "white", "black")
    for x in range(46, 280, 12):
        draw.line((x, 244, x, 256), "black", 2)
    draw.text((205, 4), "(c) Museum", "white", font_size=20, stroke_width=1, stroke_fill="black")
    return image


def make_collage(seed):
    rng = random.Random(seed)
    image = Image.new("RGB", (320, 240), tuple(rng.randbytes(3)))
    for _ in range(rng.randint(5, 40)):
        x, y, size = rng.uniform(0, 320), rng.uniform(0, 240), rng.uniform(10, 90)
        corners = [(x + rng.uniform(-size, size), y + rng.uniform(-size, size)) for _ in range(rng.randint(3, 6))]
        ImageDraw.Draw(image).polygon(corners, tuple(rng.randbytes(3)))
    return image


def test_quarter_of_the_images_may_lack_the_object():
    model = hcm_torch.learn([*make_images(9), *map(make_scenery, range(3))])
    assert model.record.left_out == {f"photo {index}": "the object was not found" for index in (9, 10, 11)}
    assert compute_demo_iou(model) > 0.75


def test_ruler_and_watermark_are_not_part_of_the_object():
    model = hcm_torch.learn([add_ruler(pixels) for pixels in make_images(12)])
    assert compute_demo_iou(model) > 0.75
    masks = np.stack([result.mask for result in model.detect([add_ruler(pixels) for pixels in make_images(6, 20)])])
    assert masks.any((1, 2)).all()
    assert masks[:, 244:266, 40:280].mean() < 0.05


@pytest.mark.parametrize("first_seed", [0, 12])
def test_unrelated_images_are_refused(first_seed):
    with pytest.raises(NoObjectError):
        hcm_torch.learn([make_collage(seed) for seed in range(first_seed, first_seed + 12)])
