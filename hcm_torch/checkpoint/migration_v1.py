"""Migration of checkpoint content from format version 1 to version 2.

Version 1 stored all constants as settings. Those that decide a model's detections and masks move into the model's
parameters with their stored values. In the key lists, `new=old` renames a key.
"""

from typing import Any

import torch

from hcm_torch.checkpoint.schema import TYPE_KEY, serialize_value
from hcm_torch.config.settings import SearchSettings

Content = dict[str, Any]
DEFAULT_MAX_DETECTIONS = 16  # of version 1
DEFAULT_SMALLEST = 0.2  # of version 1
CLASS_BIN_COUNT = 500


def _convert_group(type_name: str, source: Content, keys: str, /, **values: Any) -> Content:
    """Return content of `type_name` with `keys` copied from `source`, and further `values`. Lists become tuples."""
    copied = {entry.split("=")[0]: source[entry.split("=")[-1]] for entry in keys.split()}
    copied = {key: tuple(value) if isinstance(value, list) else value for key, value in copied.items()}
    return {TYPE_KEY: type_name} | copied | values


def _convert_arrays(type_name: str, source: Content) -> Content:
    values = {key: value.numpy() if isinstance(value, torch.Tensor) else value for key, value in source.items()}
    return {TYPE_KEY: type_name} | {key: serialize_value(value) for key, value in values.items()}


def _convert_settings(old: Content) -> Content:
    max_detections = old["search"]["most"]
    return _convert_group(
        "settings",
        old,
        "seed",
        learn=_convert_group(
            "learn_settings",
            old["learn"],
            """root most_photos finalists refuse seed_count=seeds hypothesis_count=roots alignment_iterations=growth
            refinement_iterations=refinements horizontal_weight=temperature coincidence exclusion top_down itv
            use_object_discovery=grow""",
            use_alternatives=old["learn"]["alternative_share"] > 0,
            use_articulation=False,
            max_components=1,
        ),
        search=_convert_group(
            "search_settings",
            old["search"],
            "rotation mirror count threshold max_object_size=largest",
            smallest=None if old["search"]["smallest"] == DEFAULT_SMALLEST else old["search"]["smallest"],
            # The old default silently dropped instances, so only a value that the user chose is kept.
            max_detections=SearchSettings().max_detections
            if max_detections == DEFAULT_MAX_DETECTIONS
            else max_detections,
        ),
        edges=_convert_group("edge_settings", old["edges"], "color=colour orientations"),
        bottom_up=_convert_group(
            "bottom_up_settings",
            old["bottom_up"],
            "triplet_count=triplets candidates vocabulary min_image_fraction=share prior_variance=beta",
        ),
        segment=_convert_group("segment_settings", {}, "", basic=old["segment"]["variants"] == 0),
        evidence=_convert_group("evidence_settings", old["evidence"], "name backbone blocks", revision=None),
    )


def _convert_features(model: Content, settings: Content) -> tuple[Content, Content]:
    """Return the feature extractor and the foreground model."""
    extractor = _convert_group(
        "edgelet_extractor",
        {},
        "",
        use_objectness=False,
        edgelets=_convert_group(
            "edgelet_config",
            settings["edges"],
            """use_color=colour orientation_count=orientations normalization_blur_count=surround contrast_floor=noise
            saturation orientation_bandwidth=tuning background_weight=background
            local_background_weight=local_background""",
        ),
        pyramid=_convert_group(
            "pyramid_config",
            settings["edges"],
            "cell_size=cell pixels_per_cell=cell_pixels local_mean_weight=busy shared_level_count=shared_levels",
        ),
    )
    if model["patches"] is None:
        return extractor, {TYPE_KEY: "edgelet_foreground"}
    evidence = settings["evidence"]
    extractor |= _convert_group(
        "patch_extractor",
        model["patches"],
        "fingerprint",
        source=_convert_group("evidence_settings", evidence, "name backbone blocks", revision=None),
        config=_convert_group(
            "patch_config",
            evidence,
            """image_grid_size=coarse roi_grid_size=fine roi_fraction=fine_share codeword_weight=weight
            leaf_weight=leaf_gain""",
        ),
        codebook=_convert_group("patch_codebook", model["patches"], "mean basis codewords=types"),
    )
    foreground = _convert_group(
        "patch_foreground",
        model | evidence,
        """template=likeness classifier_weights=leaning subpatch_regressor=decoder unary_weight=cut_weight
        decision_level=cut_level overlap_weight=rank_weight similarity_weight=likeness_weight""",
    )
    return extractor, foreground


def _convert_segmentation(model: Content, old: Content) -> Content:
    if model["patches"] is not None:
        old = old | old["with_patches"]
    config = _convert_group(
        "segmentation_config",
        old,
        "zoom class_color_weight=kind shape_prior_blend=guess_memory flow_sigma=blend",
        border_weight=0.0,
        color=_convert_group(
            "color_config",
            old,
            """weight=colour region_count=regions foreground_bias=bias texture_weight=texture max_log_odds=clip gamma
            lightness_offset=shade min_color_std=least_spread roughness_weight=roughness texture_sigma=grain
            bin_span=span histogram_sigma=smoothing uniform_weight=floor global_weight=pooling""",
        ),
        cut=_convert_group(
            "graph_cut_weights",
            old,
            """smoothness shape_weight=silhouette contrast_scale=contrast local_contrast_weight=local_contrast
            min_pairwise_ratio=least_link foreground_probability_floor=stray background_probability_floor=hole
            min_component_ratio=islands""",
        ),
        exemplars=_convert_group(
            "exemplar_config",
            old,
            """variant_count=variants stretch_std=stretch shift_std=shift contrast=crisp augmentation_penalty=rarity
            block_size=piece log_odds_saturation=soften color_weight=piece_colour edge_weight=piece_edges
            neighbor_weight=piece_near global_weight=piece_whole blur_weight=piece_blur mean_weight=mean_share""",
        ),
        matte=_convert_group("matte_config", old, "weight=matte contrast=matte_contrast"),
    )
    return _convert_group(
        "segmentation_model",
        model,
        "shape_prior=figure exemplar_masks=cuts",
        class_color_log_odds=torch.zeros(CLASS_BIN_COUNT) if model["kind"] is None else model["kind"],
        config=config,
    )


def _convert_tree(old: Content) -> Content:
    """Version 1 has no polarities, and its nodes neither rotate nor scale."""
    return _convert_group(
        "tree",
        old,
        """level_sizes=sizes slot_counts=widths reference_state=rest children leaf_channels=channel leaf_weights=weight
        missing_cost=missing expected_score=full_score mean precision added_top_down=added""",
        leaf_polarities=torch.zeros_like(old["channel"]),
        joints=old["rest"][:, :2].clone(),
        stiffness=torch.nn.functional.pad(old["stiffness"], (0, 2)),
        concepts=torch.full((len(old["rest"]),), -1),
    )


def _convert_parameters(model: Content, settings: Content) -> Content:
    parse = settings["parse"]
    features, foreground = _convert_features(model, settings)
    template_config = _convert_group(
        "template_search_config",
        parse,
        """object_size=size size_penalty=size_prior size_penalty_limit=size_cap mirror_penalty=mirror_prior
        rotation_penalty=tilt_prior rotation_step_degrees=turn_step pose_nms_distance=distinct""",
        frame_margin=settings["learn"]["margin"],
        pixels_per_cell=settings["edges"]["cell_pixels"],
    )
    background = _convert_group("background_statistics", model["chance"], "mean whitening_filter=whitening")
    return _convert_group(
        "model_parameters",
        model,
        "mirror_penalty=mirror_cost landmark_exemplars=examples",
        features=features,
        foreground=foreground,
        template=_convert_group("pose_template", model, "cells=gist", background=background, config=template_config),
        tree=_convert_tree(model["tree"]),
        parser=_convert_group(
            "parser_config",
            parse,
            "max_displacements=reach proposal_count=proposals leaf_displacement_cost=leaf_cost flow_sigma=blend",
            max_rotations=(0,),
            scales=(1.0,),
            leaf_sliding_cost=0.0,
            foreground_weight=0.0,
            energy_weight=0.0,
        ),
        segmentation=_convert_segmentation(model, settings["segment"]),
        scoring=_convert_group(
            "scoring_config",
            parse,
            """template_weight=gist_weight parse_weight color_weight=colour_weight mask_weights max_mask_score=mask_hope
            poses_per_round=poses alternative_pose_margin=rival_margin nms_overlap=overlap overlap_penalty=borrowed
            overlap_saturation=touching""",
            alternative_pose_count=parse["rivals"] if model["patches"] is None else 0,
        ),
        calibration=_convert_group(
            "calibration",
            model,
            "min_template_score=promising mirror_log_prior=facing",
            score_threshold=model["calibration"][0],
            score_scale=model["calibration"][1],
        ),
    )


def migrate_version_1(content: Content) -> Content:
    """Return version 2 content for the `content` of a version 1 checkpoint."""
    record = content["record"]
    component = {
        "vocabularies": [_convert_arrays("vocabulary", vocabulary) for vocabulary in record["vocabularies"]],
        "roots": [_convert_arrays("root", root) for root in record["roots"]],
        "used": serialize_value(record["used"]),
    }
    return {
        TYPE_KEY: "checkpoint",
        "settings": _convert_settings(content["settings"]),
        "parameters": _convert_parameters(content["known"], content["settings"]),
        "record": {
            TYPE_KEY: "record",
            **component,
            **{key: serialize_value(record[key]) for key in ("left_out", "seconds")},
            "refusal": None,
            "components": ({TYPE_KEY: "component_record"} | component,),
        },
        "metadata": serialize_value(content["origin"]),
    }
