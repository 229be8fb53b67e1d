import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hcm_torch.ops import transforms
from hcm_torch.ops.transforms import transform_points

pose_components = st.tuples(st.floats(-9, 9), st.floats(-9, 9), st.floats(-3, 3), st.floats(0.2, 5), st.booleans())
POINTS = torch.tensor([[0.0, 0], [1, 2], [-3, 0.5]], dtype=torch.float64)


def make_pose(x, y, angle, scale, mirrored):
    values = torch.tensor([x, y, angle, scale], dtype=torch.float64)
    return transforms.make_similarity(values[:2], values[2], values[3], torch.tensor(mirrored))


def test_similarity_mirrors_then_rotates_then_scales_then_translates():
    assert_close(transform_points(make_pose(10, 20, math.pi / 2, 2, True), POINTS[1:2]), POINTS.new_tensor([[6, 18]]))


@given(pose_components)
def test_accessors_recover_pose_components(components):
    pose = make_pose(*components)
    assert_close((float(transforms.get_angle(pose)), float(transforms.get_scale(pose))), components[2:4])
    assert transforms.is_mirrored(pose) == components[4]


@given(pose_components, pose_components)
def test_composition_equals_sequential_application(outer_components, inner_components):
    outer = make_pose(*outer_components)
    inner = make_pose(*inner_components)
    expected = transform_points(outer, transform_points(inner, POINTS))
    assert_close(transform_points(transforms.compose_transforms(outer, inner), POINTS), expected)


@given(pose_components)
def test_inverse_restores_points(components):
    pose = make_pose(*components)
    assert_close(transform_points(transforms.invert_similarity(pose), transform_points(pose, POINTS)), POINTS)


@given(pose_components)
def test_translation_is_in_frame_coordinates(components):
    pose = make_pose(*components)
    expected = transform_points(pose, POINTS + POINTS[1])
    assert_close(transform_points(transforms.translate_pose(pose, POINTS[1]), POINTS), expected)


def test_frame_grid_contains_cell_centers(device):
    assert transforms.make_frame_grid((4, 12), (2, 2), device).tolist() == [[[-3, -1], [3, -1]], [[-3, 1], [3, 1]]]


def test_sampling_at_cell_centers_is_identity(device):
    maps = torch.arange(24.0, device=device).view(1, 2, 3, 4)
    assert_close(transforms.sample_maps(maps, transforms.make_grid((3, 4), device, 2.0)[None], 2.0), maps)
