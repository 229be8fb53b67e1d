import os
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from hcm_torch.errors import HcmError
from hcm_torch.runs.processes import ProcessDiedError, WorkerProcess
from hcm_torch.runs.resources import ResourceAllocation

SOLVER_POOL_SCRIPT = """
import os, signal
from loky import get_reusable_executor
from hcm_torch.ops.workers import initialize_worker
print(get_reusable_executor(1, initializer=initialize_worker, initargs=(os.getpid(),)).submit(int).result(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_worker_gets_its_environment_and_reports_errors_and_its_death():
    with closing(WorkerProcess(ResourceAllocation(gpu="7"))) as worker:
        assert list(worker.stream_items(partial(os.getenv, "CUDA_VISIBLE_DEVICES"))) == ["7"]
        with pytest.raises(HcmError, match="No such file or directory: missing"):
            list(worker.stream_items(partial(os.listdir, "missing")))
        with pytest.raises(ProcessDiedError, match="status 5"):
            list(worker.stream_items(partial(os._exit, 5)))


def test_graph_cut_worker_exits_when_its_parent_is_killed():
    # The worker inherits standard output, so the pipe ends only when it has exited.
    command = [sys.executable, "-c", SOLVER_POOL_SCRIPT]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=60)
    assert process.stdout == b"0\n"
