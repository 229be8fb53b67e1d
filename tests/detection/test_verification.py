import pytest
import torch

from hcm_torch.detection import verification
from hcm_torch.detection.pose_prior import PosePrior
from hcm_torch.features.interface import make_evidence_grid

FRAME = (64, 64)


def test_descriptors_agree_after_the_flow_undoes_a_displacement(device):
    edgelets = torch.zeros(3, 8, 32, 32, device=device)
    edgelets[0, 0, 12, 8:24] = edgelets[1:, 0, 18, 8:24] = 1
    flow = make_evidence_grid(FRAME, device).repeat(3, 1, 1, 1)
    flow[1, ..., 1] += 12
    descriptors = verification.compute_edge_descriptors(edgelets, flow, torch.ones(1, 1, *FRAME, device=device))
    same, aligned, displaced = (descriptors @ descriptors[0]).tolist()
    assert (same, aligned) == pytest.approx((1, 1), abs=1e-4)
    assert displaced < 0.1


def test_relative_perimeter_rises_with_thin_parts_but_not_with_size(device):
    masks = torch.zeros(3, 1, 64, 64, device=device)
    masks[0, :, 4:20, 4:20] = masks[1, :, 4:52, 4:52] = masks[2, :, 4:8, 4:60] = 1
    small, large, thin = verification.compute_relative_perimeters(masks).tolist()
    assert small == pytest.approx(large, abs=0.02)
    assert thin > large + 0.6


def test_terms_compare_the_cues_with_the_training_images(device):
    def make_tensor(values):
        return torch.tensor(values, dtype=torch.float32, device=device)

    cues = verification.VerificationCues(
        edge_descriptors=make_tensor([[1, 0], [0, 1]]),
        perimeters=make_tensor([1.9, 5]),
        part_scores=make_tensor([[1, 9, 3], [torch.nan, 4, torch.nan]]),
        color_histograms=make_tensor([[0.5, 0.5], [0, 1]]),
        clutter=make_tensor([0.1, 0.4]),
        mask_terms=make_tensor([[0], [1]]),  # grayness
    )
    verifier = verification.Verifier(
        edge_template=make_tensor([0.6, 0.8]),
        perimeter=make_tensor(2),
        part_scores=make_tensor([4, 4, 4]),
        color_costs=make_tensor([-1, 2]),
        max_clutter=make_tensor(0.3),
        weights=(10.0, -1.0, 2.0, -2.0, 10.0, 0.5),
        offset=-4,
        pose_prior=PosePrior(0, 0, 0, 1),
    )
    expected = [[0.6, 0.1, 0.5, 0.5, 0.1, 0], [0.8, verification.MAX_PERIMETER_DEVIATION, 1, 0, 0.3, 1]]
    torch.testing.assert_close(verifier.compute_terms(cues), make_tensor(expected))
    assert verifier.compute_scores(cues).tolist() == pytest.approx([2.9, 9.1])
