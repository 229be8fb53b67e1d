"""A training run: learn a model, and write its checkpoint, summary, report and scores."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from hcm_torch.data.registry import ImageDataset, Sample, open_dataset
from hcm_torch.errors import HcmError, NoObjectError
from hcm_torch.runs.config import TrainConfig
from hcm_torch.runs.console import print_dataset, print_metrics, print_refusal, print_warning, show_progress
from hcm_torch.runs.data_config import make_data_metadata
from hcm_torch.runs.exit_status import SUCCESS, UNREADABLE_INPUTS
from hcm_torch.runs.input_protection import RunInput, check_output_location, list_dataset_inputs, list_path_inputs
from hcm_torch.runs.jsonl_io import read_json_object
from hcm_torch.runs.manifest import RunHeader
from hcm_torch.runs.output_directory import OutputDirectory, lock_output_directory, make_resume_error
from hcm_torch.runs.run_identity import DIGESTS_FILE, compute_file_digest, compute_listing_digest, flatten_config
from hcm_torch.runs.scoring import ResultCounter, compute_metrics, count_training_images, score_sample
from hcm_torch.runs.startup import pause_garbage_collection
from hcm_torch.runs.training_summary import make_training_summary, print_training_summary

if TYPE_CHECKING:
    from hcm_torch import Model

CHECKPOINT_FILE = "model.pt"
REFUSED_DIRECTORY = "refused"  # for the report of a refused run, where the output directory keeps an earlier model


def list_training_inputs(config: TrainConfig) -> Iterator[RunInput]:
    """Yield the files that `run_training` may read."""
    yield from list_path_inputs("evidence.backbone", config.evidence.backbone)
    yield from list_dataset_inputs(open_dataset(config.data, "train"))
    if config.evaluate:
        yield from list_dataset_inputs(open_dataset(config.data, "val"))


def run_training(config: TrainConfig) -> int:
    """Train as `config` specifies, and return the exit status."""
    config.validate_values()
    dataset = open_dataset(config.data, "train")
    evaluation_samples = _open_evaluation_samples(config) if config.evaluate else []
    check_output_location(config.out, dataset)
    identity = flatten_config(asdict(config.settings)) | {"images": compute_listing_digest(dataset.samples)}
    header = RunHeader("train", identity)
    planned_names = [CHECKPOINT_FILE, DIGESTS_FILE, "summary.json", "report.html"]
    planned_names += ["metrics.json"] if evaluation_samples else []

    with lock_output_directory(
        config.out, header, planned_names, partial(list_training_inputs, config), config.overwrite, config.resume
    ) as directory:
        with pause_garbage_collection():
            from hcm_torch import load
            from hcm_torch.runs.training_report import write_model_report

        print_dataset(dataset)
        start_time = time.perf_counter()
        if directory.is_resumed and directory.contains_output(CHECKPOINT_FILE):
            _check_images_are_unchanged(dataset, directory)
            print("Resuming with the saved model")
            model = load(directory.path / CHECKPOINT_FILE, config.device)
        else:
            model = _learn_and_save_model(config, dataset, directory, header)
        summary = make_training_summary(model, dataset, config, time.perf_counter() - start_time)
        directory.write_json("summary.json", summary)
        print_training_summary(summary)
        with directory.commit_writes():
            write_model_report(model, [sample.path for sample in dataset.samples], directory.path)
        status = _evaluate_model(model, evaluation_samples, directory) if evaluation_samples else SUCCESS
        for message in (*(model.record.left_out[name] for name in model.record.unreadable), *model.record.warnings):
            print_warning(message)
        print_refusal(model.record.refusal)
        print(f"Model: {directory.path / CHECKPOINT_FILE}\nReport: {directory.path / 'report.html'}")
        return UNREADABLE_INPUTS if model.record.unreadable else status


def _open_evaluation_samples(config: TrainConfig) -> list[Sample]:
    dataset = open_dataset(config.data, "val")
    samples = [sample for sample in dataset.samples if sample.load_ground_truth]
    if not samples:
        advice = "; ".join(dataset.warnings) or "add data.masks=DIRECTORY"
        raise HcmError(f"evaluate=true needs ground-truth masks, and no image to be scored has one; {advice}")
    for message in dataset.warnings:
        print_warning(message)
    return samples


def _learn_and_save_model(
    config: TrainConfig, dataset: ImageDataset, directory: OutputDirectory, header: RunHeader
) -> "Model":
    """An earlier run in `directory` is deleted only after learning has succeeded."""
    from hcm_torch import learn

    paths = [sample.path for sample in dataset.samples]
    try:
        model = learn(paths, config.settings, config.device, progress=sys.stderr.isatty())
    except NoObjectError as error:
        _write_refusal_report(error, dataset, directory, header)
        raise
    model.metadata["data"] = make_data_metadata(config.data)
    # Of a set that is larger than the training sample, hashing every image would take longer than learning.
    is_sampled = len(paths) > config.learn.most_photos
    used_paths = set(model.record.used)
    hashed_samples = [sample for sample in dataset.samples if not is_sampled or str(sample.path) in used_paths]
    directory.start_run(header)
    directory.write_json(DIGESTS_FILE, {sample.name: compute_file_digest(sample.path) for sample in hashed_samples})
    with directory.commit_writes():
        model.save(directory.path / CHECKPOINT_FILE)
    return model


def _check_images_are_unchanged(dataset: ImageDataset, directory: OutputDirectory) -> None:
    digests = read_json_object(directory.path / DIGESTS_FILE)
    if not digests:
        raise make_resume_error(directory.path, f"its image digests ({DIGESTS_FILE}) are missing")
    for sample in dataset.samples:
        if sample.name in digests and compute_file_digest(sample.path) != digests[sample.name]:
            raise make_resume_error(directory.path, f"the content of the image {sample.path} has changed")


def _write_refusal_report(
    error: NoObjectError, dataset: ImageDataset, directory: OutputDirectory, header: RunHeader
) -> None:
    from hcm_torch.runs.training_report import write_model_report
    from hcm_torch.visualization.training import write_refusal_report

    if directory.contains_output(CHECKPOINT_FILE):
        report_directory = directory.path / REFUSED_DIRECTORY
        print(f"The earlier model in {directory.path} is kept")
    else:
        report_directory = directory.path
        directory.start_run(replace(header, refused=True))
    with directory.commit_writes():
        if error.model is None:
            write_refusal_report(report_directory, str(error))
        else:
            paths = [sample.path for sample in dataset.samples]
            write_model_report(error.model, paths, report_directory, model_saved=False)
    print(f"Report: {report_directory / 'report.html'}")


def _evaluate_model(model: "Model", samples: Sequence[Sample], directory: OutputDirectory) -> int:
    """Write metrics.json for `samples`, and return the exit status."""
    results = show_progress(model.stream([sample.path for sample in samples]), "Evaluating", len(samples))
    rows = (
        {
            "image": sample.name,
            "detections": [{"class": detection.class_name} for detection in result.detections],
            "error": result.error,
            "warnings": result.warnings,
            "best_rejected_score": result.best_rejected_score,
            **score_sample(result, sample),
        }
        for result, sample in zip(results, samples, strict=True)
    )
    counter = ResultCounter()
    if metrics := compute_metrics(counter.count_rows(rows), count_training_images(samples, model.record.used)):
        directory.write_json("metrics.json", metrics)
        print_metrics(metrics)
    counter.print_warnings(model.settings.search.threshold)
    return counter.exit_status
