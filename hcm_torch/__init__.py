"""Learn a hierarchical compositional model from unlabeled images, then detect, parse and segment its object.

The API is imported on first use, so that a graph-cut worker need not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hcm_torch.api.landmarks import Landmarks
    from hcm_torch.api.model import Model, load
    from hcm_torch.api.training import learn
    from hcm_torch.config.settings import EvidenceSettings, LearnSettings, SearchSettings, Settings
    from hcm_torch.errors import HcmError, NoObjectError, PhotoError
    from hcm_torch.features.backbones.registry import Backbone, register_evidence
    from hcm_torch.results import Detection, Result

__all__ = [
    "Backbone",
    "Detection",
    "EvidenceSettings",
    "HcmError",
    "Landmarks",
    "LearnSettings",
    "Model",
    "NoObjectError",
    "PhotoError",
    "Result",
    "SearchSettings",
    "Settings",
    "learn",
    "load",
    "register_evidence",
]
_MODULES = ("errors", "config.settings", "results", "features.backbones.registry", "api.model", "api.training")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if value := getattr(import_module(f"{__name__}.{module}"), name, None):
                return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
