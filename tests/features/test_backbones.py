"""DINOv2 against `transformers` on small random weights, weight loading, and the backbone registry."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from hcm_torch.config.settings import EvidenceSettings
from hcm_torch.errors import HcmError
from hcm_torch.features.backbones import registry
from hcm_torch.features.backbones.dinov2 import IMAGENET_MEAN, IMAGENET_STD, build_dinov2, select_dtype
from hcm_torch.features.backbones.registry import Backbone, load_backbone, register_evidence
from hcm_torch.features.backbones.weights import WEIGHTS_FILE, read_weights

CPU = torch.device("cpu")
COMMIT = "0123456789abcdef" * 2 + "01234567"
RGB = torch.rand(2, 3, 42, 84, generator=torch.Generator().manual_seed(0))


def save_reference_model(directory, architecture="Dinov2", **overrides):
    transformers = pytest.importorskip("transformers")
    options = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70, "patch_size": 14}
    config = getattr(transformers, f"{architecture}Config")(**options | overrides)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, f"{architecture}Model")(config).eval()
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model


def load_network(directory, blocks=(2,), device=CPU, dtype=torch.float32):
    return build_dinov2(read_weights(str(directory)), blocks, device, dtype)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dinov2")
    save_reference_model(directory)
    return directory


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))
    registry._cache.clear()
    yield
    registry._cache.clear()


@pytest.fixture
def hub_snapshot(tmp_path, monkeypatch, model_directory):
    """The weights file of facebook/dinov2-small in an otherwise empty hub cache. Any download fails the test."""
    repository = tmp_path / "models--facebook--dinov2-small"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("the hub was contacted"))
    return shutil.copy(model_directory / WEIGHTS_FILE, repository / "snapshots" / COMMIT / WEIGHTS_FILE)


@pytest.mark.parametrize("architecture", ["Dinov2", "Dinov2WithRegisters"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_features_equal_those_of_transformers(tmp_path, device, architecture, dtype, tolerance):
    reference = save_reference_model(tmp_path, architecture)
    normalized = (RGB - torch.tensor(IMAGENET_MEAN).view(3, 1, 1)) / torch.tensor(IMAGENET_STD).view(3, 1, 1)
    expected = F.normalize(reference(normalized).last_hidden_state[:, -18:], dim=2)
    features = load_network(tmp_path, device=device, dtype=dtype)(RGB.to(device)).cpu()
    assert features.shape == (2, 128, 3, 6)
    assert not features.requires_grad
    assert (features.flatten(2).mT - expected).abs().max() < tolerance


@pytest.mark.parametrize("architecture", ["Dinov2", "Dinov2WithRegisters"])
def test_only_the_selected_patches_are_computed(tmp_path, architecture):
    save_reference_model(tmp_path, architecture)
    network = load_network(tmp_path, (1, 2))
    assert torch.allclose(network(RGB, torch.arange(18).flip(0).expand(2, -1)), network(RGB), atol=1e-5)
    features = network(RGB, torch.tensor([[3, 9], [17, 0]]))
    assert features.flatten(2).any(1).nonzero().tolist() == [[0, 3], [0, 9], [1, 0], [1, 17]]


def test_loading_leaves_the_global_generator_unchanged(model_directory):
    state = torch.get_rng_state()
    load_network(model_directory)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_fingerprint_hashes_all_stored_tensors_in_key_order(model_directory):
    tensors = load_file(model_directory / WEIGHTS_FILE)
    expected = hashlib.sha256(b"".join(tensors[key].numpy().tobytes() for key in sorted(tensors))).hexdigest()
    backbone = load_backbone(EvidenceSettings("dinov2", str(model_directory), (1,), COMMIT), CPU)
    assert (backbone.fingerprint, backbone.patch, backbone.revision) == (expected, 14, None)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"use_swiglu_ffn": True}, "missing, unexpected or misshapen"),
        ({"mlp_ratio": 2}, "misshapen, such as blocks.0.fc1"),
        ({"qkv_bias": False}, "such as blocks.0.attention.key.bias"),
        ({"num_attention_heads": 4}, "num_attention_heads=4, expected 2"),
        ({"hidden_act": "relu"}, "hidden_act=relu"),
    ],
)
def test_other_architectures_are_refused(tmp_path, overrides, reason):
    save_reference_model(tmp_path, **overrides)
    with pytest.raises(HcmError, match=f"{tmp_path.name} is not a supported .*{reason}"):
        load_network(tmp_path)


def test_unexpected_and_unrelated_tensors_are_refused(model_directory, tmp_path):
    extra = {"embeddings.distillation_token": torch.zeros(1, 1, 128)}
    save_file(load_file(model_directory / WEIGHTS_FILE) | extra, tmp_path / WEIGHTS_FILE)
    with pytest.raises(HcmError, match="such as distillation_token"):
        load_network(tmp_path)
    save_file(extra, tmp_path / WEIGHTS_FILE)
    with pytest.raises(HcmError, match=r"patch_embedding\.weight' is missing"):
        load_network(tmp_path)


@pytest.mark.parametrize("blocks", [(), (0, 2), (8, 12)])
def test_block_numbers_are_validated(model_directory, blocks):
    with pytest.raises(HcmError, match=r"evidence\.blocks=.* has blocks 1 to 2"):
        load_network(model_directory, blocks)


def test_other_hub_models_are_refused_without_a_request(hub_snapshot):
    with pytest.raises(HcmError, match=r"facebook/dinov2-giant is neither .*facebook/dinov2-base"):
        read_weights("facebook/dinov2-giant")


def test_a_cached_revision_is_recorded_and_loaded_once_without_a_request(hub_snapshot):
    settings = EvidenceSettings("dinov2", blocks=(2,))
    backbone = load_backbone(settings, CPU)
    assert backbone.revision == COMMIT
    assert load_backbone(replace(settings, revision=COMMIT), CPU) is backbone
    (hub_snapshot.parents[2] / "refs/main").write_text("f" * 40)
    assert read_weights(settings.backbone, COMMIT).revision == COMMIT


def test_a_truncated_cached_file_is_reported(hub_snapshot):
    hub_snapshot.write_bytes(hub_snapshot.read_bytes()[:100_000])
    with pytest.raises(HcmError, match=f"truncated or damaged .*delete {hub_snapshot}"):
        read_weights("facebook/dinov2-small")


def test_an_interrupted_download_is_reported(tmp_path):
    class TruncatingHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", "abc")
            self.send_header("Content-Length", "1000")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    script = (
        "import time; time.sleep = lambda _: None\n"  # The hub client waits between its retries.
        "from hcm_torch.features.backbones.weights import read_weights\n"
        "read_weights('facebook/dinov2-small')"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), TruncatingHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",  # Read at import, hence the subprocess.
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert "HcmError: the download of facebook/dinov2-small failed or is incomplete" in process.stderr


def test_a_missing_file_or_package_is_reported(tmp_path, monkeypatch):
    with pytest.raises(HcmError, match=r"can't load .*model\.safetensors"):
        read_weights(str(tmp_path))
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(HcmError, match="needs its extra"):
        read_weights(str(tmp_path))


def test_bfloat16_needs_native_support_on_the_selected_device(monkeypatch):
    current_index = [0]

    @contextlib.contextmanager
    def select_device(device):
        current_index.append(device.index)
        yield
        current_index.pop()

    def is_bf16_supported(including_emulation=True):
        return including_emulation or current_index[-1] == 0

    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
    assert select_dtype(torch.device("cuda:0")) == torch.bfloat16
    assert select_dtype(torch.device("cuda:1")) == torch.float32


def test_a_registered_factory_is_cached_until_it_is_replaced():
    settings = EvidenceSettings("pixels")
    with pytest.raises(HcmError, match="evidence=pixels is unknown"):
        load_backbone(settings, CPU)
    register_evidence("pixels", lambda settings, device: Backbone(lambda rgb, _: rgb, 1, settings.backbone))
    backbone = load_backbone(settings, CPU)
    assert load_backbone(settings, CPU) is backbone
    settings.backbone = "other"
    assert load_backbone(settings, CPU).fingerprint == "other"
    register_evidence("pixels", lambda settings, device: Backbone(lambda rgb, _: rgb, 1, "v2"))
    assert load_backbone(settings, CPU).fingerprint == "v2"
