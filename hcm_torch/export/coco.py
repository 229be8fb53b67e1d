"""`coco.json`: the detections as a COCO data set, with boxes, masks and keypoints."""

import json
from pathlib import Path

from hcm_torch.export.context import ExportContext
from hcm_torch.export.jsonl import Row, read_rows, read_sorted_landmark_names
from hcm_torch.export.polygons import trace_polygons
from hcm_torch.files import write_atomically


def write_coco(context: ExportContext, use_polygons: bool = False) -> Path:
    """Convert `results.jsonl` to `coco.json`, streaming the annotations. An image's id is its 1-based line number.

    Masks are run-length encoded, or with `use_polygons`, approximated by polygons.
    """
    output_directory = context.output_directory
    landmark_names = read_sorted_landmark_names(output_directory)
    keypoint_fields = {"keypoints": landmark_names, "skeleton": []} if landmark_names else {}
    categories = [
        {"id": category_id, "name": name, "supercategory": "object", **keypoint_fields}
        for category_id, name in enumerate(context.classes, 1)
    ]
    path = output_directory / "coco.json"
    images = []
    annotation_count = 0
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="ascii") as file:
        file.write('{"info": {"description": "Detections by hcm_torch"}, "licenses": [],\n')
        file.write(f'"categories": {json.dumps(categories)},\n"annotations": [')
        for image_id, row in enumerate(read_rows(output_directory), 1):
            if row.get("error"):
                continue
            size = {"width": row["width"], "height": row["height"]}
            images.append(json.dumps({"id": image_id, "file_name": row["image"], **size}))
            for detection in row["detections"]:
                file.write(",\n" if annotation_count else "\n")
                annotation_count += 1
                ids = {
                    "id": annotation_count,
                    "image_id": image_id,
                    "category_id": context.get_class_index(detection) + 1,
                }
                file.write(json.dumps(ids | _make_annotation(detection, landmark_names, use_polygons)))
        file.write('],\n"images": [\n' + ",\n".join(images) + "]}\n")
    return path


def _make_annotation(detection: Row, landmark_names: list[str], use_polygons: bool) -> Row:
    left, top, right, bottom = detection["box"]
    annotation = {
        "iscrowd": 0,
        "score": detection["score"],
        "bbox": [left, top, round(right - left, 1), round(bottom - top, 1)],
        "area": detection["area"],
        "segmentation": detection["segmentation"],
    }
    if use_polygons:
        annotation["segmentation"] = [polygon.ravel().tolist() for polygon in trace_polygons(detection["segmentation"])]
    if landmark_names:
        landmarks = detection.get("landmarks", {})
        keypoints = [[*landmarks[name], 2] if name in landmarks else [0, 0, 0] for name in landmark_names]
        annotation["keypoints"] = [value for keypoint in keypoints for value in keypoint]
        annotation["num_keypoints"] = len(landmarks)
    return annotation
