import torch
from torch.testing import assert_close

from hcm_torch.features.foreground_classifier import fit_lda, score_foreground


def test_lda_maps_classes_to_plus_and_minus_one_and_cancels_correlated_noise(device):
    generator = torch.Generator().manual_seed(0)
    foreground = (torch.rand(4, 1, 12, 12, generator=generator) > 0.7).float().to(device)
    noise = torch.randn(4, 1, 12, 12, generator=generator).to(device)
    features = torch.cat([foreground + noise, noise], 1)
    weights = fit_lda(features, torch.cat([foreground, 1 - foreground], 1), ridge=1e-4)
    assert_close(score_foreground(features, weights), 2 * foreground - 1, atol=0.01, rtol=0)


def test_batch_of_discriminants_equals_separate_fits(device):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(4, 3, 5, 6, 7, generator=generator).to(device)
    class_weights = torch.rand(4, 3, 2, 6, 7, generator=generator).to(device)
    scores = score_foreground(features, fit_lda(features, class_weights, ridge=0.1))
    for index in range(3):
        expected = score_foreground(features[:, index], fit_lda(features[:, index], class_weights[:, index], ridge=0.1))
        assert_close(scores[:, index], expected, atol=1e-2, rtol=1e-3)
