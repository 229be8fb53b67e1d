"""Label-free calibration against the null: the detection threshold, the test for a common object, and mask quality.

The score gap is the training images' mean raw score minus that of the null images.
"""

import math
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from hcm_torch.detection.parameters import Calibration
from hcm_torch.detection.pose_prior import PosePrior, compute_rarity
from hcm_torch.detection.verification import TERM_WEIGHTS, VerificationCues, Verifier
from hcm_torch.ops.statistics import compute_leave_one_out_mean
from hcm_torch.ops.transforms import is_mirrored

THRESHOLD_SLOPE = 0.3  # of the threshold above the null score, against the score gap
NEUTRAL_GAP = 0.55  # at which the threshold is the null score; a weaker model accepts more false detections than misses
TYPICAL_LOG_ODDS = 4.0  # score gap over the score scale, so that scores do not saturate
MIN_SCORE_SCALE = 0.12  # raw score per unit of log-odds
MIN_TEMPLATE_SCORE_RATIO = 0.6  # of the training images' typical template score
VERIFICATION_RANGE = (3.5, 5.5)  # template scores at which it has no effect and its full effect
OBJECTNESS_RANGE = (2.2, 1.8)  # shape consistencies at which objectness has no effect and its full effect
COLOR_UNIFORM_WEIGHT = 0.02  # of the uniform distribution that is added to the object's colors
FIRST_INSTANCE_LOG_PRIOR = 0.35  # at an objectness weight of 1, in raw score
TEMPLATE_MARGIN_WEIGHT = 0.4  # in the consistency score
RECURRENCE_WEIGHT = 0.2
APPEARANCE_WEIGHT = 2.2
ORIENTATION_WEIGHT = 0.1
MIN_CONSISTENCY_SCORE = 1.5
IOU_AT_UNIT_GAP = 0.79  # a regression of the mean IoU on the log of the score gap
IOU_PER_LOG_GAP = 0.17
IOU_RANGE = (0.2, 0.92)


def compute_score_gap(scores: Tensor, null_scores: Tensor) -> float:
    return float(scores.mean() - null_scores.mean())


def _compute_weight(score: float, score_range: tuple[float, float]) -> float:
    start, stop = score_range
    return min(max((score - start) / (stop - start), 0.0), 1.0)


def compute_objectness_weight(shape_consistency: float) -> float:
    """Return how far detection relies on objectness, from 0 to 1."""
    return _compute_weight(shape_consistency, OBJECTNESS_RANGE)


def compute_verification_weight(template_score: float, objectness_weight: float) -> float:
    """Return the weight of verification, from 0 to 1. It measures the shape, so a weak model has none."""
    return _compute_weight(template_score, VERIFICATION_RANGE) * (1 - objectness_weight)


def _compute_color_costs(histograms: Tensor) -> Tensor:
    return -(histograms + COLOR_UNIFORM_WEIGHT / histograms.shape[-1]).log()


def fit_verifier(
    cues: VerificationCues, null_cues: VerificationCues, poses: Tensor, sample_weights: Tensor, weight: float
) -> tuple[Verifier, Tensor]:
    """Return a verifier of `weight` for training images with `cues` and `poses`, and its terms [image] for them.

    Each image's edges and colors are compared with those of the other images. The null's mean term is 0.
    """
    descriptors = cues.edge_descriptors
    histograms = cues.color_histograms
    other_color_costs = _compute_color_costs(compute_leave_one_out_mean(histograms, sample_weights))
    typical_color_cost = (histograms * other_color_costs).sum(1).mean()
    colorfulness = cues.colorfulness.mean()
    mean_color_costs = _compute_color_costs(sample_weights @ histograms / sample_weights.sum())
    verifier = Verifier(
        edge_template=F.normalize(sample_weights @ descriptors, dim=0),
        perimeter=sample_weights @ cues.perimeters / sample_weights.sum(),
        part_scores=cues.part_scores.nanmean(0).nan_to_num(),
        color_costs=colorfulness * (mean_color_costs - typical_color_cost),
        max_clutter=cues.clutter.quantile(0.5),
        weights=tuple(weight * value for value in TERM_WEIGHTS.values()),
        offset=0.0,
        pose_prior=PosePrior.fit(poses, weight),
    )
    other_templates = F.normalize(compute_leave_one_out_mean(descriptors, sample_weights), dim=1)
    other_color_costs = colorfulness * (other_color_costs - typical_color_cost)
    terms = replace(verifier, edge_template=other_templates, color_costs=other_color_costs).compute_scores(cues)
    null_term = float(verifier.compute_scores(null_cues).mean())
    return replace(verifier, offset=-null_term), terms - null_term


def calibrate_threshold(
    scores: Tensor,
    null_scores: Tensor,
    template_scores: Tensor,
    poses: Tensor,
    verification_terms: Tensor,
    objectness_weight: float,
) -> Calibration:
    """Return the calibration for training images with raw `scores`, `template_scores` and `poses` [image, 2, 3].

    `scores` and `null_scores` precede verification, which adds `verification_terms` [image].
    """
    gap = compute_score_gap(scores, null_scores)
    threshold = float(null_scores.mean()) + THRESHOLD_SLOPE * (gap - NEUTRAL_GAP)
    verified_gap = gap + float(verification_terms.mean())
    mirrored = is_mirrored(poses)[scores > threshold]
    typical_template_score = float(template_scores.quantile(5 / 8))  # A quarter of the images may lack the object.
    return Calibration(
        score_threshold=threshold,
        score_scale=max(verified_gap / TYPICAL_LOG_ODDS, MIN_SCORE_SCALE),
        min_template_score=MIN_TEMPLATE_SCORE_RATIO * typical_template_score,
        mirror_log_prior=compute_rarity(mirrored),
        first_instance_log_prior=FIRST_INSTANCE_LOG_PRIOR * objectness_weight,
    )


def compute_shape_consistency(score_gap: float, template_margin_gap: float, recurrence_score: float) -> float:
    """Return the evidence for a common shape.

    `template_margin_gap` compares with the null how far an image's best template score exceeds its other ones.
    `recurrence_score` is the best mined template's median leave-one-out score, in background standard deviations.
    """
    return score_gap + TEMPLATE_MARGIN_WEIGHT * template_margin_gap + RECURRENCE_WEIGHT * recurrence_score


def compute_consistency_score(
    shape_consistency: float, appearance_agreement: float, orientation_agreement: float
) -> float:
    """Return the evidence for a common object."""
    return shape_consistency + APPEARANCE_WEIGHT * appearance_agreement + ORIENTATION_WEIGHT * orientation_agreement


def check_common_object(consistency_score: float) -> str | None:
    """Return the reason for refusing the images if `consistency_score` is too low, else None."""
    if consistency_score >= MIN_CONSISTENCY_SCORE:
        return None
    return (
        f"no common object in the training images: consistency score {consistency_score:.2f} is below the threshold "
        f"{MIN_CONSISTENCY_SCORE:.2f}"
    )


def estimate_iou(score_gap: float) -> float:
    """Return the expected mean IoU of the masks in images like the training images."""
    low, high = IOU_RANGE
    return min(max(IOU_AT_UNIT_GAP + IOU_PER_LOG_GAP * math.log(max(score_gap, 1e-3)), low), high)
