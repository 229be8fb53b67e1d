"""Learning a model with one component for each view or kind of object in the training images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from hcm_torch.config.settings import Settings
from hcm_torch.errors import NoObjectError
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.learning.components.clustering import partition_images
from hcm_torch.learning.model_config import make_model_config
from hcm_torch.learning.trainer import COMPONENT_STAGES, TrainingResult, train_component
from hcm_torch.learning.training_set import TrainingSet
from hcm_torch.segmentation.solver_pool import GraphCutSolver

MIN_CELL_RESPONSE = 0.01  # below which all images are blank


@dataclass(frozen=True)
class TrainedComponent:
    result: TrainingResult
    image_indices: list[int]  # of the images that it was learned from, in the order of `result.contains_object`


def train_model(
    images: Sequence[ResizedImage],
    settings: Settings,
    device: torch.device,
    solver: GraphCutSolver,
    add_stages: Callable[[int], None],
    finish_stage: Callable[[str], None],
) -> list[TrainedComponent]:
    """Partition `images`, and learn a component from each group that has a common object.

    If no group has one, a single component is learned from all images. `learn.root` applies to the first component.
    `add_stages` is called with the number of further stages, and `finish_stage` with the name of each.
    """
    add_stages(1 + len(COMPONENT_STAGES))
    training_set = TrainingSet.from_images(images, settings, make_model_config(settings).template, device)
    primary = training_set.primary_batch
    if float(primary.cells[:, : primary.features.orientation_count].abs().max()) < MIN_CELL_RESPONSE:
        raise NoObjectError("no shape recurs in the training images: they are blank, or have almost no edges")
    groups = partition_images(training_set, settings)
    finish_stage("evidence")
    if len(groups) > 1:
        add_stages((len(groups) - 1) * len(COMPONENT_STAGES))
        components: list[TrainedComponent] = []
        for indices in groups:
            learn = replace(settings.learn, root=0) if components else settings.learn
            subset = training_set.select_images(indices)
            result = train_component(subset, replace(settings, learn=learn), solver, finish_stage)
            if result.refusal is None:
                components.append(TrainedComponent(result, indices))
        if components:
            return components
        add_stages(len(COMPONENT_STAGES))
    return [TrainedComponent(train_component(training_set, settings, solver, finish_stage), list(range(len(images))))]
