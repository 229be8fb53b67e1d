import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from hcm_torch.data.registry import Sample
from hcm_torch.errors import HcmError
from hcm_torch.export.jsonl import read_rows
from hcm_torch.results import Result
from hcm_torch.runs.config import ExportSettings
from hcm_torch.runs.manifest import RunHeader
from hcm_torch.runs.output_directory import lock_output_directory
from hcm_torch.runs.result_writer import (
    ImageTask,
    WriterSettings,
    commit_result,
    restore_progress,
    stage_result,
    stage_results,
)

EMPTY_MASK = np.zeros((4, 4), np.uint8)
TASKS = [ImageTask(Sample(str(index), Path(str(index))), f"{index}.png") for index in range(30)]
RESULTS = [Result(task.sample.name, 4, 4, [], EMPTY_MASK, EMPTY_MASK, None) for task in TASKS]


@pytest.fixture
def directory():
    header = RunHeader("infer", {})
    with lock_output_directory("out", header) as directory:
        directory.start_run(header)
        restore_progress(directory, TASKS)
        yield directory


@pytest.fixture
def writer_settings(directory):
    return WriterSettings(directory.path, directory.staging_directory, ExportSettings())


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("use_processes", [False, True])
def test_rows_are_ordered_and_none_follows_a_failed_mask(directory, writer_settings, four_threads, use_processes):
    Path("out/masks/5.png").mkdir(parents=True)
    with pytest.raises(HcmError, match=r"5\.png"):
        for result in stage_results(RESULTS, TASKS, writer_settings, use_processes):
            commit_result(directory, result)
    assert [row["image"] for row in read_rows(directory.path)] == list("01234")
    assert sorted(path.name for path in Path("out/instances").iterdir()) == [f"{index}.png" for index in range(5)]


def test_staging_is_picklable_and_writes_no_output_before_the_commit(directory, writer_settings):
    function = pickle.loads(pickle.dumps(partial(stage_result, writer_settings, (RESULTS[0], TASKS[0]))))
    staged_result = pickle.loads(pickle.dumps(function()))
    assert not Path("out/masks").exists()
    commit_result(directory, staged_result)
    assert Path("out/masks/0.png").exists() and restore_progress(directory, TASKS) == 1
