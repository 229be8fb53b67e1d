from collections import Counter
from itertools import chain
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hcm_torch.runs.resources import (
    Gpu,
    acquire_allocation,
    allocate_all_gpus,
    allocate_local_jobs,
    divide_resources,
    list_gpu_slots,
    list_visible_gpus,
)


@pytest.fixture
def two_gpus(monkeypatch):
    """An 80 GiB and a 6 GiB GPU on a machine with 16 cores."""
    properties = [SimpleNamespace(total_memory=size << 30) for size in (80, 6)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_properties", properties.__getitem__)
    monkeypatch.setattr("loky.cpu_count", lambda: 16)
    return list_visible_gpus()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 20), st.integers(1, 64), st.integers(0, 8), st.integers(1, 4))
def test_allocations_use_each_core_once_and_balance_the_gpus(job_count, core_count, gpu_count, jobs_per_gpu):
    gpus = [Gpu(f"GPU-{index}", 1) for index in range(gpu_count)]
    allocations = divide_resources(job_count, core_count, range(core_count), list_gpu_slots(gpus, jobs_per_gpu))
    assert 0 < len({allocation.slot_name for allocation in allocations}) == len(allocations) <= job_count
    assert all(allocation.thread_count == len(allocation.cores) > 0 for allocation in allocations)
    assert sorted(chain(*(allocation.cores for allocation in allocations))) == list(range(core_count))
    counts = Counter(allocation.environment.get("CUDA_VISIBLE_DEVICES") for allocation in allocations)
    loads = [counts[gpu.name] for gpu in gpus] or [0]
    assert max(loads) <= jobs_per_gpu and max(loads) - min(loads) <= 1


@pytest.mark.parametrize(
    ("device", "jobs_per_gpu", "expected"),
    [("auto", None, {"5": 10, "0": 1}), ("cuda", 2, {"5": 2, "0": 2}), ("cuda:1", 3, {"0": 3}), ("cpu", 2, {None: 16})],
)
def test_jobs_share_gpus_by_memory_or_by_setting(two_gpus, device, jobs_per_gpu, expected):
    allocations = allocate_local_jobs(100, device, two_gpus, jobs_per_gpu)
    assert Counter(allocation.gpu for allocation in allocations) == expected


def test_all_devices_are_one_allocation_per_gpu(two_gpus):
    assert [(item.gpu, item.device, item.thread_count) for item in allocate_all_gpus()] == [
        ("5", "cuda", 8),
        ("0", "cuda", 8),
    ]


def test_job_acquires_a_free_allocation_and_prefers_its_last_one(two_gpus, tmp_path):
    allocations = allocate_local_jobs(3, "auto", two_gpus, None)
    with acquire_allocation(allocations, tmp_path) as first:
        for preferred, expected in ((first, allocations[1]), (allocations[2], allocations[2])):
            with acquire_allocation(allocations, tmp_path, preferred) as second:
                assert second == expected
