"""Helpers that run the commands, and the images that they run on."""

import io
import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from hcm_torch.cli.infer import run_infer_command
from hcm_torch.cli.merge import run_merge_command
from hcm_torch.cli.train import run_train_command
from hcm_torch.data.demo import make_demo_image
from hcm_torch.runs.exit_status import run_with_exit_status

CHECKOUT = Path(__file__).parents[2]


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def error(self):
        """The last line of a failure, which must have no traceback."""
        assert self.status not in (0, 3), self.stdout
        assert "Traceback" not in self.stderr
        return self.stderr.splitlines()[-1]


class Commands:
    checkout = CHECKOUT

    def run_train(self, *arguments):
        return self._run_in_process(run_train_command, arguments)

    def run_infer(self, *arguments):
        return self._run_in_process(run_infer_command, arguments)

    def run_merge(self, *arguments):
        return self._run_in_process(run_merge_command, arguments)

    def make_command_line(self, script, *arguments):
        return [sys.executable, str(CHECKOUT / script), *arguments]

    def run_subprocess(self, script, *arguments, **options):
        process = subprocess.run(self.make_command_line(script, *arguments), capture_output=True, text=True, **options)
        return CommandResult(process.returncode, process.stdout, process.stderr)

    def read_json(self, *parts):
        return json.loads(Path(*parts).read_bytes())

    def read_rows(self, directory):
        return [json.loads(line) for line in Path(directory, "results.jsonl").read_bytes().splitlines()]

    def read_files(self, directory):
        root = Path(directory)
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    def read_outputs(self, directory):
        """Return the files of a run that do not depend on how it was executed."""
        excluded = ("summary.json", ".hcm_run", ".structure.npz")
        return {name: content for name, content in self.read_files(directory).items() if name not in excluded}

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def _run_in_process(self, function, arguments):
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            status = run_with_exit_status(partial(function, list(map(str, arguments))))
        return CommandResult(status, stdout.getvalue(), stderr.getvalue())


@pytest.fixture(scope="session")
def commands():
    return Commands()


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in an empty directory, and the demo images stay out of the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def checkpoint():
    """The committed model of the demo, so that these tests need not learn one."""
    return CHECKOUT / "tests/fixtures/version1/model.pt"


@pytest.fixture(scope="session")
def image_root(tmp_path_factory):
    """Seven images under a path with special characters: two share a stem, one is blank and one is corrupt."""
    root = tmp_path_factory.mktemp("images") / "été 1e3, a=b [x] (it's) #&~"
    (root / "sub").mkdir(parents=True)
    (root.parent / "ground_truth/sub").mkdir(parents=True)
    for index, name in enumerate(["a.jpg", "a.png", "b.png", "sub/c.png", "sub/d.png"]):
        pixels, mask = make_demo_image(20 + index)
        Image.fromarray(pixels).save(root / name, quality=95)
        Image.fromarray(mask).save(root.parent / f"ground_truth/{name}.png")
    Image.new("RGB", (200, 150), "gray").save(root / "blank.png")
    (root / "broken.jpg").write_bytes(b"not an image")
    (root / "notes.txt").write_text("notes")
    return root


@pytest.fixture(scope="session")
def inference_arguments(checkpoint, image_root):
    """The arguments of an inference run on `image_root`, with ground truth and exports."""
    exports = [f"export.{kind}=true" for kind in ("coco", "csv", "cutouts", "crops")]
    masks = image_root.parent / "ground_truth"
    return [f"ckpt={checkpoint}", "data=folder", f"data.root={image_root}", f"data.masks={masks}", *exports]


@pytest.fixture(scope="session")
def reference_run(commands, inference_arguments, tmp_path_factory):
    """The output directory and the result of that run."""
    directory = tmp_path_factory.mktemp("reference") / "out"
    return directory, commands.run_infer(*inference_arguments, f"out={directory}")


@pytest.fixture(scope="session")
def large_image_root(image_root, tmp_path_factory):
    """Enough images to interrupt a run halfway."""
    root = tmp_path_factory.mktemp("large")
    for index in range(40):
        os.link(image_root / ("a.png", "b.png", "sub/c.png")[index % 3], root / f"{index:02d}.png")
    return root


@pytest.fixture
def write_labelme():
    """A function that labels the centroid of a demo image, and writes the image and its LabelMe file."""

    def write_annotation(json_path, image_path, demo_index):
        pixels, mask = make_demo_image(demo_index)
        Image.fromarray(pixels).save(image_path)
        rows, columns = mask.nonzero()
        shapes = [{"label": "cœur", "points": [[columns.mean(), rows.mean()]], "shape_type": "point"}]
        relative_path = os.path.relpath(image_path, Path(json_path).parent)
        Path(json_path).write_text(json.dumps({"shapes": shapes, "imagePath": relative_path}))

    return write_annotation
