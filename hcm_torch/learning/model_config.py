"""The constants that a new model gets, given the user's settings."""

from dataclasses import dataclass, replace

from hcm_torch.config.settings import Settings
from hcm_torch.detection.parameters import ScoringConfig
from hcm_torch.detection.template_matching import TemplateSearchConfig
from hcm_torch.parsing.config import ParserConfig
from hcm_torch.segmentation.segmenter import SegmentationConfig
from hcm_torch.segmentation.shape_prior import ExemplarConfig

STRONG_TEMPLATE_SCORE = 6.0  # background standard deviations
WEAK_TEMPLATE_SCORE = 5.0
MAX_SIZE_PRIOR_FACTOR = 1.8
FLEXIBLE_EXEMPLARS = ExemplarConfig(
    variant_count=384,
    stretch_std=0.11,
    shift_std=2.2,
    augmentation_penalty=0.05,
    block_size=8,
    global_weight=0.1,
    mean_weight=0.04,
)


@dataclass(frozen=True)
class StageConfig:
    """The constants of the models of one stage of learning."""

    parser: ParserConfig
    scoring: ScoringConfig
    segmentation: SegmentationConfig


@dataclass(frozen=True)
class ModelConfig:
    """The constants of learning and of the final model."""

    template: TemplateSearchConfig
    intermediate: StageConfig  # depends less on the shape prior, which is still incomplete
    final: StageConfig
    objectness_weight: float  # from 0 to 1, of objectness in the template; `adapt_priors` can raise it
    adapts_scoring: bool  # whether a strong template gets verification, and a weak one completion by objectness


def _replace_cut(
    config: SegmentationConfig, zoom: float, smoothness: float, shape_weight: float, region_count: int, bias: float
) -> SegmentationConfig:
    return replace(
        config,
        zoom=zoom,
        cut=replace(config.cut, smoothness=smoothness, shape_weight=shape_weight),
        color=replace(config.color, region_count=region_count, foreground_bias=bias),
    )


def adapt_priors(config: ModelConfig, template_score: float) -> ModelConfig:
    """Return `config` with priors that suit a template whose typical score is `template_score`.

    A weak template matches parts and clutter, so it gets a stronger prior against small poses: a match's
    log-likelihood ratio is its score times `template_score`, which makes a fixed log prior inversely proportional to
    the latter. A strong template needs little objectness, which also raises the scores of other objects.
    """
    factor = min(max(STRONG_TEMPLATE_SCORE / max(template_score, 1.0), 1.0), MAX_SIZE_PRIOR_FACTOR)
    weakness = (STRONG_TEMPLATE_SCORE - template_score) / (STRONG_TEMPLATE_SCORE - WEAK_TEMPLATE_SCORE)
    return replace(
        config,
        template=replace(config.template, size_penalty=factor * config.template.size_penalty),
        objectness_weight=min(max(weakness, config.objectness_weight), 1.0),
    )


def _make_base_config(settings: Settings) -> StageConfig:
    """Return the constants that both stages start from."""
    parser = ParserConfig() if settings.learn.use_articulation else ParserConfig().disable_articulation()
    cut = SegmentationConfig()
    if not settings.segment.basic:
        return StageConfig(parser, ScoringConfig(), cut)
    cut = replace(
        cut,
        color=replace(cut.color, region_count=1, texture_weight=0.0),
        exemplars=replace(cut.exemplars, variant_count=0),
        matte=replace(cut.matte, weight=0.0),
        cut=replace(cut.cut, shape_weight=0.28),
        class_color_weight=0.0,
        border_weight=0.0,
    )
    scoring = ScoringConfig(template_weight=0.25, color_weight=0.0)
    return StageConfig(replace(parser, foreground_weight=0.0), scoring, cut)


def _make_final_edge_config(base: StageConfig, settings: Settings) -> StageConfig:
    cut = base.segmentation
    if settings.segment.basic:
        # One histogram for the whole frame also matches background far from the object.
        color = replace(cut.color, foreground_bias=-0.3, histogram_sigma=0.9)
        cut = replace(cut, color=color, shape_prior_blend=0.0, iteration_count=2)
        return StageConfig(base.parser, replace(base.scoring, template_weight=1.0), cut)
    # A scene's colors change with height, as from ground to sky, more than from left to right; an object's less so.
    color = replace(cut.color, band_count=12, global_weight=0.3, foreground_global_ratio=6.0)
    # New images show parts at angles that the training images lack, and so outside the mean shape. The exemplar
    # prior can have a high weight because it is flexible.
    cut = replace(
        cut,
        color=replace(color, foreground_bias=0.05, gray_weight=0.75, texture_weight=0.0),
        zoom=1.25,
        cut=replace(cut.cut, shape_weight=0.47, min_pairwise_ratio=0.05),
        exemplars=FLEXIBLE_EXEMPLARS,
        estimate_shape_weight=0.0,
        min_filled_prior=0.65,
    )
    parser = replace(base.parser, max_rotations=(0, 1, 2, 4), rotation_cost_ratio=0.3, max_offset=11)
    return StageConfig(parser if settings.learn.use_articulation else base.parser, base.scoring, cut)


def make_model_config(settings: Settings) -> ModelConfig:
    base = _make_base_config(settings)
    cut = base.segmentation
    smoothness = 1.0 if settings.segment.basic else 2.5
    if settings.evidence.name == "edges":
        # A higher weight of the shape prior confirms errors of discovery, such as a filled gap.
        shape_weight = 0.12 if settings.segment.basic else 0.16
        return ModelConfig(
            TemplateSearchConfig(),
            replace(base, segmentation=_replace_cut(cut, 1.0, smoothness, shape_weight, region_count=3, bias=0.0)),
            _make_final_edge_config(base, settings),
            objectness_weight=0.25,
            adapts_scoring=settings.learn.use_object_discovery,
        )

    # A backbone's unary terms replace the class colors, the border's term and part of the shape prior.
    cut = replace(cut, color=replace(cut.color, weight=0.8), class_color_weight=0.0, border_weight=0.0)
    cut = _replace_cut(cut, 2.0, cut.cut.smoothness, 0.2, region_count=5, bias=cut.color.foreground_bias)
    return ModelConfig(
        TemplateSearchConfig(),
        replace(base, segmentation=_replace_cut(cut, 1.3, smoothness, 0.2, region_count=5, bias=0.0)),
        replace(base, segmentation=cut),
        objectness_weight=1.0,
        adapts_scoring=False,
    )
