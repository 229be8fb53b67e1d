"""The benchmarks are too slow to run here. These tests detect renamed modules and functions."""

from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules

import pytest

import benchmarks
from benchmarks.stages import STAGES, classify_modules


@pytest.mark.parametrize("name", [module.name for module in iter_modules(benchmarks.__path__)])
def test_benchmark_imports_resolve(name):
    import_module(f"benchmarks.{name}")


def test_stage_table_names_existing_modules():
    assert [module for module in STAGES if find_spec(module) is None] == []


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (["hcm_torch.ops.filters", "hcm_torch.new_package.module", "hcm_torch.api.model"], "new_package"),
        (["hcm_torch.parsing.max_sum", "hcm_torch.learning.top_down"], "top-down"),
        (["hcm_torch.database"], "database"),
        (["torch", "__main__"], "other"),
    ],
)
def test_stage_is_first_table_match_or_innermost_package(modules, expected):
    assert classify_modules(modules) == expected
