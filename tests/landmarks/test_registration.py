import torch
from hypothesis import given
from hypothesis import strategies as st

from hcm_torch.landmarks.descriptors import CELL_SIZE
from hcm_torch.landmarks.registration import RegistrationTemplates, compute_warp_basis, estimate_warps, invert_warps
from hcm_torch.ops.transforms import make_grid, transform_points

FRAME = (96, 128)
CPU = torch.device("cpu")


@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-0.15, 0.15), st.floats(0.85, 1.15))
def test_affine_warp_is_recovered(x, y, shear, stretch):
    anchors = make_grid((6, 8), CPU, 9).flatten(0, 1)
    expected = transform_points(torch.tensor([[stretch, shear, x], [0, 1, y]]), anchors)
    cells = make_grid((FRAME[0] // CELL_SIZE, FRAME[1] // CELL_SIZE), CPU, CELL_SIZE)
    similarity = torch.exp(-(cells - expected[:, None, None]).square().sum(-1) / 72)[None] - 1
    templates = RegistrationTemplates.from_anchors(anchors[None], torch.zeros(1, len(anchors), 0), FRAME)
    warps, fit = estimate_warps(templates, similarity[None], templates.anchors[None])
    assert (anchors + templates.warp_basis[0] @ warps[0, 0] - expected).norm(dim=1).max() < 1.5
    assert fit.item() > -0.1


def test_inverted_warps_recover_the_source_points():
    sources = make_grid((6, 8), CPU, 9).flatten(0, 1)
    basis = compute_warp_basis(sources, FRAME)
    # A warp of a whole standard deviation can fold, and then has no inverse.
    warps = 0.5 * torch.randn(5, basis.shape[1], 2, generator=torch.Generator().manual_seed(0))
    warped = sources + basis @ warps
    assert (warped - sources).norm(dim=-1).mean() > 3
    assert (invert_warps(warped, warps, FRAME) - sources).norm(dim=-1).max() < 0.2
