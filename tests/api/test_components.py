"""Inference with a model of two components; see the fixture `mixture_checkpoint`."""

from dataclasses import replace

import numpy as np
import pytest

import hcm_torch
from hcm_torch import HcmError, SearchSettings
from hcm_torch.data.annotations import Annotation, LabeledPoint
from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.image_io import read_image
from hcm_torch.detection import detector as detector_module
from hcm_torch.detection.mixture import join_components
from hcm_torch.detection.mixture_detector import MixtureDetector
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.landmarks.component_assignment import split_annotation
from tests.api.samples import compute_iou, find_landmarks, make_scenery


@pytest.fixture
def mixture(mixture_checkpoint):
    return hcm_torch.load(mixture_checkpoint)


@pytest.fixture(scope="module")
def views(mixture_checkpoint):
    """An image and its mask for each component."""
    model = hcm_torch.load(mixture_checkpoint)
    image, mask = make_demo_image(20)
    pairs = [(image, mask), (image[:, ::-1], mask[:, ::-1])]
    single = hcm_torch.Model(replace(model.known.components[0], mirror_penalty=0.0), model.settings, model.record)
    return pairs[::-1] if single.detect(image).detections[0].mirrored else pairs


@pytest.fixture(scope="module")
def scene(views):
    """Both views side by side, with the mask of each."""
    (left, left_mask), (right, right_mask) = views
    masks = [np.hstack([left_mask, right_mask & False]), np.hstack([left_mask & False, right_mask])]
    return np.hstack([left, right]), masks


def test_each_instance_is_reported_once_with_its_component(mixture, views, scene):
    *results, both, empty = mixture.detect([views[1][0], views[0][0], scene[0], make_scenery(0)])
    for component, result in zip((1, 0), results, strict=True):
        assert [(detection.component, detection.class_name) for detection in result.detections] == [
            (component, f"component_{component}")
        ]
        assert compute_iou(result.mask, views[component][1]) > 0.85
    assert sorted(detection.component for detection in both.detections) == [0, 1]
    assert both.detections[0].score >= both.detections[1].score
    for index, detection in enumerate(both.detections, 1):
        assert compute_iou(both.instances == index, scene[1][detection.component]) > 0.8
    assert not empty.detections
    assert empty.best_rejected_score < 0.5


def test_a_parse_covers_the_root_and_one_component_of_the_tree(mixture, views):
    structure = mixture.structure
    assert structure.alternative[structure.parent == len(structure.ids) - 1].tolist() == [0, 1]
    assert len(mixture.known.tree.mean) == len(structure.ids) - structure.leaf_count
    for component, (image, _) in enumerate(views):
        (detection,) = mixture.detect(image).detections
        is_own = structure.component == component
        assert set(structure.component[detection.present]) == {component, -1}
        assert detection.present[is_own & (structure.level == 0)].mean() > 0.7
        assert detection.present[structure.parent[:-1]][detection.present[:-1]].all()
        assert detection.energy.data[is_own].any()
        assert not detection.energy.data[~is_own].any()
        expected = structure.state[:, :2] @ detection.to_photo[:, :2].T + detection.to_photo[:, 2]
        offsets = (detection.state[:, :2] - expected)[detection.present & is_own] / detection.state[-1, 3]
        assert np.abs(offsets.mean(0)).max() < 2  # model pixels; the frames' corners are 8 apart
        subtree = structure.select_component(component)
        assert list(mixture.proposals(image)) == subtree.ids[subtree.leaf_count :]


def test_classes_name_join_and_drop_components(mixture, views, scene):
    joined = mixture.detect(scene[0], classes=["deer", "deer"])
    assert [detection.class_name for detection in joined.detections] == ["deer", "deer"]
    both, dropped = mixture.detect([scene[0], views[0][0]], classes=[None, "deer"])
    assert [(detection.component, detection.class_name) for detection in both.detections] == [(1, "deer")]
    assert not dropped.detections  # although component 1 is above the threshold there
    forced = mixture.detect(views[0][0], SearchSettings(count=1), classes=[None, "deer"])
    assert [detection.component for detection in forced.detections] == [1]
    assert forced.detections[0].score > 0.5


def test_limits_apply_to_all_components_together(mixture, scene):
    assert len(mixture.detect(scene[0], SearchSettings(count=1)).detections) == 1
    limited = mixture.detect(scene[0], SearchSettings(max_detections=1))
    assert len(limited.detections) == 1
    assert "search.max_detections=1" in limited.warnings[0]


@pytest.mark.parametrize(
    ("classes", "message"),
    [("deer", "which has 2"), (["a", " "], "non-empty names"), (["a", 1], "non-empty names"), ([None] * 2, "one name")],
)
def test_invalid_classes_are_refused(mixture, classes, message):
    with pytest.raises(HcmError, match=message):
        mixture.stream([], classes=classes)


def test_pyramids_are_shared_and_a_weak_template_is_not_parsed(mixture, views, monkeypatch):
    first, second = mixture.known.components
    inverted = replace(second, template=replace(second.template, cells=-second.template.cells))
    calls = []

    def record_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs))

    record_calls(FeatureExtractor, "compute_pyramid")
    record_calls(detector_module, "score_proposals")
    record_calls(detector_module, "segment_instances")
    hcm_torch.Model(first, mixture.settings, mixture.record).detect(views[0][0])
    expected = sorted(calls)
    calls.clear()
    result = hcm_torch.Model(join_components([inverted, first]), mixture.settings, mixture.record).detect(views[0][0])
    assert [detection.component for detection in result.detections] == [1]
    assert sorted(calls) == expected


def test_landmarks_go_only_to_the_component_of_their_reference(mixture, views, scene):
    image, mask = views[1]
    landmarks = mixture.landmarks(Annotation.from_positions("reference", image, find_landmarks(mask)))
    detections = {detection.component: detection for detection in mixture.detect(scene[0], None, landmarks).detections}
    assert not detections[0].landmarks
    for name, expected in find_landmarks(scene[1][1]).items():
        assert detections[1].landmarks[name] == pytest.approx(expected, abs=8)


def test_groups_of_one_annotation_go_to_their_own_components(mixture, scene):
    image, masks = scene
    points = tuple(LabeledPoint(f"body{k}", find_landmarks(masks[k])["body"], group_id=str(k)) for k in (1, 0))
    detector = MixtureDetector(mixture.known, mixture.settings.search)
    annotations = split_annotation(Annotation("reference", image, points), read_image(image), detector)
    assert {index: annotation.points for index, annotation in annotations.items()} == {0: points[1:], 1: points[:1]}
