"""Sweeps on a real one-node Slurm. Opt in with HCM_TEST_SLURM=1, as root, with Debian's slurm-wlm, munge and iproute2.

The cluster lives in namespaces of its own: its network has nothing but loopback, and its processes end with it.
"""

import csv
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not os.environ.get("HCM_TEST_SLURM"), reason="set HCM_TEST_SLURM=1 to start a Slurm")

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000
PartitionName=main Nodes=localhost Default=YES State=UP
"""
START = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 reference, getaddrinfo finds IPv4 unconfigured
mungekey --create --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
slurmd
touch started
sleep 1800
"""
PRESET = ["hydra/launcher=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"]


@pytest.fixture(scope="module")
def cluster(commands, tmp_path_factory):
    """The command prefix that runs a command on the cluster."""
    directory = tmp_path_factory.mktemp("slurm")
    (directory / "slurm.conf").write_text(CONFIG.format(directory=directory))
    environment = ["env", f"SLURM_CONF={directory}/slurm.conf"]
    namespaces = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    with subprocess.Popen([*namespaces, *environment, "bash", "-ec", START], cwd=directory) as host:
        try:
            commands.wait_until(lambda: (directory / "started").exists() or host.poll() is not None)
            assert host.poll() is None
            namespace_directory = f"/proc/{host.pid}/ns"
            prefix = ["nsenter", f"--net={namespace_directory}/net", f"--uts={namespace_directory}/uts", *environment]
            commands.wait_until(lambda: b"idle" in subprocess.run([*prefix, "sinfo"], capture_output=True).stdout)
            yield prefix
        finally:
            host.kill()


def test_training_sweep(commands, cluster):
    command_line = commands.make_command_line(
        "train.py", "-m", "data.train_count=1,4", "learn.refuse=false", *PRESET, "out=sweep"
    )
    process = subprocess.run([*cluster, *command_line], capture_output=True, text=True, timeout=600)
    assert "1 of 2 jobs failed" in process.stderr, process.stderr
    with Path("sweep/sweep.csv").open(encoding="utf-8-sig") as file:
        failed, finished = csv.DictReader(file)
    assert "too few images" in failed["error"] and float(finished["iou"]) > 0


def test_preempted_job_is_requeued_and_resumes(commands, cluster, checkpoint, large_image_root):
    arguments = [f"ckpt={checkpoint}", f"data.root={large_image_root}"]
    rows = Path("sweep/0/results.jsonl")
    with subprocess.Popen(
        [*cluster, *commands.make_command_line("infer.py", "-m", *arguments, *PRESET, "out=sweep")]
    ) as sweep:
        try:
            commands.wait_until(lambda: sweep.poll() is not None or (rows.exists() and rows.stat().st_size))
            job = subprocess.check_output([*cluster, "squeue", "--noheader", "--format=%i"], text=True).strip()
            subprocess.run([*cluster, "scancel", "--signal=USR2", job], check=True)
            assert sweep.wait(600) == 0
        finally:
            sweep.kill()
    assert "Resuming after" in Path("sweep/logs/0.log").read_text()
    commands.run_infer(*arguments, "out=reference")
    assert commands.read_outputs(Path("sweep/0")) == commands.read_outputs(Path("reference"))
