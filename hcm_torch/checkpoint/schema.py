"""The content of a checkpoint in the current format, and its conversion to and from objects.

Content consists of CPU tensors, Python scalars, tuples, lists, and dictionaries that name their type under `TYPE_KEY`.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hcm_torch.config import settings as settings_types
from hcm_torch.config.settings import Settings
from hcm_torch.detection.mixture import LearnedParameters, MixtureParameters
from hcm_torch.detection.parameters import Calibration, ModelParameters, PoseTemplate, ScoringConfig
from hcm_torch.detection.pose_prior import PosePrior
from hcm_torch.detection.template_matching import TemplateSearchConfig
from hcm_torch.detection.verification import Verifier
from hcm_torch.features.edgelets import EdgeletConfig
from hcm_torch.features.interface import FeatureExtractor, ForegroundModel
from hcm_torch.features.patch_codebook import PatchCodebook
from hcm_torch.features.patch_features import PatchConfig, PatchFeatureExtractor, PatchForegroundModel
from hcm_torch.features.pyramid import PyramidConfig
from hcm_torch.features.whitening import BackgroundStatistics
from hcm_torch.model.tree import Tree
from hcm_torch.parsing.config import ParserConfig
from hcm_torch.results import ComponentRecord, Record, Root, Vocabulary
from hcm_torch.segmentation.color_model import ColorConfig
from hcm_torch.segmentation.cut_energy import GraphCutWeights
from hcm_torch.segmentation.mask_refinement import MatteConfig
from hcm_torch.segmentation.segmenter import SegmentationConfig, SegmentationModel
from hcm_torch.segmentation.shape_prior import ExemplarConfig

VERSION = 2
TYPE_KEY = "@type"


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    parameters: LearnedParameters
    record: Record
    metadata: dict[str, Any]


# Each stored type, with its class and its stored keys. A key is also the attribute's name unless it is written as
# `key=attribute`, so renaming a class or a field leaves the format unchanged. Changing a type name or a key requires
# a new VERSION and a migration.
SCHEMA: dict[str, tuple[type, str]] = {
    "checkpoint": (Checkpoint, "settings parameters record metadata"),
    "settings": (Settings, "seed learn search edges bottom_up segment evidence"),
    "learn_settings": (
        settings_types.LearnSettings,
        """root most_photos finalists refuse seed_count hypothesis_count alignment_iterations refinement_iterations
        horizontal_weight coincidence exclusion top_down itv use_object_discovery use_alternatives
        use_articulation use_random_vocabulary max_components""",
    ),
    "search_settings": (
        settings_types.SearchSettings,
        "rotation mirror count threshold smallest max_object_size max_detections",
    ),
    "edge_settings": (settings_types.EdgeSettings, "color orientations"),
    "bottom_up_settings": (
        settings_types.BottomUpSettings,
        "triplet_count candidates vocabulary min_image_fraction prior_variance",
    ),
    "segment_settings": (settings_types.SegmentSettings, "basic"),
    "evidence_settings": (settings_types.EvidenceSettings, "name backbone blocks revision"),
    "record": (
        Record,
        """vocabularies roots used left_out seconds refusal unreadable warnings consistency_score estimated_iou
        components""",
    ),
    "component_record": (ComponentRecord, "vocabularies roots used"),
    "vocabulary": (
        Vocabulary,
        "level compositions clusters after_coincidence after_exclusion seconds sketches children instances",
    ),
    "root": (Root, "score sketch silhouette"),
    "mixture_parameters": (MixtureParameters, "components"),
    "model_parameters": (
        ModelParameters,
        """features foreground template tree parser segmentation scoring mirror_penalty calibration landmark_exemplars
        verifier""",
    ),
    "verifier": (Verifier, "edge_template perimeter part_scores color_costs max_clutter weights offset pose_prior"),
    "pose_prior": (PosePrior, "mirror_penalty tilt_penalty size_penalty typical_scale"),
    "edgelet_extractor": (FeatureExtractor, "edgelets pyramid use_objectness"),
    "edgelet_foreground": (ForegroundModel, ""),
    "edgelet_config": (
        EdgeletConfig,
        """use_color orientation_count normalization_blur_count contrast_floor saturation orientation_bandwidth
        background_weight local_background_weight""",
    ),
    "pyramid_config": (PyramidConfig, "cell_size pixels_per_cell local_mean_weight shared_level_count"),
    "patch_extractor": (PatchFeatureExtractor, "edgelets pyramid use_objectness source fingerprint config codebook"),
    "patch_foreground": (
        PatchForegroundModel,
        "template classifier_weights subpatch_regressor unary_weight decision_level overlap_weight similarity_weight",
    ),
    "patch_config": (PatchConfig, "image_grid_size roi_grid_size roi_fraction codeword_weight leaf_weight"),
    "patch_codebook": (PatchCodebook, "mean basis codewords"),
    "pose_template": (PoseTemplate, "cells background config"),
    "background_statistics": (BackgroundStatistics, "mean whitening_filter"),
    "template_search_config": (
        TemplateSearchConfig,
        """object_size frame_margin size_penalty size_penalty_limit mirror_penalty rotation_penalty
        rotation_step_degrees pose_nms_distance pixels_per_cell""",
    ),
    "tree": (
        Tree,
        """level_sizes slot_counts reference_state children leaf_channels leaf_weights missing_cost expected_score
        leaf_polarities joints mean precision stiffness added_top_down concepts""",
    ),
    "parser_config": (
        ParserConfig,
        """max_displacements max_rotations angle_step_degrees scales max_offset proposal_count leaf_displacement_cost
        leaf_sliding_cost foreground_weight energy_weight flow_sigma rotation_cost_ratio""",
    ),
    "scoring_config": (
        ScoringConfig,
        """template_weight parse_weight color_weight mask_weights max_mask_score poses_per_round
        alternative_pose_count alternative_pose_margin nms_overlap overlap_penalty overlap_saturation
        objectness_weight""",
    ),
    "calibration": (
        Calibration,
        "score_threshold score_scale min_template_score mirror_log_prior first_instance_log_prior",
    ),
    "segmentation_model": (SegmentationModel, "shape_prior exemplar_masks class_color_log_odds config"),
    "segmentation_config": (
        SegmentationConfig,
        """color cut exemplars matte zoom class_color_weight border_weight shape_prior_blend flow_sigma
        estimate_shape_weight min_filled_prior iteration_count""",
    ),
    "color_config": (
        ColorConfig,
        """weight region_count foreground_bias texture_weight max_log_odds gamma lightness_offset min_color_std
        roughness_weight texture_sigma bin_span histogram_sigma uniform_weight global_weight gray_weight band_count
        foreground_global_ratio""",
    ),
    "graph_cut_weights": (
        GraphCutWeights,
        """smoothness shape_weight contrast_scale local_contrast_weight min_pairwise_ratio
        foreground_probability_floor background_probability_floor min_component_ratio""",
    ),
    "exemplar_config": (
        ExemplarConfig,
        """variant_count stretch_std shift_std contrast augmentation_penalty block_size log_odds_saturation
        color_weight edge_weight neighbor_weight global_weight blur_weight mean_weight""",
    ),
    "matte_config": (MatteConfig, "weight contrast"),
}
_TYPE_NAMES = {value_type: name for name, (value_type, _) in SCHEMA.items()}


def get_attribute_names(type_name: str) -> dict[str, str]:
    """Return the attribute that each stored key of `type_name` holds."""
    return {entry.split("=")[0]: entry.split("=")[-1] for entry in SCHEMA[type_name][1].split()}


def serialize_value(value: Any) -> Any:
    """Convert `value` to checkpoint content."""
    if type_name := _TYPE_NAMES.get(type(value)):
        attributes = get_attribute_names(type_name)
        return {TYPE_KEY: type_name} | {key: serialize_value(getattr(value, name)) for key, name in attributes.items()}
    if isinstance(value, dict):
        return {TYPE_KEY: "mapping", "items": {key: serialize_value(item) for key, item in value.items()}}
    if isinstance(value, np.ndarray):
        return {TYPE_KEY: "array", "values": serialize_value(torch.as_tensor(value))}
    if isinstance(value, torch.Tensor):
        return value.cpu().clone(memory_format=torch.contiguous_format)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(serialize_value, value))
    return value.item() if isinstance(value, np.generic) else value


def deserialize_value(content: Any) -> Any:
    """Invert `serialize_value`."""
    if isinstance(content, list | tuple):
        return type(content)(map(deserialize_value, content))
    if not isinstance(content, dict):
        return content
    type_name = content[TYPE_KEY]
    if type_name == "mapping":
        return {key: deserialize_value(item) for key, item in content["items"].items()}
    if type_name == "array":
        return content["values"].numpy()
    attributes = get_attribute_names(type_name)
    values = {attributes[key]: deserialize_value(item) for key, item in content.items() if key != TYPE_KEY}
    return SCHEMA[type_name][0](**values)


def compute_digest(content: Any) -> str:
    """Return the SHA-256 digest of checkpoint `content` of any version."""

    def hash_tensors(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return tuple(item.shape), hashlib.sha256(item.numpy().tobytes()).hexdigest()
        if isinstance(item, dict):
            return {key: hash_tensors(value) for key, value in item.items()}
        return list(map(hash_tensors, item)) if isinstance(item, list | tuple) else item

    return hashlib.sha256(ascii(hash_tensors(content)).encode()).hexdigest()
