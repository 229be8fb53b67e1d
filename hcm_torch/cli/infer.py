"""The entry point of `infer.py` and `hcm-infer`."""

import sys
from functools import partial

from hcm_torch.cli.command import Command, run_command
from hcm_torch.cli.config import load_dataset_presets
from hcm_torch.runs.exit_status import run_and_exit
from hcm_torch.runs.inference import list_inference_inputs, run_inference


def run_infer_command(arguments: list[str]) -> int:
    presets = load_dataset_presets()
    command = Command("infer", partial(run_inference, presets=presets), partial(list_inference_inputs, presets=presets))
    return run_command(command, arguments)


def main() -> None:
    run_and_exit(lambda: run_infer_command(sys.argv[1:]))
