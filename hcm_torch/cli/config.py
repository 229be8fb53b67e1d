"""Composing the commands' configs with Hydra, and converting them to the dataclasses of `runs.config`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from hcm_torch.cli.errors import convert_config_errors
from hcm_torch.config.data import DataSettings
from hcm_torch.config.settings import PAPER_OVERRIDES, LearnSettings, SearchSettings, Settings
from hcm_torch.runs.config import InferConfig, RunConfig, TrainConfig

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package, and a checkout beside it.
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "conf" if (PACKAGE_DIRECTORY / "conf").is_dir() else PACKAGE_DIRECTORY.parent / "conf"
)
HYDRA_VERSION = "1.3"
INHERITED = "<checkpoint>"  # placeholder for a value that inference takes from the checkpoint

Schema = TypeVar("Schema")


def _make_placeholders(group: type) -> dict[str, Any]:
    return {definition.name: INHERITED for definition in fields(group)}


@dataclass
class InferSchema(InferConfig):
    """`InferConfig` with a placeholder for each inherited key, so that Hydra accepts and lists those keys."""

    data: dict[str, Any] = field(default_factory=lambda: _make_placeholders(DataSettings))
    search: dict[str, Any] = field(default_factory=lambda: _make_placeholders(SearchSettings))
    evidence: dict[str, Any] = field(default_factory=lambda: {"backbone": INHERITED})


SCHEMAS: dict[str, type[RunConfig]] = {"train": TrainConfig, "infer": InferSchema}


def register_schemas(command: str) -> None:
    """Register the configs that conf/ refers to but Python defines."""
    store = ConfigStore.instance()
    store.store(name=f"{command}_schema", node=SCHEMAS[command])
    if command == "train":
        store.store(group="learn", name="default", node=LearnSettings())
        store.store(group="learn", name="paper", node=PAPER_OVERRIDES, package="_global_")


def compose_config(config_name: str, overrides: list[str], user_directory: str | None = None) -> DictConfig:
    """Compose one config, with its `hydra` node. `user_directory` is the value of Hydra's --config-dir.

    This is faster than `hydra.main`, which composes twice and copies three times, and it runs no callbacks.
    """
    directories = [CONFIG_DIRECTORY]
    if user_directory:
        is_user_config = not (CONFIG_DIRECTORY / config_name).with_suffix(".yaml").exists()
        directories.insert(0 if is_user_config else 1, Path(user_directory).absolute())
        overrides = [*overrides, f"hydra.searchpath=[{quote_text(f'file://{directories[1]}')}]"]
    with convert_config_errors(), hydra.initialize_config_dir(str(directories[0]), version_base=HYDRA_VERSION):
        return hydra.compose(config_name, overrides, return_hydra_config=True)


def convert_config(command: str, composed: DictConfig) -> Any:
    """Return `composed` as a TrainConfig or an InferConfig. Merging onto the schema rejects keys added with `+`."""
    with convert_config_errors():
        job_config = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        config = merge_overrides(SCHEMAS[command](), cast(dict, OmegaConf.to_container(job_config, resolve=True)))
        if not isinstance(config, InferSchema):
            return config
        overrides: dict[str, Any] = {
            "data": _convert_overrides(TrainConfig(), "data", config.data),
            "search": _convert_overrides(Settings(), "search", config.search),
            "evidence": _convert_overrides(Settings(), "evidence", config.evidence),
        }
        return InferConfig(**vars(config) | overrides)


def load_dataset_presets() -> dict[str, dict[str, Any]]:
    """Return the content of each conf/data/NAME.yaml, by NAME."""
    paths = (CONFIG_DIRECTORY / "data").glob("*.yaml")
    return {path.stem: cast(dict, OmegaConf.to_container(OmegaConf.load(path))) for path in paths}


def merge_overrides(base: Schema, values: Mapping[str, Any]) -> Schema:
    """Return a copy of the dataclass `base` with `values`, each checked against the type of its field."""
    merged = OmegaConf.to_object(OmegaConf.merge(base, escape_interpolations(values)))
    return cast(Schema, _restore_tuples(merged, base))


def quote_text(text: str) -> str:
    """Return `text` as a value that Hydra's override parser and OmegaConf pass through unchanged."""
    return QuotedString(escape_interpolations(text), Quote.single).with_quotes()


def escape_interpolations(value: Any) -> Any:
    """Return `value` with every `${` escaped, so that OmegaConf treats it as text."""
    if isinstance(value, Mapping):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _convert_overrides(schema: Any, group: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `values` that the user set, converted to the field types of `group` in `schema`."""
    overrides = {key: value for key, value in values.items() if value != INHERITED}
    if not overrides:
        return {}
    converted = getattr(merge_overrides(schema, {group: overrides}), group)
    return {key: getattr(converted, key) for key in overrides}


def _restore_tuples(value: Any, template: Any) -> Any:
    """OmegaConf converts tuples to lists."""
    if not is_dataclass(template):
        return tuple(value) if isinstance(template, tuple) else value
    return replace(
        value, **{name: _restore_tuples(item, getattr(template, name)) for name, item in vars(value).items()}
    )
