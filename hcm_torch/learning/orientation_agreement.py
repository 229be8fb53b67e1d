"""A permutation test for a common object: do the salient regions of the images agree in how they are oriented?

Unrelated images resemble each other as much after some of them are rotated by quarter turns. That null is measured on
the images themselves, and depends on no learned model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.template_matching import TemplateSearchConfig
from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.interface import FeatureExtractor, make_evidence_grid
from hcm_torch.features.rotation import FeatureRotations
from hcm_torch.learning.discovery.initialization import compute_salient_poses
from hcm_torch.ops.filters import blur_gaussian, resize_maps
from hcm_torch.ops.transfer import get_constant

FRAME = (144, 144)
CELL_COUNT = 6  # along each side of a descriptor
REGION_SIGMA = 2.0  # evidence cells by which the salient region is extended over its boundary
QUARTER_TURNS = (0.0, 90.0, 180.0, 270.0)


def _compute_descriptors(images: ImageBatch, features: FeatureExtractor) -> Tensor:
    """Return histograms [image, orientation, CELL_COUNT, CELL_COUNT] of the edgelets of each salient region."""
    poses = compute_salient_poses(images, False, TemplateSearchConfig.object_size)[:, None]
    edgelets = features.extract_leaf_features(images, poses, FRAME).edgelets
    objectness = images.sample_maps(images.objectness, poses, make_evidence_grid(FRAME, images.device))
    edgelets = edgelets * (2 * blur_gaussian(objectness, REGION_SIGMA)).clamp_max(1)
    cell_size = FRAME[0] / STRIDE / CELL_COUNT
    cells = resize_maps(blur_gaussian(edgelets, cell_size / 3), (CELL_COUNT, CELL_COUNT)).add_(1e-3).sqrt_()
    cells = cells - cells.mean(1, keepdim=True)
    # Horizontal and vertical edges prevail in any images, so only their spatial layout counts.
    return cells - cells.mean((2, 3), keepdim=True)


def compute_rotation_z_score(descriptors: Tensor) -> float:
    """Return the summed similarity of all pairs of `descriptors` [image, orientation, n, n], as a z-score.

    Under the null, each descriptor is rotated by a random number of quarter turns. Mirror images are similar.
    """
    device = descriptors.device
    _, orientation_count, side, _ = descriptors.shape
    angles = get_constant(2 * QUARTER_TURNS, device).deg2rad()
    mirrored = torch.arange(len(angles), device=device) >= len(QUARTER_TURNS)
    rotations = FeatureRotations.from_angles(angles, mirrored, orientation_count, side, orientation_count)
    rotated = F.normalize(rotations.rotate_maps(descriptors).flatten(2), dim=2)
    # [turn, image, image]
    similarities = (rotated.transpose(0, 1) @ rotated[:, 0].T).unflatten(0, (2, -1)).amax(0)
    deviations = (similarities - similarities.mean(0)).triu(1)
    return float(deviations[0].sum() / deviations.square().mean(0).sum().sqrt().clamp_min(1e-6))


def compute_orientation_agreement(images: ImageBatch, features: FeatureExtractor) -> float:
    """Return `compute_rotation_z_score` for the salient regions of `images`, or 0 without objectness."""
    return compute_rotation_z_score(_compute_descriptors(images, features)) if features.use_objectness else 0.0
