"""Images, settings and metrics that several test directories share."""

import json
import random

import numpy as np
from PIL import Image
from pytest import approx

from hcm_torch import Settings
from hcm_torch.data.annotations import Annotation
from hcm_torch.data.demo import make_background, make_demo_image


def make_images(count, first=0):
    """Return demo images. The `model` fixture is learned from the first twelve."""
    return [make_demo_image(index)[0] for index in range(first, first + count)]


def make_quick_settings(settings=None):
    """Return settings that run every stage of learning at a fraction of its cost and quality."""
    settings = settings or Settings()
    settings.bottom_up.triplet_count = 10_000
    settings.bottom_up.candidates = 60
    settings.learn.seed_count = 40
    settings.learn.hypothesis_count = 2
    settings.learn.alignment_iterations = 1
    settings.learn.refinement_iterations = 1
    settings.learn.refuse = False
    return settings


def compute_iou(a, b):
    return (a & b).sum() / max((a | b).sum(), 1)


def find_landmarks(mask):
    """Return two landmarks of a demo mask: the muzzle and the centroid."""
    y, x = np.nonzero(mask)
    faces_right = x[y.argmin()] > x.mean()  # the ear is the highest point
    tip = x == (x.max() if faces_right else x.min())
    return {"muzzle": (float(x[tip][0]) + 0.5, float(y[tip].mean()) + 0.5), "body": (float(x.mean()), float(y.mean()))}


def make_annotation(index):
    image, mask = make_demo_image(index)
    return Annotation.from_positions(f"demo {index}", image, find_landmarks(mask))


def write_labelme_file(directory, index):
    annotation = make_annotation(index)
    path = directory / f"{index}.json"
    Image.fromarray(annotation.image).save(path.with_suffix(".png"))
    shapes = [{"label": point.label, "points": [point.position], "shape_type": "point"} for point in annotation.points]
    path.write_text(json.dumps({"shapes": shapes, "imagePath": f"{index}.png", "imageData": None}))
    return path


def make_scenery(seed, size=(320, 240)):
    """Return the demo's background without an animal."""
    return make_background(random.Random(seed)).resize(size)


def make_scene(size, *placements):
    """Return an image and its masks; each placement is a demo index, a scale and a top left corner."""
    image = make_scenery(placements[0][0], size)
    masks = []
    for index, scale, corner in placements:
        source, mask = map(Image.fromarray, make_demo_image(index))
        box = mask.getbbox()
        extent = (round(scale * (box[2] - box[0])), round(scale * (box[3] - box[1])))
        alpha = mask.convert("L").resize(extent, box=box)
        full_mask = Image.new("L", size)
        image.paste(source.resize(extent, box=box), corner, alpha)
        full_mask.paste(alpha, corner)
        masks.append(np.asarray(full_mask) > 127)
    return image, masks


def compute_demo_iou(model, count=12, first=100):
    """Return the mean IoU on demo images that are in no training set."""
    results = model.detect(make_images(count, first))
    return np.mean([compute_iou(result.mask, make_demo_image(index)[1]) for index, result in enumerate(results, first)])


def assert_results_close(a, b):
    """Assert that two results are equal up to rounding."""
    assert (a.width, a.height, len(a.detections)) == (b.width, b.height, len(b.detections))
    assert (a.instances != b.instances).mean() < 1e-3
    assert [detection.score for detection in a.detections] == approx(
        [detection.score for detection in b.detections], abs=5e-3
    )
