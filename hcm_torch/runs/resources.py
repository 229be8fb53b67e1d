"""Dividing a machine's cores and GPUs among concurrent processes."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hcm_torch.errors import HcmError

GPU_BYTES_PER_JOB = 8 << 30  # A job's tensors and CUDA context take a few GB; the rest is headroom.
LOCK_RETRY_SECONDS = 0.2
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Gpu:
    name: str  # as in CUDA_VISIBLE_DEVICES
    memory_bytes: int


@dataclass(frozen=True)
class ResourceAllocation:
    """The resources of one process. The default places no restriction."""

    thread_count: int | None = None
    cores: tuple[int, ...] = ()  # CPU affinity, on systems that support it
    gpu: str | None = None  # as in CUDA_VISIBLE_DEVICES
    slot_name: str = ""  # identifies the allocation among the jobs of a sweep

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    @property
    def environment(self) -> dict[str, str]:
        variables = dict.fromkeys(THREAD_COUNT_VARIABLES, str(self.thread_count)) if self.thread_count else {}
        return variables | ({"CUDA_VISIBLE_DEVICES": self.gpu} if self.gpu else {})


def list_visible_gpus() -> list[Gpu]:
    import torch

    gpu_count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:gpu_count] if visible else list(map(str, range(gpu_count)))
    return [Gpu(name.strip(), torch.cuda.get_device_properties(index).total_memory) for index, name in enumerate(names)]


def list_gpu_slots(gpus: Sequence[Gpu], jobs_per_gpu: int | None) -> list[tuple[str, int]]:
    """Return (GPU name, slot index) pairs, in an order that gives every GPU a job before any gets another.

    If `jobs_per_gpu` is None, a GPU has one slot per GPU_BYTES_PER_JOB of its memory, and at least one.
    """
    slots = [
        (gpu.name, index)
        for gpu in gpus
        for index in range(jobs_per_gpu or max(1, gpu.memory_bytes // GPU_BYTES_PER_JOB))
    ]
    return sorted(slots, key=lambda slot: slot[1])


def divide_resources(
    job_count: int, core_count: int, cores: Sequence[int], gpu_slots: Sequence[tuple[str, int]]
) -> list[ResourceAllocation]:
    """Return min(`job_count`, `core_count`, number of `gpu_slots` if any) allocations with disjoint `cores`.

    A CPU quota can make `core_count` smaller than the number of `cores`.
    """
    count = min(job_count, core_count, len(gpu_slots) or job_count)
    return [
        ResourceAllocation(
            thread_count=len(range(index, core_count, count)),
            cores=tuple(cores[index::count]),
            gpu=gpu_slots[index][0] if gpu_slots else None,
            slot_name="gpu-{}-{}".format(*gpu_slots[index]) if gpu_slots else f"cpu-{index}",
        )
        for index in range(count)
    ]


def allocate_local_jobs(
    job_count: int, device: str, gpus: Sequence[Gpu], jobs_per_gpu: int | None
) -> list[ResourceAllocation]:
    """Return the allocations of this machine for up to `job_count` concurrent jobs on `device`."""
    import loky

    device_type, _, device_index = device.partition(":")
    if device_type == "cpu":
        gpus = []
    elif device_index:
        gpus = gpus[int(device_index) : int(device_index) + 1]
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return divide_resources(job_count, loky.cpu_count(), cores, list_gpu_slots(gpus, jobs_per_gpu))


def allocate_all_gpus() -> list[ResourceAllocation]:
    """Return one allocation per visible GPU, as long as there is a core for each."""
    gpus = list_visible_gpus()
    if not gpus:
        raise HcmError("device=all needs a CUDA device, and none is visible; use device=cpu or device=auto")
    return allocate_local_jobs(len(gpus), "cuda", gpus, jobs_per_gpu=1)


def allocate_slurm_job() -> ResourceAllocation:
    """Slurm selects the GPU and the cores, but not every cluster hides the other cores."""
    return ResourceAllocation(thread_count=int(os.environ.get("SLURM_CPUS_PER_TASK", "1")))


@contextmanager
def acquire_allocation(
    allocations: Sequence[ResourceAllocation], lock_directory: Path, preferred: ResourceAllocation | None = None
) -> Iterator[ResourceAllocation]:
    """Wait for one of `allocations` that no other job holds, trying `preferred` first.

    Launchers reuse their processes in no fixed order, so job indices cannot assign the allocations.
    """
    while True:
        for allocation in sorted(allocations, key=lambda candidate: candidate != preferred):
            lock = FileLock(lock_directory / f".{allocation.slot_name.replace('/', '-')}.lock", blocking=False)
            with suppress(Timeout):
                lock.acquire()
            if lock.is_locked:
                try:
                    yield allocation
                finally:
                    lock.release()
                return
        time.sleep(LOCK_RETRY_SECONDS)
