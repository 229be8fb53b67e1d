"""Learning and detection with a registered backbone."""

import pytest
import torch.nn.functional as F

import hcm_torch
from hcm_torch import Backbone, EvidenceSettings, HcmError, SearchSettings, Settings
from tests.api.samples import make_annotation, make_images, make_quick_settings


def describe_pixels(rgb, patch_indices):
    return F.pixel_unshuffle(F.avg_pool2d(rgb, 2) - 0.5, 4)


def test_checkpoint_follows_moved_weights_and_refuses_different_ones(tmp_path):
    fingerprints = {"original": "a", "moved": "a", "different": "b"}
    hcm_torch.register_evidence(
        "test_pixels", lambda settings, device: Backbone(describe_pixels, 8, fingerprints[settings.backbone])
    )
    settings = make_quick_settings(Settings(evidence=EvidenceSettings("test_pixels", "original")))
    model = hcm_torch.learn(make_images(4), settings)
    model.save(tmp_path / "model.pt")

    search = SearchSettings(count=1)
    image = make_images(1, 20)[0]
    moved = hcm_torch.load(tmp_path, backbone="moved")
    result = moved.detect(image, search, moved.landmarks(make_annotation(0), search))
    assert (result.mask == model.detect(image, search).mask).all()
    assert result.detections[0].landmarks
    with pytest.raises(HcmError, match="different weights"):
        hcm_torch.load(tmp_path, backbone="different").detect(image)


def test_unknown_evidence_is_refused():
    with pytest.raises(HcmError, match="evidence=sift is unknown"):
        hcm_torch.learn(make_images(4), Settings(evidence=EvidenceSettings("sift")))
