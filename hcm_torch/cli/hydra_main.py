"""Calling `hydra.main`, which implements Hydra's flags and launchers."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from omegaconf import DictConfig

from hcm_torch.cli.config import CONFIG_DIRECTORY, HYDRA_VERSION
from hcm_torch.cli.errors import convert_config_errors


def call_hydra_main(command: str, function: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    """Run `function` under `hydra.main`, which reads `arguments` from `sys.argv`."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them.
    # argparse does not accept a flag between two overrides.
    sys.argv[1:] = sorted(arguments, key=lambda argument: argument not in ("-m", "--multirun"))
    with convert_config_errors(), _allow_lazy_help():
        hydra.main(str(CONFIG_DIRECTORY), command, version_base=HYDRA_VERSION)(function)()


@contextmanager
def _allow_lazy_help() -> Iterator[None]:
    """Disable the help-string check of Python 3.14's argparse, which fails on Hydra 1.3's `LazyCompletionHelp`."""
    parser_class: Any = argparse.ArgumentParser
    if not hasattr(parser_class, "_check_help"):
        yield
        return
    original = parser_class._check_help
    parser_class._check_help = lambda parser, action: None
    try:
        yield
    finally:
        parser_class._check_help = original
