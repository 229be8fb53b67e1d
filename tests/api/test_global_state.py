"""The API neither depends on process-wide state nor changes it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import hcm_torch
from hcm_torch import SearchSettings
from tests.api.samples import assert_results_close, make_annotation, make_images

STATE_SCRIPT = """
import logging, os, random, signal, sys
import numpy as np, torch
from PIL import Image, ImageFile

def get_state():
    return {
        "threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        "determinism": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
        "precision": (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()),
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "process": (dict(os.environ), os.getcwd(), sys.excepthook, signal.getsignal(signal.SIGINT), np.geterr()),
    }

torch.set_default_dtype(torch.float64)
initial_state = get_state()
def list_changes():
    return [name for name, value in get_state().items() if value != initial_state[name]]
"""


def run_script(script, directory):
    """Return the lines that `script` prints in a new process."""
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


@contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_import_detection_and_learning_preserve_global_state(checkpoint, pytestconfig):
    """The script runs under autocast and a float64 default, with empty caches."""
    script = f"""
from hcm_torch import *
print(list_changes())
from tests.api.samples import make_images, make_quick_settings
with torch.autocast("cpu", torch.bfloat16):
    results = load({str(checkpoint)!r}).detect(make_images(2))
    print(list_changes(), list({{"hydra", "matplotlib", "torchvision", "transformers"}} & set(sys.modules)))
    dtypes = set()
    learn(make_images(4), make_quick_settings()).known.map(lambda tensor: dtypes.add(tensor.dtype) or tensor)
print(list_changes(), [len(result.detections) for result in results], dtypes & {{torch.float64, torch.bfloat16}})
"""
    assert run_script(STATE_SCRIPT + script, pytestconfig.rootpath) == ["[]", "[] []", "[] [1, 1] set()"]


@pytest.mark.parametrize("thread_count", [1, 2])
def test_results_are_independent_of_autocast_and_default_dtype(checkpoint, set_thread_count, thread_count):
    def run_api():
        model = hcm_torch.load(checkpoint, "cpu")
        (image,) = make_images(1, 20)
        result = model.detect(image, landmarks=model.landmarks(make_annotation(0)))
        return result, model.proposals(image)[model.structure.ids[-1]]

    set_thread_count(thread_count)
    expected, expected_proposals = run_api()
    with torch.autocast("cpu", torch.bfloat16), use_default_dtype(torch.float64):
        result, proposals = run_api()
        assert torch.is_autocast_enabled("cpu")
    assert_results_close(result, expected)
    assert result.detections[0].landmarks["muzzle"] == pytest.approx(
        expected.detections[0].landmarks["muzzle"], abs=0.5
    )
    assert result.detections[0].state.dtype == np.float32
    np.testing.assert_allclose(proposals[0], expected_proposals[0], atol=0.5)


def test_half_precision_default_dtype_is_refused(model):
    with use_default_dtype(torch.bfloat16), pytest.raises(hcm_torch.HcmError, match=r"dtype is torch\.bfloat16"):
        model.detect(make_images(1), SearchSettings(rotation=0))


def test_other_threads_keep_their_thread_count(model, set_thread_count):
    set_thread_count(3)
    for _ in model.stream(make_images(2, 20)):
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_detection_works_in_forked_and_daemonic_processes(checkpoint, pytestconfig):
    script = f"""
import multiprocessing, torch, hcm_torch
from hcm_torch.api import pipeline
from tests.api.samples import make_images
pipeline.MIN_IMAGES_FOR_WORKERS = 2
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # Starts OpenMP's threads, which a forked process lacks.
def count_detections(_):
    return [len(result.detections) for result in hcm_torch.load({str(checkpoint)!r}, "cpu").detect(make_images(2, 20))]
print(count_detections(0))
print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=count_detections, multiprocessing_context="fork"))
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(count_detections, [0]))
"""
    assert run_script(script, pytestconfig.rootpath) == ["[1, 1]"] * 3


def test_modules_of_worker_processes_import_without_torch(pytestconfig):
    modules = "hcm_torch.segmentation.graph_cut, hcm_torch.api.host_stages, hcm_torch.api.displayable_result"
    script = f"import sys, {modules}, hcm_torch.runs.result_writer; hcm_torch.Settings(); print('torch' in sys.modules)"
    assert run_script(script, pytestconfig.rootpath) == ["False"]
