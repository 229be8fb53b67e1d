import argparse
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from hcm_torch.cli.arguments import prepare_arguments
from hcm_torch.cli.config import compose_config, convert_config, load_dataset_presets, register_schemas
from hcm_torch.cli.infer import run_infer_command
from hcm_torch.cli.train import run_train_command
from hcm_torch.config.data import DataSettings
from hcm_torch.config.settings import Settings
from hcm_torch.errors import HcmError
from hcm_torch.runs.data_config import make_data_metadata, resolve_data_settings


def parse_arguments(command, *arguments):
    register_schemas(command)
    return convert_config(command, compose_config(command, prepare_arguments(command, list(arguments))))


def test_defaults_come_from_the_dataclasses():
    config = parse_arguments("train")
    assert config.settings == Settings()
    assert config.data == DataSettings()
    assert parse_arguments("infer").search == {}


def test_groups_select_presets_and_keys_override_them():
    config = parse_arguments("train", "learn=paper", "learn.root=2", "evidence=dinov2", "data=caltech101")
    expected = Settings.paper()
    expected.learn.root = 2
    expected.evidence.name = "dinov2"
    assert config.settings == expected
    assert config.data.name == "caltech101" and config.data.url.endswith("caltech-101.zip")


def test_consecutive_runs_get_distinct_output_directories():
    first, second = (parse_arguments("train").out for _ in range(2))
    assert first != second and Path(first).parent == Path("outputs")


def test_data_root_alone_selects_an_image_directory():
    assert parse_arguments("train", "data.root=images").data.name == "folder"
    assert parse_arguments("train", "data.root=images", "data=weizmann").data.name == "weizmann"


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("ab1 ,=[](){}'\"~#&$\\:é馬?*.", max_size=12).map("/".__add__))
@example("1e3")
@example("true")
@example(r"C:\images\${now}\\")
def test_paths_are_passed_verbatim(path):
    config = parse_arguments("infer", f"ckpt={path}", f"data.root={path}", f"out={path}")
    assert (config.ckpt, config.out, config.data) == (path, path, {"root": path})


def test_paths_may_use_tilde_or_hydra_quotes():
    assert parse_arguments("train", "data.root=~/a").data.root == str(Path.home() / "a")
    assert parse_arguments("train", "data.root='a,b'").data.root == "a,b"


def test_landmarks_accepts_one_file_or_several():
    Path("x,y.json").touch()
    assert parse_arguments("infer", "landmarks=x,y.json").landmarks == ["x,y.json"]
    assert parse_arguments("infer", "landmarks=é.json,b c.json").landmarks == ["é.json", "b c.json"]
    assert parse_arguments("infer", "landmarks=[é.json, b.json]").landmarks == ["é.json", "b.json"]


def test_comma_separates_sweep_points_unless_the_path_exists():
    Path("c,d").mkdir()
    overrides = prepare_arguments("infer", ["-m", "ckpt=é,b=1", "data.root=c,d"])[1:]
    swept, fixed = OverridesParser.create().parse_overrides(overrides)
    assert [point.text for point in swept.sweep_iterator()] == ["é", "b=1"]
    assert fixed.value() == "c,d"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("sed=1", "unknown key sed; did you mean seed?"),
        ("rotation=180", "did you mean search.rotation?"),
        ("+typo=1", "unknown key typo"),
        ("+learn.typo=1", "unknown key learn.typo"),
        ("ckpt=run", "ckpt is a key of infer.py"),
        ("seed=abc", "seed=abc"),
        ("seed=(", "cannot parse the argument seed=("),
        ("seed=0,1", "--multirun"),
        ("data=horses", "choose from caltech101, demo, folder, weizmann"),
        ("out=", "out= has no value"),
        ("images", "'images' is not KEY=VALUE"),
        ("data=folder", "data.root"),
        ("data.root=missing", "missing does not exist"),
        ("data.train_count=0", "data.train_count=0"),
        ("device=gpu", "device=gpu is invalid"),
        ("device=all", "device=all is for inference"),
        ("jobs_per_gpu=0", "jobs_per_gpu=0 is invalid"),
        ("search.rotation=200", "search.rotation=200"),
        ("overwrite=true resume=true", "not both"),
    ],
)
def test_invalid_argument_gives_one_line_and_no_files(commands, arguments, expected):
    result = commands.run_train(*arguments.split())
    assert expected in result.error and result.stderr.count("\n") == 1
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("command", "run_command"), [("train", run_train_command), ("infer", run_infer_command)])
def test_help_examples_are_valid_with_the_help_check_of_python_3_14(command, run_command, monkeypatch, capsys):
    add_argument = argparse.ArgumentParser.add_argument

    def add_checked_argument(parser, *arguments, **options):
        action = add_argument(parser, *arguments, **options)
        parser._check_help(action)
        return action

    def check_help(parser, action):
        assert isinstance(action.help, str | None)

    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_checked_argument)
    monkeypatch.setattr(argparse.ArgumentParser, "_check_help", check_help, raising=False)
    monkeypatch.setattr("sys.argv", [command])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(SystemExit, match="0"):
        run_command(["--help"])
    lines = [line.strip() for line in capsys.readouterr().out.splitlines() if "  python " in line]
    assert len(lines) >= 4
    for line in lines:
        first_point = [word.split(",")[0] for word in line.split("  ")[0].split()[2:] if word != "-m"]
        assert parse_arguments(command, *first_point).device == "auto"


def test_hydra_flags_work(commands):
    Path("presets/learn").mkdir(parents=True)
    Path("presets/learn/second.yaml").write_text("root: 1\n")
    result = commands.run_subprocess("train.py", "learn=second", "--config-dir", "presets", "--cfg", "job")
    assert result.status == 0 and "root: 1" in result.stdout
    result = commands.run_subprocess("train.py", "--config-dir", "presets", "data.root=presets", "hydra.job.chdir=true")
    assert "no images in" in result.error
    assert [path.name for path in Path().iterdir()] == ["presets"]


def test_inference_inherits_the_dataset_and_draw_but_not_the_split(tmp_path):
    presets = load_dataset_presets()
    metadata = make_data_metadata(DataSettings("weizmann", ".", "val", train_count=50, draw=3, url="other"))
    data = resolve_data_settings({}, metadata, presets)
    assert (data.name, data.root, data.split, data.train_count, data.draw) == ("weizmann", str(tmp_path), None, 50, 3)
    assert data.url == parse_arguments("train", "data=weizmann").data.url
    assert resolve_data_settings({"name": "weizmann", "split": "untuned"}, metadata, presets).draw == 3
    assert resolve_data_settings({}, metadata | {"root": str(tmp_path / "missing")}, presets).root is None
    assert resolve_data_settings({"name": "caltech101"}, metadata, presets).draw is None


def test_another_directory_inherits_nothing():
    metadata = make_data_metadata(DataSettings("folder", "images", masks="masks", train_count=5))
    expected = DataSettings("folder", "other")
    assert resolve_data_settings({"root": "images"}, metadata, {}).train_count == 5
    assert resolve_data_settings({"root": "other"}, metadata, {}) == expected
    assert resolve_data_settings({"root": "other"}, make_data_metadata(DataSettings()), {}) == expected
    with pytest.raises(HcmError, match="names no data set"):
        resolve_data_settings({}, None, {})
