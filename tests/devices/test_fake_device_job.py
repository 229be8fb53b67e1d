import json
import statistics
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def report(pytestconfig):
    command = [sys.executable, "-m", "tests.devices.fake_device_job"]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_auto_selects_the_gpu(report):
    assert report["device"] == "cuda:0"


def test_learning_and_inference_use_one_device_and_deterministic_kernels(report):
    assert report["errors"] == []


def test_gpu_and_cpu_masks_agree(report):
    assert statistics.mean(report["ious"]) > 0.99


@pytest.mark.parametrize(("kind", "limit"), [("launches", 6000), ("synchronizations", 8)])
def test_batch_of_64_with_a_small_object_is_within_its_budget(report, kind, limit):
    counts = report["detect"][kind]
    assert 0 < sum(counts.values()) <= limit, counts


@pytest.mark.parametrize(("kind", "limit"), [("launches", 50_000), ("synchronizations", 300)])
def test_learning_from_twelve_images_is_within_its_budget(report, kind, limit):
    counts = report["default_learning"][kind]
    assert 0 < sum(counts.values()) <= limit, counts


@pytest.mark.parametrize("kind", ["launches", "synchronizations"])
def test_learning_has_no_loop_over_triplets_or_clusters(report, kind):
    baseline, quadrupled = (counts[kind] for counts in report["learn"])
    assert 0 < sum(quadrupled.values()) <= 1.5 * sum(baseline.values()), quadrupled
