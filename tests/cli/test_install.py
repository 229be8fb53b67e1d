"""The installed commands, outside the checkout. Dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


@pytest.fixture
def repository(commands, tmp_path):
    """The working tree as one commit, so that what .gitignore drops by mistake is missed here too."""
    pytest.importorskip("hatchling")
    directory = tmp_path / "repository"
    for name in ("hcm_torch", "conf"):
        shutil.copytree(commands.checkout / name, directory / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(commands.checkout / name, directory)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *arguments], cwd=directory, check=True)
    return directory


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_commands_work(repository, source, checkpoint, image_root, tmp_path):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", "dist", repository], check=True)
        (requirement,) = Path("dist").iterdir()
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, requirement], check=True)
    shutil.rmtree(repository)

    def run_installed(command, *arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        process = subprocess.run([site / "bin" / command, *arguments], env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    assert (site / "hcm_torch/py.typed").exists()
    assert str(site / "hcm_torch/conf") in run_installed(
        "hcm-train", "data=weizmann", "learn=paper", "--info", "searchpath"
    )
    if source == "wheel":
        run_installed(
            "hcm-train",
            "data.train_count=4",
            "learn.refuse=false",
            "learn.hypothesis_count=1",
            "bottom_up.triplet_count=5000",
            "out=run",
        )
        checkpoint = "run"
    run_installed("hcm-infer", f"ckpt={checkpoint}", f"data.root={image_root / 'b.png'}", "shard=1/1", "out=shard")
    assert "1 image:" in run_installed("hcm-merge", "shard", "out=merged")
    assert Path("merged/report.html").exists()
