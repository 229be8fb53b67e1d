import dataclasses
import errno
from pathlib import Path

import numpy as np
import pytest
import torch

import hcm_torch
from hcm_torch import HcmError
from hcm_torch.checkpoint.schema import VERSION, compute_digest
from hcm_torch.data.demo import make_demo_image


def test_round_trip_preserves_model(model, tmp_path, device):
    model.metadata["note"] = {"stable": "écurie", "draw": None}
    model.settings.search.rotation = 30.0
    model.to(device).save(tmp_path / "model.pt")
    loaded = hcm_torch.load(tmp_path, device)
    assert loaded.device.type == device.type
    assert (loaded.fingerprint, loaded.settings, loaded.metadata) == (model.fingerprint, model.settings, model.metadata)
    np.testing.assert_equal(dataclasses.asdict(loaded.record), dataclasses.asdict(model.record))

    image, _ = make_demo_image(20)
    expected = model.detect(image)
    actual = loaded.detect(image)
    assert (actual.instances != expected.instances).mean() < 1e-3
    assert actual.detections[0].score == pytest.approx(expected.detections[0].score, abs=5e-3)


def flip_bits(content, fraction):
    start = int(fraction * len(content))
    return content[:start] + bytes(byte ^ 0x10 for byte in content[start : start + 256]) + content[start + 256 :]


CORRUPTIONS = {
    "empty": lambda _: b"",
    "text": lambda _: b"<html>Not found</html>",
    "truncated": lambda content: content[: len(content) // 2],
    "bits flipped in the pickle": lambda content: flip_bits(content, 0.001),
    "bits flipped in a tensor": lambda content: flip_bits(content, 0.6),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("source_fixture", ["checkpoint", "version_1_path"])
def test_corrupt_checkpoint_is_rejected(source_fixture, corruption, request, tmp_path):
    content = request.getfixturevalue(source_fixture).read_bytes()
    (tmp_path / "corrupt.pt").write_bytes(CORRUPTIONS[corruption](content))
    with pytest.raises(HcmError, match=r"corrupt\.pt is damaged"):
        hcm_torch.load(tmp_path / "corrupt.pt")


@pytest.mark.parametrize("content", [{"weight": torch.ones(3)}, torch.ones(3), torch.nn.Linear(2, 2)])
def test_foreign_checkpoint_is_rejected(tmp_path, content):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(HcmError, match=r"other\.pt .*not an? .*checkpoint"):
        hcm_torch.load(tmp_path / "other.pt")


def test_future_version_requests_upgrade(version_1_path, tmp_path):
    torch.save(torch.load(version_1_path, weights_only=True) | {"version": VERSION + 1}, tmp_path / "future.pt")
    with pytest.raises(HcmError, match=rf"version {VERSION + 1}.*upgrade"):
        hcm_torch.load(tmp_path / "future.pt")


def test_unknown_key_of_an_unreleased_format_is_explained(checkpoint, tmp_path):
    stored = torch.load(checkpoint, weights_only=True)
    stored["content"]["parameters"]["removed_key"] = 1
    torch.save(stored | {"digest": compute_digest(stored["content"])}, tmp_path / "unreleased.pt")
    with pytest.raises(HcmError, match="learn the model again"):
        hcm_torch.load(tmp_path / "unreleased.pt")


@pytest.mark.parametrize("name", ["", "missing.pt"])
def test_missing_checkpoint_error_names_path(tmp_path, name):
    with pytest.raises(HcmError, match=f"no checkpoint at .*{name or 'model.pt'}"):
        hcm_torch.load(tmp_path / name)


def test_failed_write_preserves_existing_checkpoint(model, tmp_path, monkeypatch):
    model.save(tmp_path / "model.pt")
    original = (tmp_path / "model.pt").read_bytes()
    write_bytes = Path.write_bytes

    def write_half(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises((OSError, HcmError), match="No space"):
        model.save(tmp_path / "model.pt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original]
