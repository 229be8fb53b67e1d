import os
import resource
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image

from hcm_torch.data.demo import make_demo_image


@pytest.fixture(scope="module")
def long_run(commands, checkpoint, large_image_root, tmp_path_factory):
    """The arguments of a longer run, and its outputs when it is not interrupted."""
    arguments = [f"ckpt={checkpoint}", f"data.root={large_image_root}"]
    directory = tmp_path_factory.mktemp("long")
    assert commands.run_infer(*arguments, f"out={directory}").status == 0
    return arguments, commands.read_outputs(directory)


def assert_resume_completes(commands, long_run):
    arguments, expected = long_run
    for name, content in commands.read_outputs("out").items():
        assert not name.endswith(".png") or content == expected[name]
    assert "Resuming after" in commands.run_infer(*arguments, "out=out", "resume=true").stdout
    assert commands.read_outputs("out") == expected


def enable_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs, such as CI's, start with it ignored.


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_resume_after_a_signal(commands, long_run, stop_signal):
    command_line = commands.make_command_line("infer.py", *long_run[0], "out=out")
    rows = Path("out/results.jsonl")
    with subprocess.Popen(command_line, stderr=subprocess.PIPE, process_group=0, preexec_fn=enable_sigint) as process:
        try:
            commands.wait_until(lambda: process.poll() is not None or (rows.exists() and rows.stat().st_size))
            os.killpg(process.pid, stop_signal)  # A terminal also signals the workers.
            stderr = process.communicate(timeout=120)[1].decode()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert rows.read_bytes().count(b"\n") < 40
    if stop_signal == signal.SIGINT:
        assert process.returncode == 130 and "Traceback" not in stderr and "resume=true" in stderr.splitlines()[-1]
    assert_resume_completes(commands, long_run)


def test_resume_after_a_full_disk(commands, long_run):
    limits = (len(long_run[1]["results.jsonl"]) * 9 // 10,) * 2
    result = commands.run_subprocess(
        "infer.py", *long_run[0], "out=out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    )
    assert "results.jsonl" in result.error
    assert Path("out/results.jsonl").read_bytes().endswith(b"}\n")
    assert_resume_completes(commands, long_run)


@pytest.mark.parametrize(("damage", "kept_count"), [("truncated row", 6), ("deleted mask", 2), ("none", 7)])
def test_resume_repeats_only_incomplete_images(commands, reference_run, inference_arguments, damage, kept_count):
    shutil.copytree(reference_run[0], "out")
    if damage == "truncated row":
        os.truncate("out/results.jsonl", os.path.getsize("out/results.jsonl") - 9)
        Path("out/.hcm_staging").mkdir()
        Path("out/.hcm_staging/.0123.hcm-part").write_bytes(b"partial")
    elif damage == "deleted mask":
        Path("out/instances/b.png").unlink()
    result = commands.run_infer(*inference_arguments, "out=out", "resume=true")
    assert result.status == 3 and f"Resuming after {kept_count} images" in result.stdout
    assert commands.read_outputs("out") == commands.read_outputs(reference_run[0])


@pytest.mark.parametrize("argument", ["search.rotation=180", "shard=1/2", "export.crops=false", "data.masks=null"])
def test_resume_refuses_other_settings(commands, reference_run, inference_arguments, argument):
    result = commands.run_infer(*inference_arguments, f"out={reference_run[0]}", "resume=true", argument)
    assert f"differs from that one in {argument.partition('=')[0]};" in result.error


def test_resume_refuses_another_model(commands, reference_run, inference_arguments):
    shutil.copytree(reference_run[0], "out")
    manifest = Path("out/.hcm_run")
    manifest.write_text(manifest.read_text().replace('"model": "', '"model": "other'))
    assert "in model;" in commands.run_infer(*inference_arguments, "out=out", "resume=true").error


def test_resume_detects_changed_content_of_the_same_size(commands, checkpoint, write_labelme):
    for path, pixels in zip(("image.bmp", "mask.bmp"), make_demo_image(20), strict=True):
        Image.fromarray(pixels).save(path)
    write_labelme("labeled.json", "labeled.bmp", 0)
    arguments = [f"ckpt={checkpoint}", "data.root=image.bmp", "data.masks=mask.bmp", "landmarks=labeled.json"]
    arguments += ["out=out", "resume=true"]
    assert commands.run_infer(*arguments).status == 0
    for name, expected in {"image.bmp": "image.bmp", "mask.bmp": "data.masks", "labeled.bmp": "landmarks"}.items():
        original = Path(name).read_bytes()
        Path(name).write_bytes(original[:-8] + bytes(value ^ 255 for value in original[-8:]))
        error = commands.run_infer(*arguments).error
        assert "cannot resume" in error and expected in error
        Path(name).write_bytes(original)
    assert "Resuming after 1 image" in commands.run_infer(*arguments).stdout
