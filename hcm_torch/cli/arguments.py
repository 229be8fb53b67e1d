"""Converting the command line, as users type it, to valid input for Hydra's override parser."""

import difflib
import os
from dataclasses import asdict

from hcm_torch.cli.config import SCHEMAS, quote_text
from hcm_torch.cli.errors import format_unknown_export
from hcm_torch.errors import HcmError
from hcm_torch.runs.run_identity import flatten_config

# In these values Hydra would reject , = [ ( ' ~ # & and non-ASCII characters, and parse `1e3` as a number.
TEXT_KEYS = {"out", "ckpt", "data.root", "data.masks", "data.category", "data.url", "evidence.backbone"}
LIST_KEYS = {"landmarks", "classes"}  # also text; a comma separates their items
CONFIG_GROUPS = {"train": {"data", "learn", "evidence"}, "infer": {"data"}}
SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}


def is_sweep(arguments: list[str]) -> bool:
    return not SWEEP_FLAGS.isdisjoint(arguments)


def has_flags(arguments: list[str]) -> bool:
    return any(argument.startswith("-") for argument in arguments)


def get_key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")


def prepare_arguments(command: str, arguments: list[str]) -> list[str]:
    """Check the keys and quote the paths. For training, `data.root` without a data set implies `data=folder`."""
    valid_keys = _list_keys(command)
    prepared = []
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator and not has_flags(arguments) and not key.startswith("~"):
            raise HcmError(f"{argument!r} is not KEY=VALUE; a path with spaces needs the shell's quotes. See --help")
        if key in ("hydra.run.dir", "hydra.sweep.dir"):
            argument = f"out={value}"  # Not quoted, because Hydra's users expect interpolations here.
        elif separator and not key.startswith(("-", "+", "~", "hydra")) and key not in valid_keys:
            raise HcmError(_format_unknown_key(command, key, valid_keys))
        elif separator and get_key(key) in TEXT_KEYS | LIST_KEYS and value != "null":
            argument = f"{key}={_quote_value(get_key(key), value, is_sweep(arguments))}"
        prepared.append(argument)
    keys = list(map(get_key, arguments))
    if command == "train" and "data.root" in keys and {"data", "data.name", "--config-name", "-cn"}.isdisjoint(keys):
        prepared.insert(keys.index("data.root"), "data=folder")
    return prepared


def _quote_value(key: str, value: str, is_sweep_value: bool) -> str:
    """A comma separates the items of a list, or the points of a sweep, unless the whole `value` is an existing path."""
    if not value:
        raise HcmError(f"{key}= has no value")
    exists = key != "classes" and os.path.exists(os.path.expanduser(value))
    if not exists and value[0] in "'\"" and value[-1] == value[0]:  # The user has quoted it for Hydra.
        return f"[{value}]" if key in LIST_KEYS else value
    is_list = key in LIST_KEYS and not exists and value[0] + value[-1] == "[]"
    if is_list:
        items = [item.strip(" '\"") for item in value[1:-1].split(",")]
    elif not exists and (key in LIST_KEYS or (is_sweep_value and key != "out")):
        items = value.split(",")
    else:
        items = [value]
    quoted_items = [_quote_item(key, item) for item in items if item]
    if key not in LIST_KEYS:
        return ",".join(quoted_items)
    if is_sweep_value and not is_list and key != "classes":
        return ",".join(f"[{item}]" for item in quoted_items)
    return f"[{','.join(quoted_items)}]"


def _quote_item(key: str, item: str) -> str:
    if key == "classes":
        return item if item == "null" else quote_text(item)
    return quote_text(os.path.expanduser(item))


def _list_keys(command: str) -> set[str]:
    return CONFIG_GROUPS[command] | set(flatten_config(asdict(SCHEMAS[command]())))


def _format_unknown_key(command: str, key: str, valid_keys: set[str]) -> str:
    for other_command in SCHEMAS:
        if key in _list_keys(other_command):
            return f"{key} is a key of {other_command}.py, not of {command}.py"
    if command == "infer" and key.partition(".")[0] == "export":
        return format_unknown_export(key)
    suggestions = sorted(valid_key for valid_key in valid_keys if valid_key.endswith(f".{key}"))
    suggestions = suggestions or difflib.get_close_matches(key, valid_keys, n=1)
    advice = f"did you mean {' or '.join(suggestions)}?" if suggestions else "--cfg job lists the keys"
    return f"unknown key {key}; {advice}"
