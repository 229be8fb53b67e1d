"""Encoding each result's files and row, committing them in order, and finding where an interrupted run stopped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hcm_torch.data.registry import Sample
from hcm_torch.export.cutouts import write_crops, write_cutouts
from hcm_torch.export.jsonl import make_row
from hcm_torch.export.masks import write_masks
from hcm_torch.files import StagedFile, stage_writes
from hcm_torch.ops.workers import (
    IMAGES_PER_WORKER_TASK,
    MIN_IMAGES_FOR_WORKERS,
    call_in_worker,
    start_worker_pool,
    supports_shared_calls,
)
from hcm_torch.results import Result
from hcm_torch.runs.config import ExportSettings
from hcm_torch.runs.jsonl_io import append_lines, encode_lines, read_complete_lines, truncate_lines
from hcm_torch.runs.output_directory import OutputDirectory, make_resume_error
from hcm_torch.runs.run_identity import DIGESTS_FILE, compute_sample_digests
from hcm_torch.runs.scoring import score_sample

RESULTS_FILE = "results.jsonl"
MASK_DIRECTORIES = ("masks", "instances")
MAX_WRITER_THREADS = 8  # Each holds a few copies of an image-sized mask.


class ImageTask(NamedTuple):
    sample: Sample
    mask_name: str  # relative to masks/ and instances/


@dataclass(frozen=True)
class WriterSettings:
    output_directory: Path
    staging_directory: Path
    export: ExportSettings


@dataclass(frozen=True)
class StagedResult:
    """The encoded outputs of one image, ready to be committed."""

    files: list[StagedFile]
    row_line: bytes  # for RESULTS_FILE
    digest_line: bytes  # for DIGESTS_FILE


def stage_result(settings: WriterSettings, item: tuple[Result, ImageTask]) -> StagedResult:
    """Encode one result into the staging directory.

    The arguments and the return value are picklable and no state is shared, so it can run in any thread or process.
    """
    result, (sample, mask_name) = item
    with stage_writes(settings.staging_directory) as staged_files:
        write_masks(result, settings.output_directory, mask_name)
        if settings.export.cutouts:
            write_cutouts(result, sample.path, settings.output_directory, mask_name)
        if settings.export.crops:
            write_crops(result, sample.path, settings.output_directory, mask_name)
    row = make_row(result, sample.name, f"masks/{mask_name}") | score_sample(result, sample)
    return StagedResult(staged_files, encode_lines([row]), encode_lines([compute_sample_digests(sample)]))


def _stage_chunk(settings: WriterSettings, items: list[tuple[Result, ImageTask]]) -> list[StagedResult]:
    return [stage_result(settings, item) for item in items]


def stage_results(
    results: Iterable[Result], tasks: Sequence[ImageTask], settings: WriterSettings, use_processes: bool = False
) -> Iterator[StagedResult]:
    """Yield `stage_result` of each result in order, computed on threads or, if `use_processes`, in worker processes.

    Threads keep up with detection on the CPU. With a GPU, they would hold the GIL that its launches need.
    """
    import torch

    from hcm_torch.ops.prefetch import map_with_prefetch, split_into_chunks

    thread_count = torch.get_num_threads()
    items = zip(results, tasks, strict=True)
    use_processes = use_processes and len(tasks) >= MIN_IMAGES_FOR_WORKERS and supports_shared_calls()
    if pool := start_worker_pool(thread_count if use_processes else 0):
        stage_chunk = partial(call_in_worker, pool, partial(_stage_chunk, settings))
        chunks = split_into_chunks(items, IMAGES_PER_WORKER_TASK)
        yield from chain.from_iterable(map_with_prefetch(stage_chunk, chunks, thread_count, thread_count))
    else:
        worker_count = min(thread_count, MAX_WRITER_THREADS)
        yield from map_with_prefetch(partial(stage_result, settings), items, worker_count, 2 * worker_count)


def commit_result(directory: OutputDirectory, result: StagedResult) -> None:
    """The row is appended last, so that a row implies its files and its digests."""
    directory.commit_files(result.files)
    append_lines(directory.path / DIGESTS_FILE, result.digest_line)
    append_lines(directory.path / RESULTS_FILE, result.row_line)


def restore_progress(directory: OutputDirectory, tasks: Sequence[ImageTask]) -> int:
    """Return how many leading `tasks` are complete, and truncate or create the row and digest files to match.

    Raises HcmError if the image or the ground truth of a complete task has changed.
    """
    completed_count = 0
    row_lines = read_complete_lines(directory.path / RESULTS_FILE)
    digest_lines = read_complete_lines(directory.path / DIGESTS_FILE)
    for task, row_line, digest_line in zip(tasks, row_lines, digest_lines, strict=False):
        try:
            row = json.loads(row_line)
            recorded_digests = json.loads(digest_line)
        except ValueError:
            break
        masks = [directory.path / kind / task.mask_name for kind in MASK_DIRECTORIES if row["mask"]]
        if row["image"] != task.sample.name or not all(mask.is_file() and mask.stat().st_size for mask in masks):
            break
        digests = compute_sample_digests(task.sample)
        if digests["image"] != recorded_digests["image"]:
            raise make_resume_error(directory.path, f"the content of the image {task.sample.path} has changed")
        if digests["ground_truth"] != recorded_digests["ground_truth"]:
            raise make_resume_error(directory.path, f"the ground truth (data.masks) of {task.sample.name} has changed")
        completed_count += 1
    for name in (DIGESTS_FILE, RESULTS_FILE):
        if directory.contains_output(name):
            truncate_lines(directory.path / name, completed_count)
        else:
            directory.write_lines(name, [])
    return completed_count
