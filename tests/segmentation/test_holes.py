import torch

from hcm_torch.segmentation.holes import fill_holes


def test_only_enclosed_holes_that_the_shape_prior_lacks_are_filled(device):
    shape_prior = torch.ones(1, 1, 64, 64, device=device)
    shape_prior[..., 8:28, 8:28] = 0
    expected = torch.ones(2, 1, 64, 64, device=device)
    expected[..., 12:24, 12:24] = 0  # a real hole
    expected[0, :, 40:, 10:20] = 0  # a concavity that reaches the frame's border
    masks = expected.clone()
    masks[..., 40:50, 40:50] = 0
    assert torch.equal(fill_holes(masks, shape_prior, 0.6), expected)
