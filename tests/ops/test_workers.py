import os
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest

from hcm_torch.ops.workers import _SharedValue, call_in_worker, start_worker_pool, supports_shared_calls

pytestmark = pytest.mark.skipif(not supports_shared_calls(), reason="needs anonymous files")


def test_arrays_make_the_round_trip():
    arrays = [np.arange(12.0).reshape(3, 4), np.arange(12).reshape(3, 4).T, np.arange(9)[::2], np.zeros((0, 3))]
    for array, expected in zip(call_in_worker(start_worker_pool(2), list, arrays), arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


def test_returned_array_is_passed_on_without_a_copy(tmp_path):
    pool = start_worker_pool(2)
    shared = call_in_worker(pool, np.arange, 1000)
    _SharedValue.from_value(shared[100:], str(tmp_path / "buffers"), reuse_mappings=True)
    assert (tmp_path / "buffers").stat().st_size == 0
    assert call_in_worker(pool, itemgetter(5), shared[100:]) == 105


def test_descriptors_are_closed_after_results_and_errors():
    pool = start_worker_pool(2)
    call_in_worker(pool, np.arange, 10)
    descriptor_count = len(os.listdir("/proc/self/fd"))
    call_in_worker(pool, np.arange, 10)
    with pytest.raises(ValueError, match="invalid literal"):
        call_in_worker(pool, int, "x")
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count


def test_reused_worker_follows_the_working_directory(tmp_path, monkeypatch):
    pool = start_worker_pool(2)
    call_in_worker(pool, int, 0)
    monkeypatch.chdir(tmp_path)
    assert call_in_worker(pool, Path.resolve, Path()) == tmp_path.resolve()
