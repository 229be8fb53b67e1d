"""A batch's detections as arrays on the host, in the pixels of their images."""

from collections.abc import Sequence

import numpy as np
import torch

from hcm_torch.api.landmark_results import compute_landmark_values
from hcm_torch.api.landmarks import ComponentLandmarks
from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.detector import DetectionBatch
from hcm_torch.detection.mixture_detector import MixtureDetector
from hcm_torch.ops.filters import blur_binomial
from hcm_torch.ops.transfer import download_tensors, get_constant, upload_array
from hcm_torch.ops.transforms import get_angle, get_scale, is_mirrored, scale_pose, transform_points, translate_pose

InstanceValues = dict[str, np.ndarray]  # one row of each array of `download_detections`


def download_detections(
    detections: DetectionBatch,
    images: Sequence[DecodedImage],
    mixture: MixtureDetector,
    component: int,
    landmarks: ComponentLandmarks | None,
) -> list[InstanceValues]:
    """Return the values that a result needs of the `detections` of `component`, whose images are `images`."""
    detector = mixture.detectors[component]
    parameters = detector.parameters
    device = parameters.device
    instances = detections.instances
    units = upload_array(np.array([max(image.width, image.height) for image in images], np.float32), device)
    poses = instances.poses * units[:, None, None]
    state = instances.parses.state
    mirrored = is_mirrored(poses)
    angles = get_angle(poses)
    node_angles = (angles[:, None] + torch.where(mirrored[:, None], -state[..., 2], state[..., 2])).rad2deg()
    node_angles = (node_angles + 180) % 360 - 180
    node_angles[:, parameters.tree.get_node_slice(0)] %= 180
    node_scales = state[..., 3] * get_scale(poses)[:, None]
    node_positions = transform_points(poses, state[..., :2])
    window_to_image = translate_pose(
        scale_pose(poses, instances.output_scales), get_constant(parameters.frame[::-1], device) / -2
    )
    cell_size = np.divide(parameters.frame, instances.masks.shape[2:]).tolist()
    tensors = {
        "score": detector.calibrate_scores(detections.raw_scores),
        "mirrored": mirrored,
        "angle": angles.rad2deg(),
        "state": torch.cat([node_positions, node_angles[..., None], node_scales[..., None]], -1),
        "present": instances.parses.present,
        "energy": instances.energy,
        "to_image": translate_pose(poses, get_constant(mixture.parameters.frame[::-1], device) / -2),
        "mask_to_image": window_to_image * get_constant((*cell_size[::-1], 1), device),
        "color_models": instances.color_models,
    }
    if landmarks:
        tensors |= compute_landmark_values(landmarks, instances, tensors["score"], images, parameters)
    tensors["soft_mask"] = (blur_binomial(instances.output_masks)[:, 0] * 255).to(torch.uint8)
    arrays = download_tensors(*tensors.values())
    return [dict(zip(tensors, row, strict=True), component=np.array(component)) for row in zip(*arrays, strict=True)]
