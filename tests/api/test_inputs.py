import numpy as np
import pytest
import torch
from PIL import Image

import hcm_torch
from hcm_torch import HcmError, PhotoError, Result, SearchSettings
from hcm_torch.data.demo import make_demo_image
from tests.api.samples import assert_results_close, compute_iou, make_images


def test_every_source_type_gives_the_same_result(model, tmp_path, device):
    (pixels,) = make_images(1, 20)
    path = tmp_path / "image.png"
    Image.fromarray(pixels).save(path)
    tensor = torch.tensor(pixels).permute(2, 0, 1).to(device)
    expected = model.detect(pixels)
    assert len(expected.detections) == 1
    strided = np.ascontiguousarray(pixels[..., ::-1])[..., ::-1]
    for source in path, str(path), Image.fromarray(pixels), pixels / 255, strided, tensor, tensor / 255:
        result = model.detect(source)
        assert isinstance(result, Result)
        assert_results_close(result, expected)


def test_every_collection_type_gives_a_list_in_order(model, tmp_path):
    images = make_images(3, 20)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    expected = [model.detect(pixels) for pixels in images]
    stacked = np.stack(images)
    mixed = (tmp_path / "0.png", Image.fromarray(images[1]), images[2])
    for source in tmp_path, stacked, torch.tensor(stacked).permute(0, 3, 1, 2), iter(images), mixed:
        for result, expected_result in zip(model.detect(source), expected, strict=True):
            assert_results_close(result, expected_result)
    assert [result.name for result in model.detect(mixed)] == [str(tmp_path / "0.png"), "", ""]
    assert len(model.detect(images[:1])) == 1
    assert model.detect([]) == []


def test_input_pixels_are_neither_modified_nor_retained(model):
    (pixels,) = make_images(1, 20)
    result = model.detect(pixels)
    assert np.array_equal(pixels, make_images(1, 20)[0])
    assert not np.shares_memory(result.preview, pixels)


def test_unreadable_image_raises_alone_and_gives_an_error_result_in_a_list(model, tmp_path):
    corrupt = tmp_path / "corrupt.jpg"
    corrupt.write_bytes(b"not an image")
    with pytest.raises(PhotoError, match=r"corrupt\.jpg"):
        model.detect(corrupt)
    bad, good, missing = model.detect([corrupt, *make_images(1, 20), tmp_path / "missing.jpg"])
    assert ("corrupt.jpg" in bad.error, "missing.jpg" in missing.error, good.error) == (True, True, None)
    assert (bad.detections, len(good.detections)) == ([], 1)


@pytest.mark.parametrize("count", [None, 1])
def test_masks_have_the_size_of_any_image(model, count):
    sizes = [(1, 1), (2, 3), (17, 9), (3000, 1), (1, 700), (4000, 40), (333, 1777)]
    results = model.detect(
        [Image.fromarray(*make_images(1)).resize(size) for size in sizes], SearchSettings(count=count)
    )
    for size, result in zip(sizes, results, strict=True):
        assert (result.error, (result.width, result.height), result.instances.shape) == (None, size, size[::-1])
        assert result.instances.max() == len(result.detections)
        assert all(np.isfinite(detection.state).all() and 0 <= detection.score <= 1 for detection in result.detections)


@pytest.mark.parametrize("size", [(107, 80), (3201, 2399)])
def test_small_and_large_images_are_segmented_at_their_full_size(model, size):
    image, mask = (Image.fromarray(array).resize(size) for array in make_demo_image(21))
    result = model.detect(image)
    assert compute_iou(result.mask, np.asarray(mask)) > 0.7
    assert result.detections[0].box == Image.fromarray(result.mask).getbbox()


@pytest.mark.parametrize(
    "change", [{"rotation": -1}, {"count": 0}, {"threshold": 2}, {"smallest": 0}, {"rotation": float("nan")}]
)
def test_invalid_search_setting_is_named(model, change):
    with pytest.raises(HcmError, match=f"search.{next(iter(change))}"):
        model.detect(make_images(1), SearchSettings(**change))


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_unavailable_device_is_named(model, name):
    with pytest.raises(HcmError, match=f"device={name}"):
        model.to(name)
    with pytest.raises(HcmError, match=f"device={name}"):
        hcm_torch.learn(make_images(4), device=name)
