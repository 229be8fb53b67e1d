"""The landmarks of detections: their transfer on the device, and the `Detection` fields that hold them."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hcm_torch.api.landmarks import ComponentLandmarks
from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.instance_segmentation import SegmentedInstances
from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.landmarks.assignment import MAX_POINT_DISTANCE, compute_mask_distances
from hcm_torch.landmarks.image_signature import find_matching_signatures
from hcm_torch.landmarks.shape_model import apply_shape_gains, regularize_shapes
from hcm_torch.landmarks.transfer import align_instances, transfer_landmarks
from hcm_torch.ops.transforms import Size, transform_points

LANDMARK_BORDER_TOLERANCE = 0.1  # object lengths outside the image, within which a landmark is moved to the border
MAX_CPU_BATCH_SIZE = 2  # instances
MAX_GPU_BATCH_SIZE = 32


def compute_landmark_values(
    landmarks: ComponentLandmarks,
    instances: SegmentedInstances,
    scores: Tensor,
    images: Sequence[DecodedImage],
    parameters: ModelParameters,
) -> dict[str, Tensor]:
    """Return tensors [instance, ...] for `build_landmark_fields`, in the pixels of each instance's image.

    `images` holds the image of each of `instances`, and `scores` [instance] are their calibrated scores.
    """
    device = parameters.device
    model = landmarks.model.to(device)
    exemplars = landmarks.exemplars.to(device)
    is_usable = landmarks.validation.is_usable[None].to(device)
    shape_model = landmarks.validation.shape_model.to(device)
    gains = landmarks.validation.gains.to(device)
    biases = landmarks.validation.biases.to(device)
    units = scores.new_tensor([max(image.width, image.height) for image in images])[:, None, None]
    step = MAX_CPU_BATCH_SIZE if device.type == "cpu" else MAX_GPU_BATCH_SIZE
    results = []
    for start in range(0, len(images), step):
        chunk = slice(start, start + step)
        aligned = align_instances(images[chunk], instances[chunk], exemplars, parameters)
        estimates = transfer_landmarks(aligned, model, is_usable, parameters)
        poses = aligned.poses * units[chunk]
        pixel_scales = (poses[..., :2].square().sum((1, 2)) / 2).sqrt()[:, None]
        shapes = regularize_shapes(shape_model, estimates.points, estimates.uncertainty)
        shapes = apply_shape_gains(shape_model, shapes, gains) - biases
        uncertainty = (estimates.uncertainty + landmarks.validation.uncertainty_offset) * pixel_scales
        results.append((transform_points(poses, shapes), estimates.similarity, uncertainty))
    points, similarity, uncertainty = (torch.cat(values) for values in zip(*results, strict=True))
    return {
        "landmarks": points,
        "landmark_scores": similarity * scores[:, None],
        "landmark_errors": uncertainty * landmarks.validation.error_scales.to(device),
        "is_reference": _match_references(landmarks, instances, images, parameters.frame),
    }


def _match_references(
    landmarks: ComponentLandmarks, instances: SegmentedInstances, images: Sequence[DecodedImage], frame: Size
) -> Tensor:
    """Return [instance, reference]: whether the instance is the nearest to that reference's points, in its image."""
    is_reference = torch.zeros(len(images), len(landmarks.labels), dtype=torch.bool)
    signatures = [labeled.signature for labeled in landmarks.labels]
    for _, group in groupby(range(len(images)), key=lambda row: id(images[row])):
        rows = list(group)
        for index in find_matching_signatures(images[rows[0]], signatures):
            labeled = landmarks.labels[index]
            points = instances.poses.new_tensor(list(labeled.positions.values())) / max(labeled.signature.size)
            distances = compute_mask_distances(instances[rows[0] : rows[-1] + 1], points, frame).cpu()
            nearest = int(distances.mean(1).argmin())
            is_reference[rows[nearest], index] = distances[nearest].min() <= MAX_POINT_DISTANCE
    return is_reference.to(instances.poses.device)


def build_landmark_fields(
    landmarks: ComponentLandmarks, values: dict[str, np.ndarray], box: tuple[int, int, int, int], image: DecodedImage
) -> dict[str, Any]:
    """Return the landmark fields of one `Detection`, given its row of `compute_landmark_values` and its `box`."""
    given: dict[str, tuple[float, float]] = {}
    for reference_index in np.flatnonzero(values["is_reference"]):
        given |= landmarks.labels[reference_index].positions
    points = {}
    scores = {}
    errors = {}
    tolerance = LANDMARK_BORDER_TOLERANCE * max(box[2] - box[0], box[3] - box[1])
    for index, name in enumerate(landmarks.names):
        x, y = np.clip(values["landmarks"][index], 0, (image.width, image.height)).tolist()
        if name in given:
            points[name] = given[name]
            scores[name] = 1.0
            errors[name] = 0.0
        elif (overshoot := math.dist((x, y), values["landmarks"][index])) <= tolerance:
            points[name] = (x, y)
            scores[name] = float(values["landmark_scores"][index])
            errors[name] = math.hypot(values["landmark_errors"][index], overshoot)
    given_names = tuple(name for name in landmarks.names if name in given)
    return {"landmarks": points, "landmark_scores": scores, "landmark_errors": errors, "given_landmarks": given_names}
