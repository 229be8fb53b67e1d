"""Results do not depend on batching, threads or processes, and memory stays bounded."""

import itertools

import pytest
import torch
from PIL import Image

from hcm_torch import SearchSettings
from hcm_torch.api import pipeline
from hcm_torch.detection.detector import Detector
from hcm_torch.detection.template_matching import TemplateMatcher
from hcm_torch.ops import workers
from tests.api.samples import assert_results_close, make_images, make_scene, make_scenery

CPU_ALLOCATOR_MESSAGE = "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"


def test_result_is_independent_of_the_batch(model, device):
    pair, _ = make_scene((640, 300), (20, 1, (10, 80)), (21, 0.45, (440, 80)))
    images = [*make_images(1, 20), make_scenery(0), pair, Image.new("RGB", (5, 90)), make_images(1, 22)[0][:, 20:300]]
    results = model.to(device).detect(images)
    assert {len(result.detections) for result in results} == {0, 1, 2}
    for image, result, reversed_result in zip(images, results, model.detect(images[::-1])[::-1], strict=True):
        assert_results_close(result, model.detect(image))
        assert_results_close(result, reversed_result)


def test_result_is_independent_of_threads_and_worker_processes(model, set_thread_count, device):
    images = make_images(2, 20)
    set_thread_count(1)
    expected = model.to(device).detect(images)
    set_thread_count(3)
    results = model.detect(images + [Image.new("RGB", (8, 8))] * (workers.MIN_IMAGES_FOR_WORKERS - 2) + ["missing.png"])
    for result, expected_result in zip(results, expected, strict=False):
        assert_results_close(result, expected_result)
    assert "missing.png" in results[-1].error


@pytest.mark.skipif(not workers.supports_shared_calls(), reason="needs anonymous files")
def test_loading_and_pasting_in_worker_processes_give_the_same_results(model, monkeypatch):
    """These stages run in workers only with a GPU, so the test redirects them."""
    pair, _ = make_scene((640, 300), (20, 1, (10, 80)), (21, 0.45, (440, 80)))
    expected = model.detect(pair)
    pool = workers.start_worker_pool(2)
    monkeypatch.setattr(pipeline, "_call_function", lambda _, *task: workers.call_in_worker(pool, *task))
    result, failure = model.detect([pair, "missing.png"])
    assert_results_close(result, expected)
    assert (len(result.detections), "missing.png" in failure.error) == (2, True)


def test_stream_prefetches_a_bounded_number_of_images(model, set_thread_count):
    set_thread_count(2)
    (image,) = make_images(1, 20)
    counter = itertools.count()
    stream = model.to("cpu").stream(image for _ in zip(range(1000), counter, strict=False))
    assert next(stream).detections
    stream.close()
    assert next(counter) < 100


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError(CPU_ALLOCATOR_MESSAGE), MemoryError()])
def test_out_of_memory_halves_this_and_later_batches(model, monkeypatch, set_thread_count, error):
    set_thread_count(1)
    monkeypatch.setattr(pipeline, "MAX_CPU_BATCH_SIZE", 4)
    images = make_images(6, 20)
    detect_instances = Detector.detect_instances
    batch_sizes = []
    max_batch_size = 2

    def detect_with_memory_limit(self, batch, *arguments):
        batch_sizes.append(len(batch))
        if len(batch) > max_batch_size:
            raise error
        return detect_instances(self, batch, *arguments)

    monkeypatch.setattr(Detector, "detect_instances", detect_with_memory_limit)
    assert [len(result.detections) for result in model.to("cpu").detect(images)] == [1] * 6
    assert batch_sizes == [4, 2, 2, 2]

    max_batch_size = 0
    with pytest.raises(type(error)):
        model.detect(images)


def test_other_runtime_errors_are_not_retried(model, monkeypatch):
    batch_sizes = []

    def fail_detection(self, batch, *arguments):
        batch_sizes.append(len(batch))
        raise RuntimeError("shape mismatch")

    monkeypatch.setattr(Detector, "detect_instances", fail_detection)
    with pytest.raises(RuntimeError, match="shape mismatch"):
        model.detect(make_images(2))
    assert batch_sizes == [2]


def test_search_for_the_smallest_objects_is_chunked(model, monkeypatch):
    compute_score_maps = TemplateMatcher.compute_score_maps
    cell_counts = []

    def record_cell_count(self, cells, *arguments):
        cell_counts.append(cells[:, 0].numel())
        return compute_score_maps(self, cells, *arguments)

    monkeypatch.setattr(TemplateMatcher, "compute_score_maps", record_cell_count)
    model.to("cpu").detect(make_scenery(0, (1600, 300)), SearchSettings(smallest=0.03))
    assert len(cell_counts) > 2
    assert max(cell_counts) < 300_000
