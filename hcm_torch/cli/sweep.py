"""Translating a multirun command line and Hydra's launcher configuration for `runs.sweep`."""

import argparse
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from hcm_torch.cli.arguments import SWEEP_FLAGS, get_key
from hcm_torch.cli.config import (
    CONFIG_DIRECTORY,
    HYDRA_VERSION,
    compose_config,
    convert_config,
    quote_text,
    register_schemas,
)
from hcm_torch.cli.errors import convert_config_errors
from hcm_torch.cli.hydra_main import call_hydra_main
from hcm_torch.errors import HcmError
from hcm_torch.runs.config import RunConfig, TrainConfig
from hcm_torch.runs.input_protection import RunInput
from hcm_torch.runs.resources import list_visible_gpus
from hcm_torch.runs.sweep import run_sweep
from hcm_torch.runs.sweep_job import JobRunner, JobScheduling

SWEEP_KEYS = ("out", "overwrite", "resume")  # These apply to the sweep's directory, not to its jobs.
INPUT_KEYS = {"ckpt", "landmarks", "data", "data.name", "data.root", "data.masks", "evidence", "evidence.backbone"}


@dataclass(frozen=True)
class SweepArguments:
    """A multirun command line, split by role."""

    command: str
    config_name: str
    config_directory: str | None
    flags: list[str]
    overrides: list[str]

    @classmethod
    def from_arguments(cls, command: str, arguments: list[str]) -> "SweepArguments":
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--config-name", "-cn", default=command)
        parser.add_argument("--config-dir", "-cd")
        options, others = parser.parse_known_args([argument for argument in arguments if argument not in SWEEP_FLAGS])
        flags = ["--multirun", f"--config-name={options.config_name}"]
        flags += [f"--config-dir={options.config_dir}"] if options.config_dir else []
        flags += [argument for argument in others if argument.startswith("-")]
        overrides = [argument for argument in others if not argument.startswith("-")]
        return cls(command, options.config_name, options.config_dir, flags, overrides)

    def compose_point(self, overrides: Iterable[str]) -> DictConfig:
        return compose_config(self.config_name, list(overrides), self.config_directory)


@dataclass(frozen=True)
class HydraJob:
    """The function that Hydra's launchers call for each point."""

    command: str
    runner: JobRunner

    def __call__(self, composed: DictConfig) -> float:
        """Return the job's IoU, or 0 if it has none, as the objective of optimizing sweepers."""
        hydra_config = HydraConfig.get()
        get_config = partial(convert_config, self.command, composed)
        return self.runner.run_job(hydra_config.job.num, list(hydra_config.overrides.task), get_config).iou or 0.0


def launch_sweep(
    command: str,
    task: Callable[[Any], int],
    list_inputs: Callable[[Any], Iterable[RunInput]],
    arguments: list[str],
) -> int:
    """Run `task` for each point of the sweep `arguments`, and return the exit status."""
    register_schemas(command)
    sweep = SweepArguments.from_arguments(command, arguments)
    fixed_overrides, swept_overrides = _split_overrides(sweep.overrides)
    composed = sweep.compose_point(fixed_overrides)
    config = convert_config(command, composed)
    RunConfig.validate_values(config)  # Each job validates the other keys, which may be swept.
    parameters = composed.hydra.sweeper.get("params") or {}
    swept_overrides += _parse_overrides([f"{key}={value}" for key, value in parameters.items()])
    scheduling = _get_scheduling(composed.hydra, config, swept_overrides)

    job_overrides = [override for override in sweep.overrides if get_key(override) not in SWEEP_KEYS]
    identity_overrides = [
        override for override in job_overrides if not override.lstrip("+~").startswith(("hydra", "jobs_per_gpu="))
    ]
    if composed.hydra.launcher._target_.endswith("JoblibLauncher"):
        # With one launcher process per allocation, each keeps its worker from job to job.
        job_overrides.append(f"hydra.launcher.n_jobs={len(scheduling.list_allocations(config))}")
    working_directory = Path.cwd()

    def launch_jobs(directory: Path) -> None:
        job = HydraJob(command, JobRunner(task, directory, working_directory, scheduling))
        call_hydra_main(command, job, [*sweep.flags, *job_overrides, f"hydra.sweep.dir={quote_text(str(directory))}"])

    def list_job_inputs() -> Iterator[RunInput]:
        choices = [_list_choices(override) for override in swept_overrides if override.key_or_group in INPUT_KEYS]
        for point in product(*choices):
            point_config = convert_config(command, sweep.compose_point([*fixed_overrides, *point]))
            if isinstance(point_config, TrainConfig):
                point_config = replace(point_config, evaluate=True)
            yield from list_inputs(point_config)

    return run_sweep(
        config, {"command": command, "arguments": identity_overrides}, scheduling, list_job_inputs, launch_jobs
    )


def _parse_overrides(overrides: list[str]) -> list[Override]:
    with convert_config_errors(), hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base=HYDRA_VERSION):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())  # The loader expands glob().
        return parser.parse_overrides(overrides)


def _split_overrides(overrides: list[str]) -> tuple[list[str], list[Override]]:
    """Return the overrides that have one value, and the parsed sweeps."""
    fixed_overrides = []
    swept_overrides = []
    for text, override in zip(overrides, _parse_overrides(overrides), strict=True):
        if not override.is_sweep_override():
            fixed_overrides.append(text)
        elif override.key_or_group in SWEEP_KEYS:
            raise HcmError(f"{text} is invalid: {override.key_or_group} applies to the whole sweep and takes one value")
        else:
            swept_overrides.append(override)
    return fixed_overrides, swept_overrides


def _list_choices(override: Override) -> list[str]:
    values = override.sweep_string_iterator() if override.is_sweep_override() else [override.get_value_element_as_str()]
    return [f"{override.get_key_element()}={value}" for value in values]


def _get_scheduling(hydra_config: DictConfig, config: RunConfig, swept_overrides: list[Override]) -> JobScheduling:
    launcher = hydra_config.launcher
    if launcher._target_.endswith("BasicLauncher"):
        return JobScheduling("sequential")
    if launcher._target_.endswith("SlurmLauncher"):
        return JobScheduling("slurm", requires_gpu=bool(launcher.gpus_per_node))
    limits = [launcher.get("n_jobs")]
    if hydra_config.sweeper._target_.endswith("BasicSweeper"):
        grid_overrides = [override for override in swept_overrides if not override.is_interval_sweep()]
        limits.append(math.prod(len(_list_choices(override)) for override in grid_overrides))
    max_concurrent_jobs = min((limit for limit in limits if limit and limit > 0), default=sys.maxsize)
    return JobScheduling("local", max_concurrent_jobs, () if config.device == "cpu" else tuple(list_visible_gpus()))
