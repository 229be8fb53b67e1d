"""A sweep's output directory, and the table and plot that summarize its jobs."""

import csv
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hcm_torch.errors import HcmError
from hcm_torch.export.csv_export import escape_formula
from hcm_torch.files import RUN_MARKER, write_atomically
from hcm_torch.runs.config import RunConfig
from hcm_torch.runs.console import print_table
from hcm_torch.runs.exit_status import SUCCESS, UNREADABLE_INPUTS
from hcm_torch.runs.input_protection import RunInput
from hcm_torch.runs.manifest import LOG_DIRECTORY, RunHeader
from hcm_torch.runs.output_directory import OutputDirectory, lock_output_directory, remove_run
from hcm_torch.runs.sweep_job import WORKER_CACHE, JobResult, JobScheduling, read_job_results

LAUNCHER_CONFIG_FILE = "multirun.yaml"  # written by the launcher
SUBMITIT_DIRECTORY = ".submitit"  # has a subdirectory for each submitted job, named by its Slurm id
TABLE_FILES = ("sweep.csv", "sweep.png", "sweep.svg")


def run_sweep(
    config: RunConfig,
    identity: dict[str, Any],
    scheduling: JobScheduling,
    list_inputs: Callable[[], Iterable[RunInput]],
    launch_jobs: Callable[[Path], None],
) -> int:
    """Call `launch_jobs` on the locked directory `config.out`, tabulate the jobs, and return the exit status.

    `list_inputs` yields the inputs of all jobs. Raises HcmError if a job failed.
    """
    header = RunHeader("sweep", identity)
    planned_names = [LAUNCHER_CONFIG_FILE, *TABLE_FILES, *_find_job_like_files(Path(config.out).expanduser())]
    # Only an overwrite deletes across jobs; otherwise each job protects its inputs in its own directory.
    list_endangered_inputs = list_inputs if config.overwrite else tuple
    with lock_output_directory(
        config.out, header, planned_names, list_endangered_inputs, config.overwrite, config.resume
    ) as directory:
        directory.start_run(header)
        directory.record_names([LAUNCHER_CONFIG_FILE])
        earlier_job_ids = _list_slurm_job_ids(directory.path)
        try:
            launch_jobs(directory.path)
        except KeyboardInterrupt:
            if scheduling.mode == "slurm" and (job_ids := _list_slurm_job_ids(directory.path) - earlier_job_ids):
                subprocess.run(["scancel", *sorted(job_ids)], check=False)
            raise
        finally:
            WORKER_CACHE.close()
            if results := read_job_results(directory.path):
                _write_table(results, directory)
            elif not _list_slurm_job_ids(directory.path):  # The launcher rejected the arguments.
                remove_run(directory.path)
    if failures := [result for result in results if result.error]:
        raise HcmError(f"{len(failures)} of {len(results)} jobs failed; job {failures[0].index}: {failures[0].error}")
    return max((result.status for result in results), default=SUCCESS)


def _find_job_like_files(directory: Path) -> list[str]:
    """Return the existing logs and manifests that a job would take for its own."""
    logs = [path for path in (directory / LOG_DIRECTORY).glob("*") if re.fullmatch(r"\d+\.(log|json)", path.name)]
    manifests = [path for path in directory.glob(f"*/{RUN_MARKER}") if path.parent.name.isdecimal()]
    return [path.relative_to(directory).as_posix() for path in logs + manifests]


def _list_slurm_job_ids(directory: Path) -> set[str]:
    return {path.name for path in (directory / SUBMITIT_DIRECTORY).glob("*") if re.fullmatch(r"\d+(_\d+)?", path.name)}


def _write_table(results: Sequence[JobResult], directory: OutputDirectory) -> None:
    from hcm_torch.visualization.sweep import write_sweep_plot

    common_overrides = set.intersection(*(set(result.overrides) for result in results)) if len(results) > 1 else set()
    rows: list[dict[str, Any]] = [
        {
            "folder": result.index,
            "job": " ".join(override for override in result.overrides if override not in common_overrides),
            **{key: getattr(result, key) for key in ("iou", "accuracy", "seconds", "status", "error")},
            "training_score": int(result.is_training_score),
        }
        for result in results
    ]
    labeled_rows = [row | {"job": row["job"] + " (training score)" * row["training_score"]} for row in rows]
    with directory.commit_writes():
        _write_csv(rows, directory.path / "sweep.csv")
        write_sweep_plot(labeled_rows, directory.path)
    print_table(("Directory", "Job", "IoU", "Accuracy", "Time", "Status"), map(_format_row, labeled_rows), "><>>><")
    print(f"Wrote sweep.csv and sweep.png to {directory.path}")


def _write_csv(rows: Sequence[dict[str, Any]], path: Path) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row.values())


def _format_row(row: dict[str, Any]) -> list[str]:
    scores = ["" if row[key] is None else f"{row[key]:.1%}" for key in ("iou", "accuracy")]
    seconds = "" if row["seconds"] is None else f"{row['seconds']:.0f} s"
    status = "finished, with unreadable files" if row["status"] == UNREADABLE_INPUTS else "finished"
    return [str(row["folder"]), row["job"], *scores, seconds, f"failed: {row['error']}" if row["error"] else status]
