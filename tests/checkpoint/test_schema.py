from dataclasses import fields, is_dataclass
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch

from hcm_torch.checkpoint.schema import (
    SCHEMA,
    Checkpoint,
    compute_digest,
    deserialize_value,
    get_attribute_names,
    serialize_value,
)
from hcm_torch.config.settings import EdgeSettings
from hcm_torch.features.patch_features import PatchFeatureExtractor, PatchForegroundModel


def find_dataclasses(annotation):
    """Return the dataclasses that `annotation` refers to, recursively."""
    if is_dataclass(annotation):
        hints = get_type_hints(annotation)
        return {annotation}.union(*(find_dataclasses(hints[field.name]) for field in fields(annotation)))
    return set().union(*map(find_dataclasses, get_args(annotation)))


@pytest.mark.parametrize("type_name", SCHEMA)
def test_schema_stores_every_field(type_name):
    expected = sorted(field.name for field in fields(SCHEMA[type_name][0]))
    assert sorted(get_attribute_names(type_name).values()) == expected


def test_schema_contains_every_reachable_class():
    reachable = set().union(*map(find_dataclasses, (Checkpoint, PatchFeatureExtractor, PatchForegroundModel)))
    assert reachable - {value_type for value_type, _ in SCHEMA.values()} == set()


def test_stored_key_is_independent_of_attribute_name(monkeypatch):
    monkeypatch.setitem(SCHEMA, "edge_settings", (EdgeSettings, "color stored_name=orientations"))
    content = serialize_value(EdgeSettings(color=False, orientations=5))
    assert content == {"@type": "edge_settings", "color": False, "stored_name": 5}
    assert deserialize_value(content) == EdgeSettings(color=False, orientations=5)


def test_round_trip_preserves_container_types():
    value = {"@type": "user data", "array": np.array([1, 2], np.int16), "nested": [(1, None), {"text": "é"}]}
    assert repr(deserialize_value(serialize_value(value))) == repr(value)


def test_digest_depends_on_tensor_values_and_shape_but_not_device_or_strides(device):
    tensor = torch.arange(6.0).view(2, 3)
    digest = compute_digest(serialize_value(tensor))
    assert compute_digest(serialize_value(tensor.T.contiguous().T.to(device))) == digest
    assert compute_digest(serialize_value(tensor + 1)) != digest
    assert compute_digest(serialize_value(tensor.view(3, 2))) != digest
