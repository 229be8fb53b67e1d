import dataclasses

import numpy as np
import pytest
from PIL import Image

from hcm_torch.export.cutouts import write_crops, write_cutouts


def read_pixels(path):
    with Image.open(path) as image:
        return np.array(image)


def test_cutout_contains_only_its_own_pixels(make_result, tmp_path):
    image = np.random.default_rng(0).integers(1, 256, (60, 80, 3), np.uint8)
    paths = write_cutouts(make_result((10, 10, 30, 20), (25, 15, 50, 40)), image, tmp_path, "s/a.png")
    assert paths == [tmp_path / "cutouts/s/a_1.png", tmp_path / "cutouts/s/a_2.png"]
    expected = np.dstack([image, np.full((60, 80), 255)])[10:20, 10:30]
    expected[5:, 15:] = 0
    assert np.array_equal(read_pixels(paths[0]), expected)


@pytest.mark.parametrize(("scale", "degrees", "mirror"), [(5, 0, 1), (8, 40, -1), (30, -110, 1)])
def test_model_point_has_the_same_position_in_every_crop(make_result, tmp_path, scale, degrees, mirror):
    side = 50 * scale
    angle = np.radians(degrees)
    linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [mirror, 1]
    transform = np.column_stack([linear, side / 2 - linear @ [20, 10]])
    x, y = transform @ [30, 5, 1]
    rows, columns = np.ogrid[:side, : side + 37]
    image = np.hypot(columns + 0.5 - x, rows + 0.5 - y) < 2 * scale
    result = make_result((0, 0, 9, 9), size=(side + 37, side), to_photo=transform)
    (path,) = write_crops(result, image, tmp_path, "a.png")
    crop = read_pixels(path)
    assert crop.shape == (299, 512, 3)
    center = np.argwhere(crop[..., 0] > 127).mean(axis=0) + 0.5
    assert center == pytest.approx(np.array([5 + 4, 30 + 4]) * 512 / 48, abs=0.5)  # a margin of 4 around the frame
    assert np.array_equal(result.detections[0].to_photo, transform)


@pytest.mark.parametrize("write_images", [write_cutouts, write_crops])
def test_image_is_not_read_without_detections(make_result, tmp_path, write_images):
    assert write_images(make_result(error="damaged"), tmp_path / "missing.jpg", tmp_path, "a.png") == []


def test_large_detection_is_antialiased_next_to_a_small_one(make_result, tmp_path):
    """The image is decoded once, at the resolution that the small detection needs."""
    image = np.zeros((1000, 2000), np.uint8)
    image[:, ::2] = 255
    image[480:520, 980:1020] = 255
    result = make_result((0, 0, 9, 9), (9, 9, 18, 18), size=(2000, 1000))
    large = dataclasses.replace(result.detections[0], to_photo=np.array([[40.0, 0, 200], [0, 40, 100]]))
    result = dataclasses.replace(result, detections=[large, result.detections[1]])
    crop = read_pixels(write_crops(result, image, tmp_path, "a.png")[0])[..., 0]
    assert np.abs(crop[50:100, 50:450] - 127.5).max() < 12
    assert np.argwhere(crop > 200).mean(axis=0) + 0.5 == pytest.approx(np.array([10 + 4, 20 + 4]) * 512 / 48, abs=0.6)


def test_more_than_255_cutouts_are_written(make_result, tmp_path):
    result = make_result(*[(index, 0, index + 1, 2) for index in range(300)], size=(300, 2))
    image = np.tile(np.arange(300) % 256, (2, 1)).astype(np.uint8)
    paths = write_cutouts(result, image, tmp_path, "a.png")
    assert len(paths) == 300
    assert read_pixels(paths[299]).tolist() == [[[43, 43, 43, 255]]] * 2
