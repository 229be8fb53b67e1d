"""One job of a sweep. It runs in a worker process, so that a crash or a kill is only a row in the sweep's table."""

import atexit
import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hcm_torch.files import write_atomically
from hcm_torch.runs.config import RunConfig, TrainConfig
from hcm_torch.runs.exit_status import FAILURE, format_error, report_error
from hcm_torch.runs.jsonl_io import read_json_object
from hcm_torch.runs.manifest import LOG_DIRECTORY, find_job_indices, read_manifest
from hcm_torch.runs.processes import ProcessDiedError, WorkerProcess
from hcm_torch.runs.resources import (
    Gpu,
    ResourceAllocation,
    acquire_allocation,
    allocate_local_jobs,
    allocate_slurm_job,
)


@dataclass(frozen=True)
class JobResult:
    """A row of the sweep's table, stored as logs/INDEX.json."""

    index: int
    overrides: list[str]
    status: int = FAILURE
    error: str | None = "did not finish"
    iou: float | None = None
    accuracy: float | None = None
    is_training_score: bool = False
    seconds: float | None = None

    def save(self, sweep_directory: Path) -> None:
        with write_atomically(sweep_directory / LOG_DIRECTORY / f"{self.index}.json") as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self)), encoding="ascii")


def read_job_results(sweep_directory: Path) -> list[JobResult]:
    paths = [sweep_directory / LOG_DIRECTORY / f"{index}.json" for index in find_job_indices(sweep_directory)]
    return [JobResult(**read_json_object(path)) for path in paths]


@dataclass(frozen=True)
class JobScheduling:
    """How the launcher runs jobs: one at a time, concurrently on this machine, or on Slurm nodes."""

    mode: Literal["sequential", "local", "slurm"]
    max_concurrent_jobs: int = sys.maxsize  # local
    gpus: tuple[Gpu, ...] = ()  # local
    requires_gpu: bool = False  # slurm

    def list_allocations(self, config: RunConfig) -> list[ResourceAllocation]:
        return allocate_local_jobs(self.max_concurrent_jobs, config.device, self.gpus, config.jobs_per_gpu)


class _WorkerCache:
    """Keeps the last job's worker, so that the next job pays for no imports and no CUDA initialization."""

    def __init__(self) -> None:
        self.worker: WorkerProcess | None = None
        atexit.register(self.close)

    def get_worker(self, allocation: ResourceAllocation, working_directory: Path) -> WorkerProcess:
        if self.worker is None or self.worker.allocation != allocation or not self.worker.is_running:
            self.close()
            self.worker = WorkerProcess(allocation, working_directory)
        return self.worker

    def close(self) -> None:
        if self.worker:
            self.worker.close()
            self.worker = None


WORKER_CACHE = _WorkerCache()  # one per launcher process


@dataclass(frozen=True)
class JobRunner:
    """Runs the jobs of one sweep. Launchers pickle it, and call it in their own processes."""

    task: Callable[[Any], int]  # takes a job's config, and returns its exit status
    sweep_directory: Path
    working_directory: Path  # against which the jobs' relative paths are resolved
    scheduling: JobScheduling

    def run_job(self, index: int, overrides: list[str], get_config: Callable[[], RunConfig]) -> JobResult:
        """Run one job and save its result. An error, also from `get_config`, is recorded and not raised."""
        result = JobResult(index, overrides)
        result.save(self.sweep_directory)
        try:
            result = self._run_in_worker(self._adapt_config(get_config(), index), result)
        except ProcessDiedError as error:
            result = replace(result, status=error.status or FAILURE, error=format_error(error))
        except Exception as error:
            result = replace(result, error=format_error(error))
        result.save(self.sweep_directory)
        print(f"Job {index} " + (f"failed: {result.error}" if result.error else "finished"), flush=True)
        return result

    def _adapt_config(self, config: RunConfig, index: int) -> RunConfig:
        # The sweep has already applied `overwrite`, so files in the job's directory are from the same job.
        config = replace(config, out=str(self.sweep_directory / str(index)), overwrite=False, resume=True)
        config.validate_values()
        if isinstance(config, TrainConfig) and config.evaluate is None:
            config = replace(config, evaluate=config.data.name != "folder" or config.data.masks is not None)
        if config.device == "auto" and self.scheduling.requires_gpu:
            config = replace(config, device="cuda")  # A node with a broken GPU must fail, not fall back to the CPU.
        return config

    def _acquire_resources(self, config: RunConfig) -> AbstractContextManager[ResourceAllocation]:
        if self.scheduling.mode == "sequential":
            return nullcontext(ResourceAllocation())
        if self.scheduling.mode == "slurm":
            return nullcontext(allocate_slurm_job())
        preferred = WORKER_CACHE.worker.allocation if WORKER_CACHE.worker else None
        allocations = self.scheduling.list_allocations(config)
        return acquire_allocation(allocations, self.sweep_directory / LOG_DIRECTORY, preferred)

    def _run_in_worker(self, config: RunConfig, result: JobResult) -> JobResult:
        log_path = self.sweep_directory / LOG_DIRECTORY / f"{result.index}.log"
        with self._acquire_resources(config) as allocation:
            if allocation.gpu:
                config = replace(config, device=allocation.device)
            start_time = time.perf_counter()
            try:
                worker = WORKER_CACHE.get_worker(allocation, self.working_directory)
                (status,) = worker.stream_items(partial(_run_task, self.task, config, log_path))
            except BaseException:
                WORKER_CACHE.close()  # This stops an interrupted job, and a failed one may have corrupted CUDA's state.
                raise
        manifest = read_manifest(Path(config.out))
        has_metrics = manifest is not None and "metrics.json" in manifest.names
        metrics = read_json_object(Path(config.out, "metrics.json")) if has_metrics else {}
        return replace(
            result,
            status=status,
            error=None,
            iou=metrics.get("iou"),
            accuracy=metrics.get("accuracy"),
            is_training_score=bool(metrics.get("training_images")),
            seconds=time.perf_counter() - start_time,
        )


def _run_task(task: Callable[[Any], int], config: RunConfig, log_path: Path) -> Iterator[int]:
    """In the worker, yield the exit status of `task`, with standard output and error appended to `log_path`."""
    with log_path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
    try:
        status = task(config)
    except Exception as error:
        report_error(error)
        raise
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()  # Other jobs share the GPU.
    yield status
