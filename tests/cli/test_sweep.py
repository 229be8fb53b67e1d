import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from hcm_torch.runs.resources import allocate_local_jobs

# Replaces training, and records the job's process. Seed 1 crashes, seed 2 raises, and seed 9 runs until it is killed.
PROBE_MODULE = """
import os, signal, sys, time
from pathlib import Path
from filelock import FileLock
from hydra.experimental.callback import Callback
from hcm_torch.cli.command import Command, run_command
from hcm_torch.runs.exit_status import run_and_exit
from hcm_torch.runs.input_protection import list_path_inputs
from hcm_torch.runs.manifest import RunHeader
from hcm_torch.runs.output_directory import lock_output_directory

def run_task(config):
    if config.seed == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if config.seed == 2:
        raise ValueError("=no")
    if config.seed == 9:
        with FileLock("running.lock"):
            Path("started").touch()
            time.sleep(120)
    with lock_output_directory(config.out, RunHeader("train", {}), resume=True) as directory:
        directory.start_run(RunHeader("train", {}))
        directory.write_json("metrics.json", {
            "iou": config.seed / 10, "accuracy": 0.9, "training_images": config.seed == 5,
            "pid": os.getpid(), "cwd": os.getcwd(), "root": config.learn.root,
            "cores": sorted(os.sched_getaffinity(0)), "threads": int(os.environ.get("OMP_NUM_THREADS", 0)),
        })
    print("seed", config.seed)
    return 0

def list_inputs(config):
    return list_path_inputs("data.root", config.data.root)

def main():
    run_and_exit(lambda: run_command(Command("train", run_task, list_inputs), sys.argv[1:]))

class PrintReturnValue(Callback):
    def on_job_end(self, config, job_return, **_):
        print("returned", job_return.return_value)
"""
PROBE_COMMAND = [sys.executable, "-c", "import probe; probe.main()", "-m", "device=cpu"]


@pytest.fixture(autouse=True)
def probe_module(commands, tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE_MODULE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(commands.checkout)]))


def run_probe(*arguments):
    return subprocess.run([*PROBE_COMMAND, *arguments], capture_output=True, text=True)


def read_table(directory):
    with Path(directory, "sweep.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def is_unlocked(path):
    try:
        with FileLock(path, blocking=False):
            return True
    except Timeout:
        return False


def test_sweep_learns_and_scores_each_point(commands):
    fast_learning = ["bottom_up.triplet_count=5000", "bottom_up.candidates=40", "learn.hypothesis_count=1"]
    arguments = ["data.train_count=1,4", "-m", "learn.refuse=false", *fast_learning, "out=é, a=b"]
    result = commands.run_subprocess("train.py", *arguments)
    assert "1 of 2 jobs failed" in result.error
    failed, finished = read_table("é, a=b")
    assert (failed["job"], finished["job"]) == ("data.train_count=1", "data.train_count=4")
    assert "too few images" in failed["error"] and not failed["iou"] and not finished["error"]
    assert float(finished["iou"]) == commands.read_json("é, a=b/1/metrics.json")["iou"]
    assert f"{float(finished['iou']):.1%}" in result.stdout
    assert Path("é, a=b/sweep.png").exists() and Path("é, a=b/1/model.pt").exists()


def test_jobs_reuse_a_worker_and_return_their_iou(commands, tmp_path):
    Path("presets/learn").mkdir(parents=True)
    Path("presets/learn/second.yaml").write_text("root: 1\n")
    callback = "+hydra.callbacks.print._target_=probe.PrintReturnValue"
    process = run_probe("seed=2,5,7", callback, "hydra.job.chdir=true", "learn=second", "--config-dir", "presets")
    returned = [line for line in process.stdout.splitlines() if line.startswith("returned")]
    assert returned == ["returned 0.0", "returned 0.5", "returned 0.7"]
    (directory,) = Path("outputs").iterdir()
    first, second = (commands.read_json(directory, index, "metrics.json") for index in "12")
    assert first["pid"] == second["pid"] and first["cwd"] == str(tmp_path) and first["root"] == 1
    assert [(directory / f"logs/{index}.log").read_text() for index in "12"] == ["seed 5\n", "seed 7\n"]
    assert [row["training_score"] for row in read_table(directory)] == ["0", "1", "0"]
    assert "seed=5 (training score)" in process.stdout


@pytest.mark.parametrize(("launcher", "plugin"), [("joblib", "joblib"), ("submitit_local", "submitit")])
def test_parallel_jobs_use_their_allocations_and_survive_a_crash(commands, launcher, plugin):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    process = run_probe("seed=1,2,3", f"hydra/launcher={launcher}", "out=sweep")
    expected = ["killed by SIGKILL; out of memory?", "ValueError: =no (HCM_TRACEBACK=1 prints the traceback)", ""]
    assert process.returncode == 1 and [row["error"] for row in read_table("sweep")] == expected
    allocations = [(list(item.cores), item.thread_count) for item in allocate_local_jobs(3, "cpu", [], None)]
    metrics = commands.read_json("sweep/2/metrics.json")
    assert (metrics["cores"], metrics["threads"]) in allocations


@pytest.mark.parametrize(("launcher", "stop_signal"), [("basic", signal.SIGTERM), ("joblib", signal.SIGKILL)])
def test_no_job_outlives_its_sweep(commands, launcher, stop_signal):
    if launcher == "joblib":
        pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    command_line = [*PROBE_COMMAND, "seed=9,9", f"hydra/launcher={launcher}", "out=sweep"]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        commands.wait_until(lambda: Path("started").exists() or process.poll() is not None)
        process.send_signal(stop_signal)
        output = process.communicate(timeout=60)[0]  # The pipe ends only when every launcher process has exited.
    commands.wait_until(lambda: is_unlocked("running.lock"), timeout=30)
    if stop_signal == signal.SIGTERM:
        assert process.returncode == 143 and "resume=true" in output.splitlines()[-1]
        assert [row["error"] for row in read_table("sweep")] == ["did not finish"]


def test_sweep_directory_is_protected_and_replaced(commands):
    assert "seed=x" in run_probe("seed=3,x", "out=sweep").stderr and not Path("sweep").exists()
    assert run_probe("seed=3,4,5", "out=sweep").returncode == 0
    before = commands.read_files("sweep")
    assert "differs from that one in arguments" in run_probe("seed=4,5", "out=sweep", "resume=true").stderr
    assert "(data.root)" in run_probe("data.root=probe.py,sweep/2", "out=sweep", "overwrite=true").stderr
    assert commands.read_files("sweep") == before
    assert run_probe("seed=6,7", "out=sweep", "overwrite=true").returncode == 0
    assert [row["iou"] for row in read_table("sweep")] == ["0.6", "0.7"] and not Path("sweep/2").exists()


def test_shards_of_a_sweep_resume_and_merge_to_one_run(commands, inference_arguments, reference_run):
    arguments = ["-m", *inference_arguments, "shard=1/2,2/2", "out=sweep"]
    assert commands.run_subprocess("infer.py", *arguments).status == 3
    assert commands.run_subprocess("infer.py", *arguments, "resume=true").status == 3
    assert "Resuming after 4 images" in Path("sweep/logs/0.log").read_text()
    assert [row["status"] for row in read_table("sweep")] == ["3", "0"]
    commands.run_merge("sweep", "out=merged")
    assert commands.read_outputs("merged") == commands.read_outputs(reference_run[0])


def test_slurm_preset_requests_a_gpu_and_requeues(commands):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    result = commands.run_subprocess("train.py", "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    assert all(text in result.stdout for text in ("SlurmLauncher", "gpus_per_node: 1", "max_num_timeout: 5"))
