import math
from dataclasses import replace

import torch
from torch.testing import assert_close

from hcm_torch import Settings
from hcm_torch.data.image_io import read_image
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.learning.concept_roots import propose_concept_roots
from hcm_torch.learning.discovery.alignment import HypothesisDeveloper
from hcm_torch.learning.discovery.cosegmentation import TIGHT_BIAS
from hcm_torch.learning.discovery.initialization import initialize_from_objectness
from hcm_torch.learning.hypothesis import HypothesisBatch
from hcm_torch.learning.model_config import make_model_config
from hcm_torch.learning.training_set import TrainingSet
from hcm_torch.ops.batch import compute_soft_iou
from hcm_torch.segmentation.solver_pool import GraphCutSolver
from tests.api.samples import make_images, make_quick_settings


def make_batch(settings, device):
    images = [ResizedImage.from_image(read_image(pixels, 400), 400) for pixels in make_images(6)]
    return TrainingSet.from_images(images, settings, make_model_config(settings).template, device).primary_batch


def test_roots_without_objectness_are_ranked_by_finite_scores(device):
    settings = make_quick_settings(Settings.paper())
    roots = propose_concept_roots(make_batch(settings, device), settings, make_model_config(settings), GraphCutSolver())
    scores = [root.score for root in roots]
    assert len(scores) > 1 and all(map(math.isfinite, scores))
    assert scores == sorted(scores, reverse=True)


def test_hypotheses_in_a_batch_develop_as_they_do_alone(device):
    config = make_model_config(Settings())
    batch = make_batch(Settings(), device)
    whole = initialize_from_objectness(batch, any_angle=False)
    band = replace(whole, frames=torch.tensor([[168.0, 40.0]], device=device), border_weights=0 * whole.border_weights)
    developer = HypothesisDeveloper(batch, False, config, GraphCutSolver())

    together = developer.develop_hypotheses(HypothesisBatch.cat([whole, band]), TIGHT_BIAS, 1)
    alone = HypothesisBatch.cat([developer.develop_hypotheses(initial, TIGHT_BIAS, 1) for initial in (whole, band)])

    assert together.frames[0].tolist() != together.frames[1].tolist()
    assert_close(together.frames, alone.frames)
    assert compute_soft_iou(together.shape_priors, alone.shape_priors).min() > 0.99
    assert_close(together.template_scores, alone.template_scores, atol=0, rtol=0.1)
    for hypothesis, (width, height) in zip(together.split_hypotheses(), together.frames.tolist(), strict=True):
        assert hypothesis.shape_prior.shape == (1, 1, height, width)
