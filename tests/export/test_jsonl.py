import dataclasses
import json

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from hcm_torch.export.jsonl import make_row
from hcm_torch.export.rle import decode_mask_crop, encode_instances


def test_row_is_rounded_json(make_result):
    result = make_result((2, 3, 12, 8), landmarks={"eye": (np.float32(4.126), 5)}, landmark_scores={"eye": 0.5})
    row = json.loads(json.dumps(make_row(result, "a/b.jpg", "masks/a/b.png")))
    (detection,) = row.pop("detections")
    assert row == {"image": "a/b.jpg", "width": 80, "height": 60, "mask": "masks/a/b.png"}
    assert detection.pop("segmentation")["size"] == [60, 80]
    state = {"x": 12.3, "y": 5.7, "angle": 35.0, "scale": 1.234}
    assert detection == {
        "score": 0.9,
        "box": [2, 3, 12, 8],
        "mirrored": False,
        "angle": -3.0,
        "component": 0,
        "class": "object",
        "leaves": [[12.3, 5.7, 35.0], None],
        "parts": [{"id": "1.0", "parent": "2.0", **state}, {"id": "2.0", "parent": None, **state}],
        "landmarks": {"eye": [4.13, 5]},
        "landmark_scores": {"eye": 0.5},
        "area": 50,
    }


def test_unreadable_image_has_a_row_without_a_mask(make_result):
    row = make_row(make_result(size=(0, 0), error="damaged"), "a.jpg", "masks/a.png")
    assert row == {"image": "a.jpg", "width": None, "height": None, "mask": None, "detections": [], "error": "damaged"}


@settings(derandomize=True, deadline=None)
@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.integers(0, 2)), st.integers(1, 60)
)
@example(np.ones((3, 3), np.uint8), 1)
@example(np.eye(4, dtype=np.uint8), 700)
def test_run_lengths_equal_those_of_pycocotools(labels, zoom):
    instances = labels.repeat(zoom, 0).repeat(zoom, 1)
    for instance_id, detection in enumerate(encode_instances(instances, 2), 1):
        expected = coco_mask.encode(np.asfortranarray(instances == instance_id))
        assert detection["segmentation"] == {"size": expected["size"], "counts": expected["counts"].decode()}
        assert detection["area"] == coco_mask.area(expected)
        crop, (left, top) = decode_mask_crop(detection["segmentation"])
        assert [left, top, *crop.shape[::-1]] == coco_mask.toBbox(expected).tolist()
        assert np.array_equal(crop, instances[top : top + len(crop), left : left + crop.shape[1]] == instance_id)


def test_each_of_1000_instances_is_encoded():
    instances = np.random.default_rng(0).integers(0, 1001, (50, 60)).astype(np.uint16)
    for instance_id, encoding in enumerate(encode_instances(instances, 1000), 1):
        expected = coco_mask.encode(np.asfortranarray(instances == instance_id))
        assert encoding["segmentation"]["counts"] == expected["counts"].decode()


def test_row_has_the_warnings_and_the_best_rejected_score(make_result):
    result = dataclasses.replace(make_result(), warnings=("page 2 was skipped",), best_rejected_score=np.float32(0.3))
    row = json.loads(json.dumps(make_row(result, "a.tif", None)))
    assert row["warnings"] == ["page 2 was skipped"]
    assert row["best_rejected_score"] == 0.3


def test_given_landmarks_are_not_rounded(make_result):
    landmarks = {"eye": (4.123456, 5.0), "ear": (7.123456, 8.0)}
    result = make_result((2, 3, 12, 8), landmarks=landmarks, landmark_errors={"ear": 1.234}, given_landmarks=("eye",))
    (detection,) = make_row(result, "a.jpg", None)["detections"]
    assert detection["landmarks"] == {"eye": [4.123456, 5], "ear": [7.12, 8]}
    assert detection["landmark_errors"] == {"ear": 1.23}
    assert detection["given_landmarks"] == ["eye"]
