"""An item is read when it is drawn from an iterable, which may then reuse, close or delete it."""

import io
import weakref

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from hcm_torch.api import training_images
from hcm_torch.api.training_images import read_training_images
from tests.api.samples import make_images


def reuse_array(frames, directory):
    buffer = np.empty_like(frames[0])
    for frame in frames:
        buffer[:] = frame
        yield buffer


def reuse_tensor(frames, directory):
    return (torch.from_numpy(buffer).permute(2, 0, 1) for buffer in reuse_array(frames, directory))


def iterate_pages(frames, directory):
    stream = io.BytesIO()
    first, *others = map(Image.fromarray, frames)
    first.save(stream, "TIFF", save_all=True, append_images=others)
    return ImageSequence.Iterator(Image.open(stream))


def reuse_file(frames, directory):
    for frame in frames:
        Image.fromarray(frame).save(directory / "frame.bmp")
        yield directory / "frame.bmp"


def close_images(frames, directory):
    for path in reuse_file(frames, directory):
        with Image.open(path) as image:
            yield image


class ReusingDataset:
    """An iterable that is not an iterator."""

    def __init__(self, frames, directory):
        self.frames = frames

    def __iter__(self):
        return reuse_array(self.frames, None)


PRODUCERS = [reuse_array, reuse_tensor, iterate_pages, reuse_file, close_images, ReusingDataset]


@pytest.mark.parametrize("produce", PRODUCERS)
def test_detection_reads_each_item_when_it_is_drawn(model, tmp_path, set_thread_count, produce):
    set_thread_count(2)
    frames = make_images(2, 20)
    for result, frame in zip(model.detect(produce(frames, tmp_path)), frames, strict=True):
        assert np.array_equal(result.preview, frame)


@pytest.mark.parametrize("produce", PRODUCERS)
def test_learning_reads_each_item_when_it_is_drawn(tmp_path, produce):
    frames = make_images(6)
    actual = read_training_images(produce(frames, tmp_path), max_count=4, seed=0).images
    expected = read_training_images(frames, max_count=4, seed=0).images
    assert np.array_equal([image.pixels for image in actual], [image.pixels for image in expected])


def test_learning_retains_only_its_sample(monkeypatch):
    read_source = training_images.read_source
    references = []
    retained_counts = []

    def track_source(*arguments):
        image = read_source(*arguments)
        references.append(weakref.ref(image))
        retained_counts.append(sum(reference() is not None for reference in references))
        return image

    monkeypatch.setattr(training_images, "read_source", track_source)
    noise = np.random.default_rng(0).integers(0, 255, (60, 8, 8, 3), np.uint8)
    assert len(read_training_images(iter(noise), max_count=4, seed=0).images) == 4
    assert len(references) < 30
    assert max(retained_counts) <= 8


def test_stream_without_previews_has_the_same_masks(model):
    images = make_images(1, first=20)
    (expected,), (result,) = (model.stream(images, with_previews=value) for value in (True, False))
    assert np.array_equal(result.instances, expected.instances)
    assert expected.preview.size and not result.preview.size
