from dataclasses import fields, replace

import pytest
import torch

import hcm_torch
from hcm_torch import EvidenceSettings, Model
from hcm_torch.features.patch_codebook import PatchCodebook
from hcm_torch.features.patch_features import PatchConfig, PatchFeatureExtractor

SOURCE = EvidenceSettings(name="dinov2", backbone="weights", blocks=(8, 12), revision="first")
CHANGED_SOURCE = EvidenceSettings(name="custom", backbone="moved", blocks=(4, 12), revision="second")


@pytest.fixture
def model(version_1_path):
    return hcm_torch.load(version_1_path, "cpu")


def attach_backbone(model, source, weights_fingerprint="digest"):
    """Return `model` with a patch extractor. Fingerprints and checkpoints never load its weights."""
    base = model.known.features
    codebook = PatchCodebook(torch.zeros(2), torch.eye(2), torch.eye(2))
    features = PatchFeatureExtractor(
        base.edgelets, base.pyramid, True, source, weights_fingerprint, PatchConfig(), codebook
    )
    return Model(replace(model.known, features=features), replace(model.settings, evidence=source), model.record)


def test_fingerprint_covers_settings_and_tensors(model):
    fingerprints = {model.fingerprint}
    model.settings.search.mirror = False
    fingerprints.add(model.fingerprint)
    segmentation = model.known.segmentation
    model.known = replace(model.known, segmentation=replace(segmentation, shape_prior=segmentation.shape_prior / 2))
    assert len({*fingerprints, model.fingerprint}) == 3


@pytest.mark.parametrize("name", [field.name for field in fields(EvidenceSettings)])
def test_fingerprint_covers_all_evidence_settings_except_path(model, name):
    changed = attach_backbone(model, replace(SOURCE, **{name: getattr(CHANGED_SOURCE, name)}))
    assert (changed.fingerprint == attach_backbone(model, SOURCE).fingerprint) == (name == "backbone")


def test_fingerprint_covers_backbone_weights(model):
    assert attach_backbone(model, SOURCE, "other").fingerprint != attach_backbone(model, SOURCE).fingerprint


def test_loading_with_new_backbone_path_preserves_fingerprint(model, tmp_path):
    model = attach_backbone(model, SOURCE)
    model.save(tmp_path / "model.pt")
    loaded = hcm_torch.load(tmp_path, "cpu", backbone="moved")
    assert loaded.settings.evidence == loaded.known.features.get_source() == replace(SOURCE, backbone="moved")
    assert loaded.fingerprint == model.fingerprint
