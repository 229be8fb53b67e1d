import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from hcm_torch.detection.template_matching import TemplateSearchConfig
from hcm_torch.learning.discovery.initialization import get_shape_prior_size
from hcm_torch.learning.frames import MAX_LENGTH_RATIO, fit_frames, make_cell_centers, resample_shapes
from hcm_torch.ops.transforms import make_grid

CONFIG = TemplateSearchConfig()
FRAMES = torch.tensor([[160.0, 96.0], [96.0, 160.0]])


@given(st.floats(16, 70), st.floats(16, 70), st.floats(-10, 10), st.floats(-10, 10))
def test_box_is_centered_at_the_standard_size_whatever_its_frame(width, height, x, y):
    offsets = make_cell_centers(FRAMES, (320, 320)) - torch.tensor([x, y])
    shapes = (offsets.abs() < torch.tensor([width, height]) / 2).all(-1)[:, None].float()
    poses, frames = fit_frames(shapes, FRAMES, CONFIG)
    size = get_shape_prior_size(CONFIG)
    assert frames.max() <= min(size)

    points = make_grid(size, FRAMES.device)
    for shape in resample_shapes(shapes, FRAMES, size, poses)[:, 0]:
        inside = points[shape > 0.5]
        box = inside.amax(0) - inside.amin(0) + 1
        assert inside.mean(0).tolist() == approx([0, 0], abs=1)
        assert float(box[0] / box[1]) == approx(width / height, rel=0.15)
        object_size = max(box.prod().sqrt(), box.max() / MAX_LENGTH_RATIO)
        assert float(object_size) == approx(CONFIG.object_size, rel=0.1)
