import csv
import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hcm_torch.export.coco import write_coco
from hcm_torch.export.csv_export import write_csv

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture
def results(make_result):
    two_landmarks = {"landmarks": {"p10": (9, 8), "p2": (5, 6)}, "landmark_scores": {"p10": 0.25, "p2": 0.5}}
    two_landmarks |= {"landmark_errors": {"p10": 1.5}, "given_landmarks": ("p2",)}
    one_landmark = {"landmarks": {"p10": (40, 30)}, "landmark_scores": {"p10": 0.75}}
    return {
        "é.jpg": make_result((2, 3, 12, 18), **two_landmarks),
        "bad.jpg": make_result(size=(0, 0), error="damaged"),
        "none.jpg": make_result(),
        "two.jpg": make_result((30, 20, 80, 60), (0, 0, 20, 10), **one_landmark),
    }


def make_ground_truth(objects):
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}, "images": [{"id": n, "width": 80, "height": 60} for n in (1, 3, 4)]}
    ground_truth.dataset |= {"categories": [{"id": 1}], "annotations": []}
    for annotation_id, (image, (x, y, width, height), keypoints) in enumerate(objects, 1):
        mask = np.zeros((60, 80), np.uint8, order="F")
        mask[y : y + height, x : x + width] = 1
        ground_truth.dataset["annotations"].append(
            {"id": annotation_id, "image_id": image, "category_id": 1, "iscrowd": 0, "area": width * height}
            | {"bbox": [x, y, width, height], "segmentation": coco_mask.encode(mask)}
            | {"keypoints": keypoints, "num_keypoints": 1}
        )
    ground_truth.createIndex()
    return ground_truth


@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints"])
@pytest.mark.parametrize(("as_results", "use_polygons"), [(False, False), (True, False), (False, True)])
def test_pycocotools_evaluates_the_file(results, write_results, iou_type, as_results, use_polygons):
    path = write_coco(write_results(results), use_polygons)
    objects = [
        (1, (2, 3, 10, 15), [5, 6, 2, 9, 8, 2]),
        (4, (30, 20, 50, 40), [0, 0, 0, 40, 30, 2]),
        (4, (0, 0, 20, 10), [0, 0, 0, 40, 30, 2]),
        (3, (5, 5, 20, 20), [9, 9, 2, 0, 0, 0]),  # missed
    ]
    ground_truth = make_ground_truth(objects)
    predictions = ground_truth.loadRes(json.loads(path.read_text())["annotations"]) if as_results else COCO(path)
    evaluation = COCOeval(ground_truth, predictions, iou_type)
    evaluation.params.kpt_oks_sigmas = np.full(2, 0.05)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    # Polygons approximate the masks, so they are compared at IoU 0.75 instead of up to 0.95.
    assert evaluation.stats[2 if use_polygons else 0] == pytest.approx(0.75, abs=0.01)


def test_coco_contains_images_masks_and_keypoint_names(results, write_results):
    coco = COCO(write_coco(write_results(results)))
    assert {key: image["file_name"] for key, image in coco.imgs.items()} == {1: "é.jpg", 3: "none.jpg", 4: "two.jpg"}
    assert coco.cats[1]["keypoints"] == ["p2", "p10"]
    assert np.array_equal(coco.annToMask(coco.anns[3]), results["two.jpg"].instances == 2)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_csv_has_one_row_per_detection(results, write_results):
    assert [",".join(row) for row in read_csv(write_csv(write_results(results)))] == [
        "id,image,instance,score,left,top,right,bottom,area,angle,mirrored,p2.x,p2.y,p2.score,p10.x,p10.y,p10.score,"
        "p2.error,p2.given,p10.error,p10.given,component,class",
        "1,é.jpg,1,0.9,2.0,3.0,12.0,18.0,150,-3.0,0,5.0,6.0,0.5,9.0,8.0,0.25,,1,1.5,0,0,object",
        "2,two.jpg,1,0.9,30.0,20.0,80.0,60.0,2000,-3.0,0,,,,40.0,30.0,0.75,,,,0,0,object",
        "3,two.jpg,2,0.8,0.0,0.0,20.0,10.0,200,-3.0,0,,,,40.0,30.0,0.75,,,,0,0,object",
    ]


@pytest.mark.parametrize("name", ["=1+1.jpg", "+1.jpg", "-1.jpg", "@a.jpg", "\t=1.jpg", " =1.jpg", '=a","b\n.jpg'])
def test_csv_escapes_formulas_in_names_and_labels(make_result, write_results, name):
    result = make_result((0, 0, 5, 5), landmarks={name: (1, 2)}, landmark_scores={name: 1})
    header, row = read_csv(write_csv(write_results({name: result})))
    assert (row[1], header[11]) == (f"'{name}", f"'{name}.x")


def test_exports_of_a_run_without_detections_are_empty(make_result, write_results):
    context = write_results({"a.jpg": make_result()})
    assert json.loads(write_coco(context).read_text())["annotations"] == []
    assert len(read_csv(write_csv(context))) == 1


def test_coco_polygons_and_class_names(results, write_results):
    coco = COCO(write_coco(write_results(results, class_names=["wing"]), use_polygons=True))
    assert coco.cats[1]["name"] == "wing"
    (polygon,) = coco.anns[2]["segmentation"]
    assert len(polygon) <= 16
    assert (coco.annToMask(coco.anns[2]) != (results["two.jpg"].instances == 1)).sum() < 0.03 * 2000


def test_csv_measurements_use_each_image_scale(make_result, write_results):
    complete = make_result((10, 10, 40, 50), landmarks={"a": (0, 0), "b": (6, 8)})
    incomplete = make_result((10, 10, 40, 50), landmarks={"a": (0, 0)})
    results = {"a.jpg": complete, "b.jpg": incomplete, "c.jpg": complete}
    header, *rows = read_csv(write_csv(write_results(results, image_scales={"a.jpg": 0.5, "b.jpg": 2.0})))
    assert header[-6:-2] == ["scale", "scaled_area", "scaled_length", "scaled_centroid_size"]
    assert list(map(float, rows[0][-6:-2])) == pytest.approx([0.5, 300, 25, 0.5 * 50**0.5], rel=1e-4)
    assert list(map(float, rows[1][-6:-3])) == pytest.approx([2, 4800, 100], rel=1e-4)
    assert rows[1][-3] == ""
    assert rows[2][-6:-2] == [""] * 4
