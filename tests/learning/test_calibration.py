import math

import pytest
import torch

from hcm_torch.detection.verification import TERM_WEIGHTS, VerificationCues
from hcm_torch.learning import calibration
from hcm_torch.ops.transforms import make_similarity


def test_calibration_follows_the_null_and_the_score_gap(device):
    scores = torch.tensor([0.0, 0, 3, 3, 3, 4, 4, 5, 5], device=device)  # The mean is 3 and the 5/8 quantile 4.
    null_scores = torch.tensor([0.5, 1.5], device=device)
    mirrored = torch.arange(9, device=device) < 3  # Only one of these three exceeds the threshold.
    poses = make_similarity(scores.new_zeros(9, 2), torch.zeros_like(scores), torch.ones_like(scores), mirrored)
    result = calibration.calibrate_threshold(scores, null_scores, 10 * scores, poses, 0 * scores, 0.0)
    assert result.score_threshold == pytest.approx(1 + 0.3 * (2 - 0.55))
    assert result.score_scale == pytest.approx(0.5)
    assert result.min_template_score == pytest.approx(24)
    assert result.mirror_log_prior == pytest.approx(0.12 * math.log((6 + 1) / (1 + 1)))

    shifted = calibration.calibrate_threshold(scores + 5, null_scores + 5, 10 * scores, poses, 0 * scores, 0.0)
    assert shifted.score_threshold == pytest.approx(result.score_threshold + 5)


def make_cues(descriptors):
    """Return cues that differ only in their `descriptors`, which also serve as color histograms."""
    zeros = descriptors.new_zeros(len(descriptors), len(TERM_WEIGHTS) - 5)
    return VerificationCues(descriptors, zeros[:, 0], zeros + 1, descriptors, zeros[:, 0], zeros)


def test_verifier_does_not_let_an_image_confirm_itself(device):
    descriptors = torch.eye(4, device=device)[[0, 0, 0, 1]]
    null_cues = make_cues(torch.eye(4, device=device)[2:])
    poses = torch.eye(2, 3, device=device).expand(4, -1, -1)
    verifier, terms = calibration.fit_verifier(make_cues(descriptors), null_cues, poses, poses.new_ones(4), 1.0)
    null_term = verifier.compute_scores(null_cues).mean().item()
    assert null_term == pytest.approx(0, abs=1e-5)
    assert terms[3].item() == pytest.approx(null_term, abs=1e-5)
    assert (terms[:3] > 1).all()


def test_weak_model_gets_objectness_and_no_verification():
    assert [calibration.compute_objectness_weight(score) for score in (1.0, 2.0, 3.0)] == pytest.approx([1, 0.5, 0])
    weights = [
        calibration.compute_verification_weight(*case) for case in ((2.0, 0.0), (9.0, 1.0), (4.5, 0.0), (9.0, 0.0))
    ]
    assert weights == pytest.approx([0, 0, 0.5, 1])


def test_refusal_names_score_and_threshold():
    threshold = calibration.MIN_CONSISTENCY_SCORE
    assert calibration.check_common_object(threshold) is None
    assert f"score 0.25 is below the threshold {threshold:.2f}" in calibration.check_common_object(0.25)


def test_estimated_iou_rises_with_the_score_gap():
    estimates = [calibration.estimate_iou(gap) for gap in (-1.0, 0.3, 1.0, 50.0)]
    assert estimates == sorted(set(estimates))
    assert (estimates[0], estimates[-1]) == calibration.IOU_RANGE
