from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import hcm_torch
from hcm_torch.detection.completion import complete_masks, favor_covering_poses
from hcm_torch.detection.template_matching import Proposals
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.ops.transforms import make_frame_grid, make_similarity, scale_pose, transform_points
from hcm_torch.segmentation.solver_pool import GraphCutSolver

SIDE = 400
BAR = (80, 160, 320, 240)
NEIGHBOR = (150, 260, 210, 310)


@pytest.fixture
def parameters(device):
    known = hcm_torch.load(Path(__file__).parents[1] / "fixtures/version1/model.pt", device).known
    features = replace(known.features, use_objectness=True)
    return replace(known, features=features, scoring=replace(known.scoring, objectness_weight=1.0))


@pytest.fixture
def images(parameters, device):
    """A bar, and a separate block of the same color."""
    image = Image.new("RGB", (SIDE, SIDE), (40, 140, 60))
    for box in BAR, NEIGHBOR:
        ImageDraw.Draw(image).rectangle(box, (200, 60, 40))
    return parameters.features.prepare_images([ResizedImage(np.asarray(image), (SIDE, SIDE))], device)


def make_poses(parameters, *frames):
    """Each of `frames` holds the center and the width of the model's frame, in pixels."""
    x, y, widths = (torch.tensor(frames, device=parameters.device) / SIDE).T
    return make_similarity(torch.stack([x, y], 1), torch.zeros_like(x), widths / parameters.frame[1])


def find_pixels_in_box(parameters, poses, box):
    grid = make_frame_grid(parameters.frame, parameters.segmentation.cut_size, poses.device)
    x, y = (SIDE * transform_points(poses[0], grid)).unbind(-1)
    return (x > box[0]) & (y > box[1]) & (x < box[2]) & (y < box[3])


def test_pose_on_the_whole_region_wins_with_the_score_of_the_best_part(parameters, images, device):
    poses = make_poses(parameters, (130, 200, 110), (200, 205, 300), (200, 205, 300))
    proposals = Proposals(poses[None], torch.tensor([[1.5, 1.4, -torch.inf]], device=device))
    scores = favor_covering_poses(images, proposals, parameters).scores[0].tolist()
    assert scores[0] < scores[1] == pytest.approx(1.5)
    assert scores[2] == -torch.inf


def test_mask_extends_beyond_the_frame_over_the_connected_region_alone(parameters, images):
    poses = make_poses(parameters, (170, 200, 150))
    masks = find_pixels_in_box(parameters, poses, (110, 160, 220, 240))[None, None].float()
    completed, scales, _ = complete_masks(images, poses, masks, parameters, GraphCutSolver())
    expected = find_pixels_in_box(parameters, scale_pose(poses, scales), BAR)
    is_foreground = completed[0, 0] > 0
    assert scales.item() >= 2
    assert (is_foreground & expected).sum() / (is_foreground | expected).sum() > 0.9
    assert not (is_foreground & find_pixels_in_box(parameters, scale_pose(poses, scales), NEIGHBOR)).any()
