"""Assignment of an annotation's points to the components of a model."""

from dataclasses import replace

import torch
from torch import Tensor

from hcm_torch.data.annotations import Annotation, LabeledPoint
from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.mixture_detector import MixtureDetector
from hcm_torch.detection.windows import SearchImage
from hcm_torch.landmarks.assignment import compute_mask_distances
from hcm_torch.segmentation.solver_pool import GraphCutSolver


def _list_inseparable_points(annotation: Annotation) -> list[list[int]]:
    """Return the indices of the points that share a component: each group, unless it repeats a label."""
    groups = []
    for group in annotation.point_groups:
        indices = [index for index, point in enumerate(annotation.points) if point.group_id == group[0].group_id]
        has_distinct_labels = len({point.label for point in group}) == len(group)
        groups += [indices] if has_distinct_labels else [[index] for index in indices]
    return groups


def _select_points(annotation: Annotation, indices: list[int]) -> Annotation:
    alternative = annotation.exif_alternative
    return replace(
        annotation,
        points=tuple(annotation.points[index] for index in sorted(indices)),
        exif_alternative=alternative and _select_points(alternative, indices),
    )


def split_annotation(annotation: Annotation, image: DecodedImage, detector: MixtureDetector) -> dict[int, Annotation]:
    """Return the points of `annotation` by the component whose instance in `image` is nearest to them.

    If nothing is detected, component 0 gets all points.
    """
    batch = detector.prepare_images([SearchImage.from_image(image, detector.search.smallest)])
    detections = detector.detect_instances(batch, GraphCutSolver()).detections
    if not detections:
        return {0: annotation}

    def compute_distances(points: tuple[LabeledPoint, ...]) -> Tensor:
        """Return [instance, point] for the instances of all components."""
        positions = batch.images.extent.new_tensor([point.position for point in points]) / max(
            image.width, image.height
        )
        frames = [component.frame for component in detector.parameters.components]
        return torch.cat(
            [
                compute_mask_distances(candidates.instances, positions, frames[index])
                for index, candidates in detections.items()
            ]
        )

    components = [index for index, candidates in detections.items() for _ in range(len(candidates))]
    readings = filter(None, (annotation, annotation.exif_alternative))
    distances = torch.stack([compute_distances(reading.points) for reading in readings]).cpu()
    point_indices: dict[int, list[int]] = {}
    for indices in _list_inseparable_points(annotation):
        nearest = int(distances[..., indices].mean(2).amin(0).argmin())
        point_indices.setdefault(components[nearest], []).extend(indices)
    return {component: _select_points(annotation, indices) for component, indices in point_indices.items()}
