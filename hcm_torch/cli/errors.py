"""Hydra's and OmegaConf's exceptions as one-line HcmErrors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from hcm_torch.errors import HcmError
from hcm_torch.runs.config import ExportSettings


@contextmanager
def convert_config_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise HcmError(_format_config_error(error)) from error


def format_unknown_export(key: str) -> str:
    keys = [(f"export.{definition.name}", definition.type is bool) for definition in fields(ExportSettings)]
    formats = ", ".join(name for name, is_format in keys if is_format)
    options = ", ".join(name for name, is_format in keys if not is_format)
    return f"unknown key {key}; the exports, each enabled with =true, are {formats}; their options are {options}"


def _format_config_error(error: HydraException | OmegaConfBaseException) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} does not exist; choose from {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot parse the argument {error.override}; see --help"
    if isinstance(error, ConfigKeyError):
        if str(error.full_key).startswith("export."):
            return format_unknown_export(str(error.full_key))
        return f"unknown key {error.full_key}; --cfg job lists the keys"
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {str(error).splitlines()[0]}"
    message = str(error).partition("Config search path:")[0]
    if isinstance(error.__cause__, OmegaConfBaseException):
        message += ": " + str(error.__cause__).splitlines()[0]
    return message
