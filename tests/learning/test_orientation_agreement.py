import pytest
import torch

from hcm_torch.learning.orientation_agreement import compute_rotation_z_score


def make_descriptors(seed, count):
    return torch.randn(count, 8, 6, 6, generator=torch.Generator().manual_seed(seed))


def test_z_score_of_unrelated_images_is_standardized(device):
    scores = torch.tensor([compute_rotation_z_score(make_descriptors(seed, 12).to(device)) for seed in range(200)])
    assert scores.mean().item() == pytest.approx(0, abs=0.2)
    assert scores.std().item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_common_layout_is_significant_in_either_mirror_image(seed, device):
    descriptors = (make_descriptors(seed, 12) + 0.5 * make_descriptors(100 + seed, 1)).to(device)
    score = compute_rotation_z_score(descriptors)
    assert score > 6
    descriptors[::2] = descriptors[::2].flip(1, 3).roll(1, 1)
    assert compute_rotation_z_score(descriptors) == pytest.approx(score, abs=1e-3)


def test_blank_images_have_a_z_score_of_zero(device):
    assert compute_rotation_z_score(torch.zeros(5, 8, 6, 6, device=device)) == 0
