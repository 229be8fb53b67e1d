"""An inference run: a checkpoint applied to a data set, with its outputs in one directory."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hcm_torch.config.classes import ClassNames, resolve_classes
from hcm_torch.config.data import DataSettings
from hcm_torch.config.settings import SearchSettings, validate_search
from hcm_torch.data.annotations import Annotation
from hcm_torch.data.landmark_files import LandmarkFiles, read_landmark_files
from hcm_torch.data.registry import ImageDataset, open_dataset
from hcm_torch.export.masks import make_mask_names
from hcm_torch.runs.config import InferConfig
from hcm_torch.runs.console import format_count, print_dataset, show_progress
from hcm_torch.runs.data_config import DatasetPresets, resolve_data_settings
from hcm_torch.runs.finalize import finalize_inference, list_top_level_outputs
from hcm_torch.runs.input_protection import RunInput, check_output_location, list_dataset_inputs, list_path_inputs
from hcm_torch.runs.landmark_files import list_landmark_inputs, print_landmarks, summarize_landmarks, summarize_scales
from hcm_torch.runs.manifest import RunHeader
from hcm_torch.runs.output_directory import lock_output_directory
from hcm_torch.runs.processes import interleave_worker_streams
from hcm_torch.runs.resources import allocate_all_gpus
from hcm_torch.runs.result_writer import (
    MASK_DIRECTORIES,
    ImageTask,
    StagedResult,
    WriterSettings,
    commit_result,
    restore_progress,
    stage_results,
)
from hcm_torch.runs.run_identity import compute_digest, compute_file_digest, compute_listing_digest, flatten_config
from hcm_torch.runs.scoring import count_training_images
from hcm_torch.runs.shards import STRUCTURE_FILE, Shard, save_structure
from hcm_torch.runs.startup import pause_garbage_collection

if TYPE_CHECKING:
    from hcm_torch import Landmarks, Model


@dataclass(frozen=True)
class InferenceInputs:
    """Everything that an `InferConfig` selects."""

    checkpoint_path: Path
    model: "Model"
    search: SearchSettings
    classes: ClassNames
    data: DataSettings
    dataset: ImageDataset
    landmark_files: LandmarkFiles

    @classmethod
    def from_config(cls, config: InferConfig, presets: DatasetPresets, device: str) -> "InferenceInputs":
        model = _load_model(config, device)
        search = validate_search(replace(model.settings.search, **config.search))
        classes = resolve_classes(config.classes, len(model.known.components))
        data = resolve_data_settings(config.data, model.metadata.get("data"), presets)
        dataset = open_dataset(data, "test")
        checkpoint_path = Path(config.ckpt, "model.pt") if Path(config.ckpt).is_dir() else Path(config.ckpt)
        landmark_files = read_landmark_files(config.landmarks, dataset.root)
        return cls(checkpoint_path, model, search, classes, data, dataset, landmark_files)

    def list_files(self) -> Iterator[RunInput]:
        yield RunInput("ckpt", self.checkpoint_path)
        yield from list_path_inputs("evidence.backbone", self.model.settings.evidence.backbone)
        yield from (RunInput("landmarks", path) for path in list_landmark_inputs(self.landmark_files))
        yield from list_dataset_inputs(self.dataset)


def list_inference_inputs(config: InferConfig, presets: DatasetPresets) -> Iterator[RunInput]:
    """Yield the files that `run_inference` would read."""
    return InferenceInputs.from_config(config, presets, "cpu").list_files()


def run_inference(config: InferConfig, presets: DatasetPresets) -> int:
    """Run inference as `config` specifies, and return the exit status."""
    config.validate_values()
    with pause_garbage_collection():
        from hcm_torch import load  # noqa: F401  Imports torch before the timer starts.

    start_time = time.perf_counter()
    allocations = allocate_all_gpus() if config.device == "all" else []
    inputs = InferenceInputs.from_config(config, presets, allocations[0].device if allocations else config.device)
    model = inputs.model
    check_output_location(config.out, inputs.dataset)
    shard = Shard.from_string(config.shard)
    mask_names = make_mask_names([sample.name for sample in inputs.dataset.samples])
    tasks = shard.select_items(list(map(ImageTask, inputs.dataset.samples, mask_names)))
    header = RunHeader("infer", _make_identity(config, inputs, shard))
    has_ground_truth = any(task.sample.load_ground_truth for task in tasks)
    planned_names = list_top_level_outputs(Path(config.out).expanduser(), config.export, has_ground_truth)
    planned_names += [f"{kind}/{task.mask_name}" for task in tasks for kind in MASK_DIRECTORIES]
    planned_names += [STRUCTURE_FILE] if config.shard else []

    with lock_output_directory(
        config.out, header, planned_names, inputs.list_files, config.overwrite, config.resume
    ) as directory:
        print_dataset(inputs.dataset)
        annotations = inputs.landmark_files.annotations
        landmarks = model.landmarks(annotations, inputs.search) if annotations else None
        if landmarks:
            print_landmarks(landmarks, inputs.landmark_files)
        directory.start_run(header)
        print(f"Writing to {directory.path}")
        if completed_count := restore_progress(directory, tasks):
            print(f"Resuming after {format_count(completed_count, 'image')}")
        if config.shard:
            print(f"Shard {shard} has {format_count(len(tasks), 'image')}")
            with directory.commit_writes():
                save_structure(model.structure, directory.path)

        pending_tasks = tasks[completed_count:]
        writer_settings = WriterSettings(directory.path, directory.staging_directory, config.export)
        worker_count = min(len(allocations), len(pending_tasks))
        if worker_count > 1:
            print(f"Detecting on {worker_count} GPUs")
            detect_shard = partial(_detect_in_worker, config, inputs.search, annotations, writer_settings)
            functions = [
                partial(detect_shard, pending_tasks[index::worker_count], allocations[index].device)
                for index in range(worker_count)
            ]
            staged_results = interleave_worker_streams(functions, allocations[:worker_count])
        else:
            staged_results = _detect_and_stage(
                model, inputs.search, inputs.classes, landmarks, writer_settings, pending_tasks
            )
        with closing(staged_results):
            for result in show_progress(staged_results, "Detecting", len(tasks), completed_count):
                commit_result(directory, result)

        summary = {
            "root": str(inputs.dataset.root),
            "passed_over": inputs.dataset.skipped_files,
            "dataset_warnings": list(inputs.dataset.warnings),
            "refusal": model.record.refusal,
            "scored_training_images": count_training_images((task.sample for task in tasks), model.record.used),
            **summarize_landmarks(inputs.landmark_files, landmarks),
            **summarize_scales(inputs.landmark_files, inputs.dataset.samples, config.export.scale),
            "seconds": round(time.perf_counter() - start_time, 3),
            "settings": asdict(config) | _get_resolved_settings(inputs),
            "device": "all" if worker_count > 1 else str(model.device),
        }
        return finalize_inference(directory, model.structure, summary)


def _load_model(config: InferConfig, device: str) -> "Model":
    from hcm_torch import load

    return load(config.ckpt, device, **config.evidence)


def _make_identity(config: InferConfig, inputs: InferenceInputs, shard: Shard) -> dict[str, Any]:
    """The content of the images and masks is not included: `restore_progress` compares it image by image."""
    samples = inputs.dataset.samples
    return flatten_config({"search": asdict(inputs.search)}) | {
        "model": inputs.model.fingerprint,
        "classes": list(inputs.classes),
        "images": compute_listing_digest(samples),
        "data.masks": compute_digest([sample.load_ground_truth is not None for sample in samples]),
        "landmarks": compute_digest(list(map(compute_file_digest, list_landmark_inputs(inputs.landmark_files)))),
        "export.cutouts": config.export.cutouts,
        "export.crops": config.export.crops,
        "shard": str(shard),
    }


def _get_resolved_settings(inputs: InferenceInputs) -> dict[str, Any]:
    return {
        "data": asdict(inputs.data),
        "search": asdict(inputs.search),
        "classes": list(inputs.classes),
        "evidence": {"backbone": inputs.model.settings.evidence.backbone},
    }


def _detect_and_stage(
    model: "Model",
    search: SearchSettings,
    classes: Sequence[str | None] | None,
    landmarks: "Landmarks | None",
    writer_settings: WriterSettings,
    tasks: Sequence[ImageTask],
) -> Generator[StagedResult, None, None]:
    results = model.stream([task.sample.path for task in tasks], search, landmarks, classes, with_previews=False)
    yield from stage_results(results, tasks, writer_settings, use_processes=model.device.type == "cuda")


def _detect_in_worker(
    config: InferConfig,
    search: SearchSettings,
    annotations: list[Annotation],
    writer_settings: WriterSettings,
    tasks: Sequence[ImageTask],
    device: str,
) -> Iterator[StagedResult]:
    """Process one GPU's `tasks` in a worker process, which loads its own copy of the model."""
    with pause_garbage_collection():
        model = _load_model(config, device)
    landmarks = model.landmarks(annotations, search) if annotations else None
    return _detect_and_stage(model, search, config.classes, landmarks, writer_settings, tasks)
