import dataclasses
from operator import attrgetter

import numpy as np
import pytest
import torch

import hcm_torch
from hcm_torch.checkpoint.migration_v1 import migrate_version_1
from hcm_torch.checkpoint.schema import VERSION, compute_digest, serialize_value
from hcm_torch.config.settings import validate_settings
from hcm_torch.data.demo import make_demo_image


@pytest.fixture
def content(version_1_path):
    return torch.load(version_1_path, weights_only=True)["content"]


@pytest.fixture
def load_content(tmp_path):
    """A function that writes version 1 content with a valid digest, and loads it."""

    def write_and_load(content):
        stored = {"format": "hcm_torch", "version": 1, "digest": compute_digest(content), "content": content}
        torch.save(stored, tmp_path / "edited.pt")
        return hcm_torch.load(tmp_path / "edited.pt", "cpu")

    return write_and_load


def test_masks_and_scores_match_the_release(version_1_path, device):
    expected = np.load(version_1_path.with_name("expected.npz"))
    images = [make_demo_image(int(index))[0] for index in expected["demo_indices"]]
    results = hcm_torch.load(version_1_path, device).detect(images)
    masks = np.stack([result.mask for result in results])
    ious = (masks & expected["masks"]).sum((1, 2)) / (masks | expected["masks"]).sum((1, 2))
    assert ious.mean() > 0.98  # Rounding differs between processors.
    assert [result.detections[0].score for result in results] == pytest.approx(expected["scores"], abs=0.02)


def test_settings_record_and_metadata_are_loaded(content, load_content):
    content["origin"] = {"data": {"name": "demo", "draw": None}}
    model = load_content(content)
    assert model.metadata == {"data": {"name": "demo", "draw": None}}
    assert validate_settings(model.settings) == model.settings
    assert model.settings.learn.seed_count == 400
    assert model.settings.evidence.blocks == (8, 12)
    assert len(model.record.used) == 12
    assert isinstance(model.record.roots[0].silhouette, np.ndarray)
    record = dataclasses.asdict(model.record)
    np.testing.assert_equal({key: record[key] for key in content["record"]}, content["record"])
    assert model.record.refusal is None


@pytest.mark.parametrize(
    ("key", "value", "attribute"),
    [
        ("search.largest", 1.5, "settings.search.max_object_size"),
        ("search.most", 5, "settings.search.max_detections"),
        ("learn.temperature", 0.5, "settings.learn.horizontal_weight"),
        ("bottom_up.share", 0.5, "settings.bottom_up.min_image_fraction"),
        ("edges.noise", 3.5, "known.features.edgelets.contrast_floor"),
        ("edges.busy", 0.25, "known.features.pyramid.local_mean_weight"),
        ("edges.cell_pixels", 7.0, "known.template.config.pixels_per_cell"),
        ("learn.margin", 0.3, "known.template.config.frame_margin"),
        ("parse.turn_step", 10.0, "known.template.config.rotation_step_degrees"),
        ("parse.reach", (1, 1, 2, 2), "known.parser.max_displacements"),
        ("parse.blend", 6.0, "known.parser.flow_sigma"),
        ("parse.rivals", 3, "known.scoring.alternative_pose_count"),
        ("segment.blend", 18.0, "known.segmentation.config.flow_sigma"),
        ("segment.smoothness", 9.0, "known.segmentation.config.cut.smoothness"),
        ("segment.regions", 2, "known.segmentation.config.color.region_count"),
        ("segment.variants", 64, "known.segmentation.config.exemplars.variant_count"),
        ("segment.matte", 0.1, "known.segmentation.config.matte.weight"),
    ],
)
def test_non_default_value_is_migrated(content, load_content, key, value, attribute):
    group, name = key.split(".")
    assert content["settings"][group][name] != value
    content["settings"][group][name] = value
    assert attrgetter(attribute)(load_content(content)) == value


@pytest.mark.parametrize("group", ["edges", "parse", "segment"])
def test_every_inference_constant_reaches_the_parameters(content, group):
    unused_keys = {"whitening_reach", "whitening_floor", "with_patches"}  # Only learning or a backbone reads these.
    original = compute_digest(migrate_version_1(content)["parameters"])
    values = content["settings"][group]
    for name in values.keys() - unused_keys:
        content["settings"][group] = values | {name: -123}
        assert compute_digest(migrate_version_1(content)["parameters"]) != original, name


def test_stored_constant_affects_detection(content, load_content):
    image, _ = make_demo_image(20)
    original_area = load_content(content).detect(image, hcm_torch.SearchSettings(count=1)).mask.sum()
    content["settings"]["segment"]["bias"] = 4.0
    assert load_content(content).detect(image, hcm_torch.SearchSettings(count=1)).mask.sum() > 1.05 * original_area


def test_migrated_model_is_saved_in_current_version(version_1_path, tmp_path):
    model = hcm_torch.load(version_1_path, "cpu")
    model.save(tmp_path / "model.pt")
    loaded = hcm_torch.load(tmp_path, "cpu")
    assert torch.load(tmp_path / "model.pt", weights_only=True)["version"] == VERSION
    assert loaded.fingerprint == model.fingerprint
    assert compute_digest(serialize_value(loaded.record)) == compute_digest(serialize_value(model.record))
