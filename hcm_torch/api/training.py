"""`learn`: from a user's images to a `Model`."""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from statistics import mean

import torch
from tqdm import tqdm

from hcm_torch.api.model import Model
from hcm_torch.api.training_images import read_training_images
from hcm_torch.config.settings import Settings, validate_settings
from hcm_torch.data.image_io import ImageSource
from hcm_torch.detection.mixture import join_components
from hcm_torch.errors import NoObjectError
from hcm_torch.learning.mixture_trainer import TrainedComponent, train_model
from hcm_torch.ops.devices import resolve_device
from hcm_torch.ops.torch_state import isolate_torch_state
from hcm_torch.results import ComponentRecord, Record
from hcm_torch.segmentation.solver_pool import GraphCutSolver

REFUSAL_ADVICE = (
    "Add images that show the object larger and from one viewpoint, set search.rotation=180 or evidence=dinov2, "
    "or disable this check with learn.refuse=false"
)


def _make_component_record(component: TrainedComponent, names: list[str]) -> ComponentRecord:
    result = component.result
    used = [names[index] for index in compress(component.image_indices, result.contains_object)]
    return ComponentRecord(result.vocabularies, result.roots, used)


def learn(
    photos: Iterable[ImageSource],
    settings: Settings | None = None,
    device: str | torch.device = "auto",
    progress: bool = False,
) -> Model:
    """Learn a model from `photos`: unlabeled images of one or several views or kinds of object, or a directory of them.

    Raises HcmError if there are too few images, and NoObjectError if they have no common object.
    """
    settings = validate_settings(settings or Settings())
    device = resolve_device(device)
    seconds: dict[str, float] = {}
    start_time = time.perf_counter()
    with tqdm(total=1, desc="Learning", unit="stage", disable=not progress, leave=False) as progress_bar:

        def add_stages(count: int) -> None:
            progress_bar.total += count

        def finish_stage(stage: str) -> None:
            nonlocal start_time
            seconds[stage] = seconds.get(stage, 0.0) + time.perf_counter() - start_time
            start_time = time.perf_counter()
            progress_bar.update()

        selection = read_training_images(photos, settings.learn.most_photos, settings.seed)
        finish_stage("reading")
        thread_count = torch.get_num_threads()
        solver = GraphCutSolver(thread_count if thread_count > 2 and device.type == "cpu" else 0)
        with isolate_torch_state():
            components = train_model(selection.images, settings, device, solver, add_stages, finish_stage)

    result = components[0].result
    component_records = tuple(_make_component_record(component, selection.names) for component in components)
    used_names = {name for component in component_records for name in component.used}
    used = [name for name in selection.names if name in used_names]
    excluded = selection.excluded | {name: "the object was not found" for name in selection.names if name not in used}
    record = Record(
        result.vocabularies,
        result.roots,
        used,
        excluded,
        seconds,
        result.refusal,
        selection.unreadable,
        selection.warnings,
        min(component.result.consistency_score for component in components),
        mean(component.result.estimated_iou for component in components for _ in component.image_indices),
        component_records,
    )
    revision = result.parameters.features.get_source().revision
    parameters = join_components([component.result.parameters for component in components])
    model = Model(parameters, replace(settings, evidence=replace(settings.evidence, revision=revision)), record)
    if result.refusal and settings.learn.refuse:
        raise NoObjectError(f"{result.refusal}. {REFUSAL_ADVICE}", model)
    return model
