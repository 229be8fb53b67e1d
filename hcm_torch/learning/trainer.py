"""Unsupervised structure learning (section 4), from images to calibrated parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from hcm_torch.config.settings import Settings
from hcm_torch.detection.instance_segmentation import segment_instances
from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.errors import HcmError
from hcm_torch.landmarks.registration import build_landmark_exemplars
from hcm_torch.learning.appearance import compute_appearance_agreement
from hcm_torch.learning.calibration import (
    calibrate_threshold,
    check_common_object,
    compute_consistency_score,
    compute_objectness_weight,
    compute_score_gap,
    compute_shape_consistency,
    compute_verification_weight,
    estimate_iou,
    fit_verifier,
)
from hcm_torch.learning.concept_roots import propose_concept_roots
from hcm_torch.learning.discovery.hypotheses import (
    compute_final_scores,
    discover_objects,
    select_finalists,
    summarize_hypothesis,
)
from hcm_torch.learning.hypothesis import ObjectHypothesis
from hcm_torch.learning.model_config import adapt_priors, make_model_config
from hcm_torch.learning.null_model import parse_null_images
from hcm_torch.learning.orientation_agreement import compute_orientation_agreement
from hcm_torch.learning.refinement import RefinementResult, refine_model
from hcm_torch.learning.shapes import add_mirror_prior
from hcm_torch.learning.training_set import TrainingBatch, TrainingSet, compute_sample_weights
from hcm_torch.ops.batch import select_top_k
from hcm_torch.results import Root, Vocabulary
from hcm_torch.segmentation.segmenter import Segmenter
from hcm_torch.segmentation.solver_pool import GraphCutSolver

COMPONENT_STAGES = ("roots", "hierarchy")
LANDMARK_EXEMPLAR_COUNT = 12
STRONG_TEMPLATE_POSE_COUNT = 4  # parsed in each image; such a template ranks the true pose among these


@dataclass(frozen=True)
class TrainingResult:
    parameters: ModelParameters
    vocabularies: list[Vocabulary]
    roots: list[Root]
    contains_object: list[bool]  # for each image
    refusal: str | None  # why the images fail the test for a common object
    consistency_score: float
    estimated_iou: float


def _build_landmark_exemplars(batch: TrainingBatch, refined: RefinementResult, solver: GraphCutSolver) -> torch.Tensor:
    """Return the instance maps of the images of `batch` with the highest scores."""
    model = refined.model
    best = select_top_k(refined.parsed.scores[batch.rows], LANDMARK_EXEMPLAR_COUNT)
    images = batch.images[best]
    instances = segment_instances(images, refined.parsed.poses[best], model, Segmenter(model.segmentation), solver)
    return build_landmark_exemplars(images, instances, model)


def train_component(
    training_set: TrainingSet, settings: Settings, solver: GraphCutSolver, finish_stage: Callable[[str], None]
) -> TrainingResult:
    """Learn one view or kind of object. `finish_stage` is called with the name of each of `COMPONENT_STAGES`."""
    learn = settings.learn
    config = make_model_config(settings)
    images = training_set.images
    primary = training_set.primary_batch
    if learn.use_object_discovery:
        hypotheses, recurrence_score = discover_objects(primary, settings, config, solver)
    else:
        hypotheses = propose_concept_roots(primary, settings, config, solver)
        recurrence_score = None
    if learn.root >= len(hypotheses):
        raise HcmError(f"learn.root={learn.root} is out of range: expected an index from 0 to {len(hypotheses) - 1}")
    config = adapt_priors(config, hypotheses[learn.root].template_score)
    primary = primary.replace_search_config(settings.search, config.template)
    training_set = replace(training_set, primary_batch=primary)
    finish_stage("roots")

    def refine_hypothesis(hypothesis: ObjectHypothesis, batches: Iterable[TrainingBatch]) -> RefinementResult:
        return refine_model(primary, batches, hypothesis, settings, config, solver)

    finalists = {
        hypothesis: refine_hypothesis(hypothesis, [primary])
        for hypothesis in select_finalists(hypotheses, learn.finalists)
    }
    fits = {hypothesis: float(refined.parsed.scores.mean()) for hypothesis, refined in finalists.items()}
    scores = compute_final_scores(hypotheses, fits)
    chosen = list(scores)[learn.root]
    is_refined = chosen in finalists and len(images) == len(primary.images)
    refined = finalists[chosen] if is_refined else refine_hypothesis(chosen, training_set)

    parsed = refined.parsed
    null = parse_null_images(images, primary, refined.model, settings.seed, solver, config.adapts_scoring)
    score_gap = compute_score_gap(parsed.scores, null.scores)
    shape_consistency = compute_shape_consistency(
        score_gap,
        compute_score_gap(parsed.template_margins, null.template_margins),
        float(parsed.template_scores.mean()) if recurrence_score is None else recurrence_score,
    )
    consistency_score = compute_consistency_score(
        shape_consistency,
        compute_appearance_agreement(primary.images, config.intermediate.segmentation.color),
        compute_orientation_agreement(primary.images, primary.features),
    )

    objectness_weight = config.adapts_scoring * chosen.objectness_weight * compute_objectness_weight(shape_consistency)
    verification_weight = compute_verification_weight(float(parsed.template_scores.mean()), objectness_weight)
    verifier = None
    verification_terms = torch.zeros_like(parsed.scores)
    if verification_weight and parsed.cues and null.cues:
        sample_weights = compute_sample_weights(parsed.scores)
        verifier, verification_terms = fit_verifier(
            parsed.cues, null.cues, parsed.poses, sample_weights, verification_weight
        )
    pose_count = config.final.scoring.poses_per_round
    pose_count += round(verification_weight * (STRONG_TEMPLATE_POSE_COUNT - pose_count))
    scoring = replace(config.final.scoring, objectness_weight=objectness_weight, poses_per_round=pose_count)
    calibration = calibrate_threshold(
        parsed.scores, null.scores, parsed.template_scores, parsed.poses, verification_terms, objectness_weight
    )
    mirror_penalty = add_mirror_prior(refined.model.mirror_penalty, calibration.mirror_log_prior)
    model = replace(refined.model, scoring=scoring, mirror_penalty=mirror_penalty)
    best_scores = parsed.scores + verification_terms + calibration.first_instance_log_prior
    exemplars = _build_landmark_exemplars(primary, refined, solver)
    result = TrainingResult(
        parameters=ModelParameters(
            **vars(model), calibration=calibration, landmark_exemplars=exemplars, verifier=verifier
        ),
        vocabularies=refined.vocabularies,
        roots=[summarize_hypothesis(primary, hypothesis, score) for hypothesis, score in scores.items()],
        contains_object=((best_scores > calibration.score_threshold) | bool(settings.search.count)).tolist(),
        refusal=check_common_object(consistency_score),
        consistency_score=consistency_score,
        estimated_iou=estimate_iou(score_gap),
    )
    finish_stage("hierarchy")
    return result
