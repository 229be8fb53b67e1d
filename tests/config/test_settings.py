import math
import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from hcm_torch import HcmError, SearchSettings, Settings
from hcm_torch.cli.config import SCHEMAS
from hcm_torch.config.settings import iterate_settings, validate_search, validate_settings

DEFAULTS = {key: value for key, value, _ in iterate_settings(Settings())}
RANGES = {key: definition.metadata.get("range", "") for key, _, definition in iterate_settings(Settings())}
BOUNDS = {
    key: [(int if match[1] == "integer" else float)(bound) for bound in match.groups()[1:]]
    for key, description in RANGES.items()
    if (match := re.match(r"an? (integer|number) from (\S+) to ([^\s,]+)", description))
}


def make_settings(key, value):
    settings = Settings(search=SearchSettings(smallest=0.03, max_object_size=2))  # These two bound each other.
    *groups, name = key.split(".")
    setattr(reduce(getattr, groups, settings), name, value)
    return settings


def get_validated_value(key, value):
    return reduce(getattr, key.split("."), validate_settings(make_settings(key, value)))


def assert_rejected(key, value):
    with pytest.raises(HcmError, match=rf"^{re.escape(key)}=.* expected {re.escape(RANGES[key])}$"):
        get_validated_value(key, value)


def test_every_key_has_a_range():
    assert [key for key, description in RANGES.items() if not description] == []


@pytest.mark.parametrize("command", SCHEMAS)
def test_each_command_has_at_most_60_keys(command):
    keys = set()
    for key, value, _ in iterate_settings(SCHEMAS[command]()):
        keys |= {f"{key}.{name}" for name in value} if isinstance(value, dict) else {key}
    assert keys > {key for key in DEFAULTS if command == "train" or key.startswith("search.")}
    assert len(keys) <= 60, sorted(keys)


@pytest.mark.parametrize("settings", [Settings(), Settings.paper()], ids=["default", "paper"])
def test_presets_are_valid(settings):
    assert validate_settings(settings) == settings


@pytest.mark.parametrize("key", BOUNDS)
def test_stated_bounds_are_exact(key):
    for bound, direction in zip(BOUNDS[key], (-1, 1), strict=True):
        assert get_validated_value(key, bound) == bound
        assert_rejected(key, bound + direction * (1 if isinstance(bound, int) else 1e-6))


@pytest.mark.parametrize("key", DEFAULTS)
def test_nan_empty_string_and_required_null_are_rejected_by_name(key):
    for value in [math.nan, "", *([] if DEFAULTS[key] is None else [None])]:
        assert_rejected(key, value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("search.count", 1.5),
        ("search.count", True),
        ("search.mirror", "false"),
        ("search.threshold", "0.5"),
        ("evidence.blocks", ()),
        ("evidence.blocks", (0, 12)),
    ],
)
def test_invalid_type_is_rejected(key, value):
    assert_rejected(key, value)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("seed", np.int64(3), 3),
        ("search.threshold", np.float32(0.25), 0.25),
        ("search.mirror", np.False_, False),
        ("search.rotation", torch.tensor(30.0), 30.0),
        ("evidence.name", np.str_("dinov2"), "dinov2"),
        ("evidence.blocks", np.array([4, 8]), (4, 8)),
        ("evidence.blocks", [np.int32(4)], (4,)),
        ("evidence.backbone", Path("weights"), "weights"),
    ],
)
def test_values_are_converted_to_builtin_types(key, value, expected):
    assert repr(get_validated_value(key, value)) == repr(expected)


def test_validation_returns_independent_copy():
    settings = Settings()
    validate_settings(settings).search.rotation = 90
    assert settings == Settings()


def test_size_range_must_not_be_empty():
    with pytest.raises(HcmError, match=r"search\.max_object_size=0\.3 .* search\.smallest=0\.5"):
        validate_search(SearchSettings(smallest=0.5, max_object_size=0.3))


def test_assignment_to_renamed_key_is_rejected():
    with pytest.raises(HcmError, match=r"no setting 'largest'.*CHANGELOG"):
        validate_settings(make_settings("search.largest", 1.0))


def test_group_must_be_a_dataclass():
    with pytest.raises(HcmError, match=r"^search=.*expected a group"):
        validate_settings(Settings(search={"rotation": 30}))


def test_documentation_lists_every_key_with_default_and_range(pytestconfig):
    page = (pytestconfig.rootpath / "docs/settings.md").read_text("utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \| ([^|]+) \| \S.* \|$", page, re.MULTILINE)
    documented = {key: (OmegaConf.create(f"value: {default}").value, limits) for key, default, limits in rows}
    assert documented == {key: (default, RANGES[key]) for key, default in DEFAULTS.items()}
