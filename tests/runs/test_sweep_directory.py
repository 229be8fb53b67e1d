from pathlib import Path

import pytest

from hcm_torch.errors import HcmError
from hcm_torch.runs.config import RunConfig
from hcm_torch.runs.exit_status import TerminationRequest
from hcm_torch.runs.sweep import run_sweep
from hcm_torch.runs.sweep_job import JobResult, JobScheduling


def finish_one_job(directory):
    JobResult(0, ["seed=0"], status=0, error=None).save(directory)


def start_sweep(launch_jobs=finish_one_job, command="train", mode="sequential", **flags):
    return run_sweep(RunConfig("sweep", **flags), {"command": command}, JobScheduling(mode), tuple, launch_jobs)


@pytest.mark.parametrize("name", ["logs/3.log", "logs/2024.json", "7/.hcm_run", "multirun.yaml"])
def test_files_that_a_job_would_replace_are_refused(name):
    start_sweep()
    path = Path("sweep", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("user data")
    with pytest.raises(HcmError, match="not listed in the run manifest"):
        start_sweep(overwrite=True)
    assert path.read_text() == "user data" and Path("sweep/sweep.csv").exists()


def test_inference_sweep_does_not_overwrite_a_training_sweep():
    start_sweep()
    with pytest.raises(HcmError, match=r"another command \(train sweep\)"):
        start_sweep(command="infer", overwrite=True)


def test_termination_cancels_the_slurm_jobs_of_this_sweep(monkeypatch):
    commands = []
    monkeypatch.setattr("hcm_torch.runs.sweep.subprocess.run", lambda command, check: commands.append(command))
    Path("sweep/.submitit/7_0").mkdir(parents=True)

    def submit_jobs(directory):
        for job_id in ("12_0", "12_1"):
            (directory / ".submitit" / job_id).mkdir()
        raise TerminationRequest

    with pytest.raises(TerminationRequest):
        start_sweep(submit_jobs, mode="slurm")
    assert commands == [["scancel", "12_0", "12_1"]]
