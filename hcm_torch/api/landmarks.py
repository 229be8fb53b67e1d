"""Preparation of labeled points for transfer by a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from hcm_torch.config.settings import SearchSettings
from hcm_torch.data.annotations import Annotation
from hcm_torch.data.image_io import read_image
from hcm_torch.detection.mixture import LearnedParameters
from hcm_torch.detection.mixture_detector import MixtureDetector
from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.detection.windows import get_decoded_side
from hcm_torch.errors import HcmError
from hcm_torch.landmarks.assignment import THRESHOLD_RATIO, assign_points, make_reference_detector
from hcm_torch.landmarks.component_assignment import split_annotation
from hcm_torch.landmarks.image_signature import ImageSignature
from hcm_torch.landmarks.registration import RegistrationTemplates
from hcm_torch.landmarks.transfer import (
    AlignedInstances,
    LandmarkModel,
    LandmarkReferences,
    align_instances,
    build_reference,
    train_landmark_model,
)
from hcm_torch.landmarks.validation import CrossValidation, cross_validate

RESOLUTION_RATIO = (
    2  # relative to detection, so that the smallest object has as many pixels as the finest level samples
)
MAX_IMAGE_SIDE = 4096


@dataclass(frozen=True)
class LabeledPoints:
    """The points of one labeled instance, exactly as they were given."""

    source: str  # name of the annotation
    signature: ImageSignature
    positions: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class ComponentLandmarks:
    """The labeled references of one component, and what was learned from them."""

    names: list[str]  # in labeling order
    labels: tuple[LabeledPoints, ...]  # one entry for each reference
    model: LandmarkModel
    validation: CrossValidation
    pixel_errors: torch.Tensor  # [reference, landmark] leave-one-out errors
    exemplars: RegistrationTemplates


@dataclass(frozen=True)
class Landmarks:
    """Labeled points that `Model.landmarks` prepared for transfer."""

    names: list[str]  # in labeling order
    errors: dict[str, float]  # mean leave-one-out error in pixels, for each landmark that two or more references have
    warnings: tuple[str, ...]  # one message for each reference whose labels disagree with the other references
    components: dict[int, ComponentLandmarks] = field(repr=False)  # of those that have a labeled reference


def get_landmark_image_side(search: SearchSettings) -> int:
    """Return the longer side in pixels to which a larger image is reduced when landmarks are located in it."""
    detection_side = get_decoded_side(search.smallest)
    return max(detection_side, min(RESOLUTION_RATIO * detection_side, MAX_IMAGE_SIDE))


def _list_labels(annotations: Sequence[Annotation]) -> list[str]:
    return list(dict.fromkeys(point.label for annotation in annotations for point in annotation.points))


def register_landmarks(
    annotations: Sequence[Annotation], parameters: LearnedParameters, search: SearchSettings
) -> Landmarks:
    """Prepare the points of `annotations` for transfer within the components that they were labeled on."""
    names = _list_labels(annotations)
    _check_label_spelling(names)
    components = {
        index: _register_component(references, parameters.components[index], search)
        for index, references in _split_by_component(annotations, parameters, search).items()
    }
    totals = dict.fromkeys(names, 0.0)
    counts = dict.fromkeys(names, 0)
    for component in components.values():
        for index, name in enumerate(component.names):
            totals[name] += float(component.pixel_errors[:, index].sum())
            counts[name] += int(component.validation.is_validated[:, index].sum())
    errors = {name: totals[name] / counts[name] for name in names if counts[name]}
    warnings = tuple(message for component in components.values() for message in _format_warnings(component))
    return Landmarks(names, errors, warnings, components)


def _split_by_component(
    annotations: Sequence[Annotation], parameters: LearnedParameters, search: SearchSettings
) -> dict[int, list[Annotation]]:
    if len(parameters.components) == 1:
        return {0: list(annotations)}
    detector = MixtureDetector(parameters, replace(search, threshold=search.threshold * THRESHOLD_RATIO))
    references: dict[int, list[Annotation]] = {}
    for annotation in annotations:
        image = read_image(annotation.image, get_decoded_side(search.smallest))
        for component, points in split_annotation(annotation, image, detector).items():
            references.setdefault(component, []).append(points)
    return references


def _register_component(
    annotations: Sequence[Annotation], parameters: ModelParameters, search: SearchSettings
) -> ComponentLandmarks:
    """Make a reference of each instance that `annotations` label, learn from all, and validate them."""
    names = _list_labels(annotations)
    detector = make_reference_detector(parameters, search)
    exemplars = RegistrationTemplates.from_instance_maps(parameters.landmark_exemplars, parameters)
    labels = []
    instances = []
    references = []
    for annotation in annotations:
        image = read_image(annotation.image, get_landmark_image_side(search))
        for labeled in assign_points(annotation, image, detector):
            positions = {point.label: point.position for point in labeled.points}
            instance = align_instances([image], labeled.instance, exemplars, parameters)
            pixel_points = instance.poses.new_tensor([[positions.get(name, (0.0, 0.0)) for name in names]])
            is_labeled = torch.tensor([[name in positions for name in names]], device=parameters.device)
            points = pixel_points / max(image.width, image.height)
            labels.append(
                LabeledPoints(annotation.name, ImageSignature.from_image(image, positions.values()), positions)
            )
            instances.append(instance)
            references.append(build_reference(instance, points, is_labeled, parameters))
    model = train_landmark_model(LandmarkReferences.cat(references), [instance.crops for instance in instances])
    validation = cross_validate(instances, model, parameters)
    pixel_errors = _compute_pixel_errors(validation, instances, labels)
    return ComponentLandmarks(names, tuple(labels), model, validation, pixel_errors, exemplars)


def _compute_pixel_errors(
    validation: CrossValidation, instances: Sequence[AlignedInstances], labels: Sequence[LabeledPoints]
) -> torch.Tensor:
    """Return the leave-one-out errors [reference, landmark] in the pixels of each reference's image."""
    linear_maps = torch.cat([instance.poses[..., :2] for instance in instances]).cpu()
    units = linear_maps.new_tensor([max(labeled.signature.size) for labeled in labels])
    distances: torch.Tensor = (validation.residuals @ linear_maps.mT).norm(dim=-1)
    return distances * units[:, None]


def _format_warnings(component: ComponentLandmarks) -> tuple[str, ...]:
    """Return a message for each reference that has inconsistent labels."""
    validation = component.validation
    pixel_errors = component.pixel_errors
    names = component.names
    labels = component.labels
    messages = []
    for index in validation.is_inconsistent.any(1).nonzero()[:, 0].tolist():
        is_swapped = validation.is_swapped[index]
        details = [
            f"{names[i]!r} and {names[j]!r} appear to be swapped" for i, j in is_swapped.triu().nonzero().tolist()
        ]
        for i in (validation.is_inconsistent[index] & ~is_swapped.any(1)).nonzero()[:, 0].tolist():
            x, y = labels[index].positions[names[i]]
            details.append(
                f"{names[i]!r} at ({x:.0f}, {y:.0f}) is {pixel_errors[index, i]:.0f} pixels from its prediction"
            )
        messages.append(
            f"the labels of {labels[index].source} disagree with the other references: {'; '.join(details)}"
        )
    return tuple(messages)


def _check_label_spelling(names: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise HcmError(f"the labels {other!r} and {name!r} differ only in case; spell them the same, or rename one")
