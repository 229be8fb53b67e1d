"""The inference pipeline: loading, detection and mask pasting, overlapped, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from hcm_torch.api.detection_arrays import InstanceValues, download_detections
from hcm_torch.api.displayable_result import DisplayableResult
from hcm_torch.api.host_stages import NO_PREVIEW, RenderedImage, load_images, render_images
from hcm_torch.api.landmark_results import build_landmark_fields
from hcm_torch.api.landmarks import Landmarks, get_landmark_image_side
from hcm_torch.api.sources import CapturedSource, UnreadableImage
from hcm_torch.api.structure import ComponentNodes
from hcm_torch.config.classes import ClassNames
from hcm_torch.data.image_io import DecodedImage
from hcm_torch.detection.mixture_detector import MixtureDetector
from hcm_torch.detection.windows import SearchImage, get_decoded_side
from hcm_torch.ops.devices import is_out_of_memory
from hcm_torch.ops.prefetch import map_with_prefetch, split_into_chunks
from hcm_torch.ops.torch_state import can_limit_threads, isolate_torch_state, limit_to_one_thread
from hcm_torch.ops.workers import (
    IMAGES_PER_WORKER_TASK,
    MIN_IMAGES_FOR_WORKERS,
    call_in_worker,
    start_worker_pool,
    supports_shared_calls,
)
from hcm_torch.results import Detection, EnergyTerms, Result, Structure
from hcm_torch.segmentation.mask_pasting import Box, FrameMask
from hcm_torch.segmentation.solver_pool import GraphCutSolver

MAX_CPU_BATCH_SIZE = 32  # over all threads; the parser amortizes its index tables over a batch
MIN_CPU_BATCH_SIZE = 4
MAX_CPU_CHUNK_SIZE = 12
MAX_GPU_BATCH_SIZE = 256  # A GPU needs large batches to amortize kernel launches.
GPU_BYTES_PER_BATCH_IMAGE = 256 << 20  # of the device's total memory, most of which is left to other jobs
GPU_THREAD_COUNT = 2  # One prepares a batch on the host while the other's kernels run.


@dataclass(frozen=True)
class DetectedImage:
    """An image with its instances, whose masks are not yet pasted."""

    image: DecodedImage
    instances: list[InstanceValues]
    best_score: float  # NaN without any candidate
    is_truncated: bool


def _choose_batch_size(device: torch.device) -> int:
    if device.type != "cuda":
        return max(MAX_CPU_BATCH_SIZE // torch.get_num_threads(), MIN_CPU_BATCH_SIZE)
    total_memory: int = torch.cuda.get_device_properties(device).total_memory
    return min(max(total_memory // GPU_BYTES_PER_BATCH_IMAGE, 8), MAX_GPU_BATCH_SIZE)


def _call_function(pool: Executor | None, function: Callable[[Any], Any], argument: Any) -> Any:
    return call_in_worker(pool, function, argument) if pool else function(argument)


class Pipeline:
    """On the CPU, threads run whole batches and processes run the cuts. On CUDA, processes load and paste."""

    def __init__(
        self, detector: MixtureDetector, structure: Structure, landmarks: Landmarks | None, class_names: ClassNames
    ) -> None:
        self.detector = detector
        self.structure = structure
        self.landmarks = landmarks.components if landmarks else {}
        self.class_names = class_names
        components = detector.parameters.components
        self.nodes = [ComponentNodes.from_structure(structure, index) for index in range(len(components))]
        self.device = detector.parameters.device
        search = detector.search
        self.max_side = get_landmark_image_side(search) if landmarks else get_decoded_side(search.smallest)
        self.batch_size = _choose_batch_size(self.device)

    def run(self, sources: Iterator[CapturedSource], with_previews: bool) -> Iterator[Result]:
        """Yield the result of each of `sources`, in order."""
        thread_count = torch.get_num_threads()
        head = list(islice(sources, MIN_IMAGES_FOR_WORKERS if thread_count > 1 else 0))
        process_count = thread_count if len(head) == MIN_IMAGES_FOR_WORKERS else 0
        is_cpu = self.device.type == "cpu"
        solver = GraphCutSolver(process_count if is_cpu else 0)
        pool = start_worker_pool(process_count) if not is_cpu and supports_shared_calls() else None
        task_size = IMAGES_PER_WORKER_TASK if pool else 1

        load = partial(_call_function, pool, partial(load_images, self.detector.search.smallest))
        tasks = split_into_chunks(chain(head, sources), task_size)
        loaded = map_with_prefetch(load, tasks, thread_count, max(thread_count, self.batch_size // task_size))

        detection_thread_count = (thread_count + 1 if can_limit_threads() else 1) if is_cpu else GPU_THREAD_COUNT
        batches = self._collect_batches(chain.from_iterable(loaded))
        detect = partial(self._detect_batch, solver=solver)
        detected = map_with_prefetch(detect, batches, detection_thread_count, detection_thread_count)

        render_thread_count = thread_count if pool else min(thread_count, 4)  # More would only wait for the GIL.
        chunks = split_into_chunks(chain.from_iterable(detected), task_size)
        render = partial(self._build_results, pool=pool, with_previews=with_previews)
        yield from chain.from_iterable(map_with_prefetch(render, chunks, render_thread_count, 2 * render_thread_count))

    def _collect_batches(
        self, items: Iterable[SearchImage | UnreadableImage]
    ) -> Iterator[list[SearchImage | UnreadableImage]]:
        """Yield batches of `batch_size` images. A large image counts once for each of its further tiles."""
        batch = []
        size = 0
        for item in items:
            batch.append(item)
            size += max(1, len(item.tiles)) if isinstance(item, SearchImage) else 1
            if size >= self.batch_size:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _detect_batch(
        self, batch: list[SearchImage | UnreadableImage], solver: GraphCutSolver
    ) -> list[DetectedImage | UnreadableImage]:
        images = [item for item in batch if isinstance(item, SearchImage)]
        detected = iter(self._detect_within_memory(images, solver) if images else [])
        return [next(detected) if isinstance(item, SearchImage) else item for item in batch]

    def _detect_within_memory(self, images: list[SearchImage], solver: GraphCutSolver) -> list[DetectedImage]:
        """Running out of memory halves this batch and all later ones."""
        batch_size = self.batch_size
        chunk_size = min(batch_size, MAX_CPU_CHUNK_SIZE) if self.device.type == "cpu" else batch_size
        try:
            # Concurrent batches scale better than parallel small operations.
            with isolate_torch_state(), limit_to_one_thread():
                return self._detect_images(images, solver, chunk_size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or (batch_size == 1 and len(images) == 1):
                raise
        half = len(images) // 2
        self.batch_size = min(self.batch_size, max(1, half or batch_size // 2))
        parts = filter(None, [images[:half], images[half:]])
        return [detected for part in parts for detected in self._detect_within_memory(part, solver)]

    def _detect_images(self, images: list[SearchImage], solver: GraphCutSolver, chunk_size: int) -> list[DetectedImage]:
        detector = self.detector
        is_reported = [name is not None for name in self.class_names]
        output = detector.detect_instances(detector.prepare_images(images, chunk_size), solver, is_reported)
        counts = output.counts.tolist()
        image_indices = np.repeat(np.arange(len(images)), counts)[output.order.argsort()]
        instance_images = (images[index].decoded for index in image_indices)
        values: list[InstanceValues] = []
        for component, detections in output.detections.items():
            component_images = list(islice(instance_images, len(detections)))
            values += download_detections(
                detections, component_images, detector, component, self.landmarks.get(component)
            )
        instances = (values[index] for index in output.order)
        rows = zip(images, counts, output.best_scores.tolist(), output.is_truncated.tolist(), strict=True)
        return [
            DetectedImage(image.decoded, list(islice(instances, count)), *summary) for image, count, *summary in rows
        ]

    def _make_frame_mask(self, values: InstanceValues) -> FrameMask:
        component = int(values["component"])
        matte_weight = self.detector.parameters.components[component].segmentation.config.matte.weight
        shape_prior = self.detector.detectors[component].host_shape_prior
        return FrameMask(
            values["soft_mask"], values["color_models"], values["mask_to_image"], shape_prior, matte_weight
        )

    def _build_results(
        self, items: list[DetectedImage | UnreadableImage], pool: Executor | None, with_previews: bool
    ) -> list[Result]:
        tasks = [
            (item.image, list(map(self._make_frame_mask, item.instances)))
            for item in items
            if isinstance(item, DetectedImage)
        ]
        rendered = iter(_call_function(pool, partial(render_images, with_previews), tasks))
        return [
            self._build_result(item, next(rendered), is_shared=pool is not None)
            if isinstance(item, DetectedImage)
            else self._build_error_result(item)
            for item in items
        ]

    def _build_error_result(self, item: UnreadableImage) -> Result:
        labels = np.zeros((0, 0), np.uint8)
        return DisplayableResult(item.name, 0, 0, [], labels, NO_PREVIEW, self.structure, item.error)

    def _build_result(self, item: DetectedImage, rendered: RenderedImage, is_shared: bool) -> Result:
        """Arrays in shared memory are copied, because results may be kept in any number."""
        image = item.image
        detections = [self._build_detection(item.instances[index], box, image) for index, box in rendered.boxes.items()]
        warnings = image.warnings
        if item.is_truncated:
            limit = self.detector.search.max_detections
            warnings += (
                f"{image.name or 'an image'}: more than search.max_detections={limit} instances are above the "
                "threshold; only the best are reported",
            )
        has_rejection = not item.instances and not math.isnan(item.best_score)
        return DisplayableResult(
            name=image.name,
            width=image.width,
            height=image.height,
            detections=detections,
            instances=rendered.labels.copy() if is_shared else rendered.labels,
            preview=rendered.preview.copy() if is_shared else rendered.preview,
            structure=self.structure,
            warnings=warnings,
            best_rejected_score=item.best_score if has_rejection else None,
        )

    def _build_detection(self, values: InstanceValues, box: Box, image: DecodedImage) -> Detection:
        """The arrays are copied, so that a detection does not retain its batch's pinned memory."""
        component = int(values["component"])
        nodes = self.nodes[component]
        landmarks = self.landmarks.get(component)
        return Detection(
            score=float(values["score"]),
            box=(float(box[0]), float(box[1]), float(box[2]), float(box[3])),
            mirrored=bool(values["mirrored"]),
            angle=float(values["angle"]),
            state=nodes.expand_state(values["state"]),
            present=nodes.expand_presence(values["present"]),
            energy=EnergyTerms(*nodes.expand_energy(values["energy"])),
            to_photo=values["to_image"].copy(),
            component=component,
            class_name=str(self.class_names[component]),
            **(build_landmark_fields(landmarks, values, box, image) if landmarks else {}),
        )
