"""Run a model on its training images and pass the results to the training report."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hcm_torch.data.image_io import ImageSource, get_source_name
from hcm_torch.visualization.figures.layout import sample_evenly
from hcm_torch.visualization.training import write_training_report

if TYPE_CHECKING:
    from hcm_torch.api.model import Model

MAX_PARSED_IMAGES = 36  # each costs one inference


def write_model_report(
    model: "Model", images: Sequence[ImageSource], output_directory: Path, model_saved: bool = True
) -> list[Path]:
    """Write `report.html` and `figures/` for `model`, learned from `images`, and return the written paths.

    `model_saved` is false for a refused model, which has no checkpoint.
    """
    used_images = [image for image in images if get_source_name(image) not in model.record.left_out]
    selected_images = sample_evenly(used_images, MAX_PARSED_IMAGES)
    search = dataclasses.replace(model.settings.search, count=1)
    results = list(model.stream(selected_images, search))
    scores = {index: result.detections[0].score for index, result in enumerate(results) if result.detections}
    proposals = None
    if scores:
        best_index = max(scores, key=scores.__getitem__)
        proposals = results[best_index], model.proposals(selected_images[best_index])
    return write_training_report(
        output_directory,
        structure=model.structure,
        record=model.record,
        settings=dataclasses.asdict(model.settings),
        images=images,
        results=[result for result in results if not result.error],
        proposals=proposals,
        model_saved=model_saved,
    )
