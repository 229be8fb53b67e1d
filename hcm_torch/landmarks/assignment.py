"""Assignment of an annotation's points to the instances in its image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hcm_torch.config.settings import SearchSettings
from hcm_torch.data.annotations import Annotation, LabeledPoint
from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.detector import Detector
from hcm_torch.detection.instance_segmentation import SegmentedInstances
from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.detection.template_matching import Proposals
from hcm_torch.detection.windows import SearchImage
from hcm_torch.errors import HcmError
from hcm_torch.ops.batch import gather_batched, select_top_k
from hcm_torch.ops.filters import blur_gaussian, resize_maps
from hcm_torch.ops.transforms import Size, invert_similarity, make_frame_grid, sample_maps, transform_points
from hcm_torch.segmentation.solver_pool import GraphCutSolver

THRESHOLD_RATIO = 0.5  # of `search.threshold`, which a labeled instance must reach
MAX_SCORE_SCALE = 0.12  # for that ratio; on a wider scale it would accept any clutter
COVERAGE_PENALTY = 1.0  # raw score that a pose loses if its shape prior covers none of the points
MIN_COVERAGE = 0.75  # fraction of the points from which it loses nothing
MASK_DILATION_SIGMA = 3.0
MASK_GRID = (48, 48)  # cells of the model's frame in which distances to a mask are measured
MAX_POINT_DISTANCE = 30.0  # model pixels from a mask, beyond which a point is not on the instance
EXIF_DISTANCE_MARGIN = 4.0  # model pixels of mean distance by which one EXIF reading must be nearer than the other
SAME_INSTANCE_DISTANCE = 12.0  # model pixels between the origins of two poses of one instance


@dataclass(frozen=True)
class LabeledInstance:
    """One detected instance and the points that were labeled on it."""

    instance: SegmentedInstances  # one view
    points: tuple[LabeledPoint, ...]
    mean_distance: float  # of the points from the mask, in model pixels


def make_reference_detector(parameters: ModelParameters, search: SearchSettings) -> Detector:
    """Return a detector for labeled images: it has a lower threshold, and a prior against mirror images."""
    # A reference that is mistaken for its mirror image corrupts every result.
    mirror_penalty = parameters.mirror_penalty + parameters.calibration.mirror_log_prior
    search = replace(search, threshold=search.threshold * THRESHOLD_RATIO)
    calibration = replace(parameters.calibration, score_scale=min(parameters.calibration.score_scale, MAX_SCORE_SCALE))
    return Detector(replace(parameters, mirror_penalty=mirror_penalty, calibration=calibration), search)


def compute_mask_distances(instances: SegmentedInstances, points: Tensor, frame: Size) -> Tensor:
    """Return [instance, point] the distance in model pixels of image `points` [point, 2] from each instance's mask."""
    cells = make_frame_grid(frame, MASK_GRID, points.device).flatten(0, 1)
    is_background = resize_maps(instances.masks, MASK_GRID).flatten(2) < 0.2
    model_points = transform_points(invert_similarity(instances.poses), points)
    return (model_points[:, :, None] - cells).norm(dim=-1).masked_fill(is_background, 1e6).amin(-1)


def assign_points(annotation: Annotation, image: DecodedImage, detector: Detector) -> list[LabeledInstance]:
    """Return the instances of `image` that `annotation` labels. Raises HcmError if points are on no instance.

    Points with equal `group_id` share an instance; the others go to the nearest one. Of two EXIF readings of the
    points, the one that is clearly nearer to the masks is used.
    """
    assigner = _PointAssigner(annotation.name, image, detector)
    if annotation.exif_alternative is None:
        return assigner.assign_groups(annotation.point_groups)
    readings = []
    errors = []
    for reading in annotation, annotation.exif_alternative:
        try:
            readings.append(assigner.assign_groups(reading.point_groups))
        except HcmError as error:
            errors.append(error)
    if not readings:
        raise HcmError(f"{errors[0]} (with and without the image's EXIF rotation)")
    distances = [sum(labeled.mean_distance for labeled in reading) / len(reading) for reading in readings]
    if len(readings) == 2 and abs(distances[0] - distances[1]) < EXIF_DISTANCE_MARGIN:
        raise HcmError(
            f"the points of {annotation.name} lie on the object both with and without the image's EXIF rotation, and "
            "labeling tools differ in applying it; save the file from LabelMe with its image data, or label a copy "
            "of the image that has no EXIF orientation"
        )
    return readings[distances.index(min(distances))]


class _PointAssigner:
    """The pose proposals of one labeled image."""

    def __init__(self, name: str, image: DecodedImage, detector: Detector) -> None:
        self.name = name
        self.detector = detector
        self.unit = max(image.width, image.height)
        self.images = detector.prepare_images([SearchImage.from_image(image, detector.search.smallest)])
        self.proposals = detector.propose_instances(self.images)

    def assign_groups(self, groups: Sequence[tuple[LabeledPoint, ...]]) -> list[LabeledInstance]:
        """Find each group's instance, and merge the groups that are on the same one."""
        merged: list[LabeledInstance] = []
        for group in groups:
            for labeled in self._assign_ungrouped(group) if group[0].group_id is None else [self._find_instance(group)]:
                index = next((i for i, other in enumerate(merged) if _is_same_instance(labeled, other)), None)
                if index is None:
                    merged.append(labeled)
                else:
                    merged[index] = replace(merged[index], points=merged[index].points + labeled.points)
        for labeled in merged:
            if (label := _find_repeated_label(labeled.points)) is not None:
                raise HcmError(
                    f"{self.name} has two points labeled {label!r} on one detected instance; give each point of an "
                    "instance its own label, and remove the points of instances that are not detected"
                )
        return merged

    def _assign_ungrouped(self, points: tuple[LabeledPoint, ...]) -> list[LabeledInstance]:
        """Split `points` by their nearest instance. Distinct labels that are all near one instance stay together."""
        frame = self.detector.parameters.frame
        positions = self._get_positions(points)
        if _find_repeated_label(points) is None:
            labeled = self._find_instance(points)
            if compute_mask_distances(labeled.instance, positions, frame).max() < MAX_POINT_DISTANCE:
                return [labeled]
        nearest = compute_mask_distances(self._detect_instances(self.proposals), positions, frame).argmin(0).tolist()
        return [
            self._find_instance(tuple(point for point, index in zip(points, nearest, strict=True) if index == selected))
            for selected in dict.fromkeys(nearest)
        ]

    def _find_instance(self, points: tuple[LabeledPoint, ...]) -> LabeledInstance:
        """Return the instance whose mask is nearest to `points`, preferring the poses that cover them."""
        positions = self._get_positions(points)
        instances = self._detect_instances(_rescore_by_landmark_coverage(self.proposals, positions, self.detector))
        distances = compute_mask_distances(instances, positions, self.detector.parameters.frame)
        index = distances.mean(1).argmin()[None]
        if distances[index].min() > MAX_POINT_DISTANCE:
            raise HcmError(f"the object was found in the image of {self.name}, but not where the points are")
        return LabeledInstance(instances[index], points, float(distances[index].mean()))

    def _detect_instances(self, proposals: Proposals) -> SegmentedInstances:
        detections = self.detector.detect_instances(self.images, GraphCutSolver(), proposals).detections
        if detections is None:
            raise HcmError(
                f"the object was not found in the image of {self.name}; "
                "label another image, or add search.count=1 to use the best parse"
            )
        return detections.instances

    def _get_positions(self, points: tuple[LabeledPoint, ...]) -> Tensor:
        return self.proposals.poses.new_tensor([point.position for point in points]) / self.unit


def _is_same_instance(first: LabeledInstance, second: LabeledInstance) -> bool:
    offset = transform_points(invert_similarity(first.instance.poses), second.instance.poses[:, None, :, 2])
    return bool(offset.norm() < SAME_INSTANCE_DISTANCE)


def _find_repeated_label(points: Sequence[LabeledPoint]) -> str | None:
    labels = [point.label for point in points]
    return next((label for index, label in enumerate(labels) if label in labels[:index]), None)


def _rescore_by_landmark_coverage(proposals: Proposals, points: Tensor, detector: Detector) -> Proposals:
    """Penalize the poses in one image whose shape prior does not cover `points` [landmark, 2], and sort them again."""
    parameters = detector.parameters
    support = (4 * blur_gaussian(parameters.segmentation.shape_prior, MASK_DILATION_SIGMA)).clamp_max(1)
    model_points = transform_points(invert_similarity(proposals.poses), points)
    coverage = sample_maps(support, model_points).mean(3)[0].clamp_max(MIN_COVERAGE)
    is_eligible = proposals.scores > detector.min_raw_score - parameters.scoring.max_mask_score
    deficit = (torch.where(is_eligible, coverage, 0).amax() - coverage).clamp_min(0)
    proposals = Proposals(proposals.poses, proposals.scores - COVERAGE_PENALTY * deficit)
    order = select_top_k(proposals.scores, proposals.scores.shape[1])
    return proposals.map(lambda values: gather_batched(values, order))
