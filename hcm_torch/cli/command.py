"""Dispatching a command line to a run, a sweep, or one of Hydra's own flags."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hcm_torch.cli.arguments import has_flags, is_sweep, prepare_arguments
from hcm_torch.cli.config import compose_config, convert_config, register_schemas
from hcm_torch.cli.hydra_main import call_hydra_main
from hcm_torch.cli.sweep import launch_sweep
from hcm_torch.runs.input_protection import RunInput
from hcm_torch.runs.processes import run_in_process_group
from hcm_torch.runs.startup import retain_freed_memory

INFORMATION_FLAGS = {"-h", "--help", "--hydra-help", "--version", "-c", "--cfg", "-i", "--info"}


@dataclass(frozen=True)
class Command:
    """Both functions take the command's config, and must be picklable for sweeps."""

    name: str  # train or infer
    run: Callable[[Any], int]  # returns the exit status
    list_inputs: Callable[[Any], Iterable[RunInput]]


def run_command(command: Command, arguments: list[str]) -> int:
    """Run `command` as `arguments` specify, and return the exit status."""
    retain_freed_memory()
    register_schemas(command.name)
    arguments = prepare_arguments(command.name, arguments)
    if is_sweep(arguments) and INFORMATION_FLAGS.isdisjoint(argument.partition("=")[0] for argument in arguments):
        # Launchers start processes that would survive this one, so the sweep gets a process group of its own.
        return run_in_process_group(partial(launch_sweep, command.name, command.run, command.list_inputs, arguments))
    if not has_flags(arguments):
        return command.run(convert_config(command.name, compose_config(command.name, arguments)))
    statuses = []

    def run_task(composed: Any) -> None:
        statuses.append(command.run(convert_config(command.name, composed)))

    call_hydra_main(command.name, run_task, arguments)
    return max(statuses, default=0)
