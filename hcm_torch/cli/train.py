"""The entry point of `train.py` and `hcm-train`."""

import sys

from hcm_torch.cli.command import Command, run_command
from hcm_torch.runs.exit_status import run_and_exit
from hcm_torch.runs.training import list_training_inputs, run_training


def run_train_command(arguments: list[str]) -> int:
    return run_command(Command("train", run_training, list_training_inputs), arguments)


def main() -> None:
    run_and_exit(lambda: run_train_command(sys.argv[1:]))
