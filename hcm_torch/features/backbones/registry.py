"""Registry and cache of backbones: DINOv2, and any that a user registers."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcm_torch.config.settings import EvidenceSettings
from hcm_torch.errors import HcmError
from hcm_torch.features.backbones.dinov2 import build_dinov2, select_dtype
from hcm_torch.features.backbones.weights import compute_fingerprint, read_weights

CACHE_SIZE = 2  # Number of backbones that stay loaded.


@dataclass(frozen=True)
class Backbone:
    """A patch feature extractor.

    `describe(rgb, patch_indices)` maps `rgb` [n, 3, H, W] in [0, 1] to features [n, feature, H / patch, W / patch].
    `patch_indices` is None, or the row-major indices [n, k] of the only patches that the caller reads.
    """

    describe: Callable[[Tensor, Tensor | None], Tensor]
    patch: int  # Side of a patch in pixels.
    fingerprint: str  # Must change whenever the features do.
    revision: str | None = None  # Hub commit from which the weights were loaded.


BackboneFactory = Callable[[EvidenceSettings, torch.device], Backbone]


def _create_dinov2(settings: EvidenceSettings, device: torch.device) -> Backbone:
    weights = read_weights(settings.backbone, settings.revision)
    network = build_dinov2(weights, tuple(settings.blocks), device, select_dtype(device))
    return Backbone(network, network.patch_size, compute_fingerprint(weights.tensors), weights.revision)


_factories: dict[str, BackboneFactory] = {"dinov2": _create_dinov2}
_cache: deque[tuple[EvidenceSettings, torch.device, Backbone]] = deque(maxlen=CACHE_SIZE)
_lock = threading.RLock()  # Reentrant, so that a factory can wrap another backbone.


def register_evidence(name: str, factory: BackboneFactory) -> None:
    """Make `EvidenceSettings(name=name)` use the backbone that `factory(settings, device)` returns."""
    with _lock:
        _factories[name] = factory
        _cache.clear()


def load_backbone(settings: EvidenceSettings, device: torch.device) -> Backbone:
    """Return the backbone that `settings` selects, on `device`. Repeated calls return a cached instance."""
    settings = replace(settings, blocks=tuple(settings.blocks))  # A copy: the caller may modify its settings later.
    with _lock:
        for cached_settings, cached_device, backbone in _cache:
            pinned_settings = replace(cached_settings, revision=backbone.revision)
            if device == cached_device and settings in (cached_settings, pinned_settings):
                return backbone
        if settings.name not in _factories:
            names = " or ".join(["edges", *_factories])
            raise HcmError(f"evidence={settings.name} is unknown; use {names}, or call register_evidence first")
        backbone = _factories[settings.name](replace(settings), device)
        _cache.append((settings, device, backbone))
        return backbone
