"""`Model` and `load`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hcm_torch.api.landmarks import Landmarks, register_landmarks
from hcm_torch.api.pipeline import Pipeline
from hcm_torch.api.sources import draw_sources, is_lazy_iterable
from hcm_torch.api.structure import build_structure
from hcm_torch.checkpoint.schema import Checkpoint, compute_digest, serialize_value
from hcm_torch.checkpoint.storage import read_checkpoint, write_checkpoint
from hcm_torch.config.classes import resolve_classes
from hcm_torch.config.settings import SearchSettings, Settings, validate_search
from hcm_torch.data.annotations import Annotation
from hcm_torch.data.image_io import ImageSource, list_sources, read_image
from hcm_torch.data.landmark_files import read_landmark_files
from hcm_torch.detection.mixture import LearnedParameters, join_components
from hcm_torch.detection.mixture_detector import MixtureDetector
from hcm_torch.detection.scoring import propose_nodes
from hcm_torch.detection.windows import SearchImage, get_decoded_side
from hcm_torch.errors import HcmError, PhotoError
from hcm_torch.ops.devices import resolve_device
from hcm_torch.ops.torch_state import isolate_torch_state
from hcm_torch.results import Record, Result, Structure
from hcm_torch.segmentation.solver_pool import GraphCutSolver

AnnotationSource = Annotation | str | os.PathLike[str]


def _replace_backbone_path(parameters: LearnedParameters, path: str) -> LearnedParameters:
    source = replace(parameters.features.get_source(), backbone=path)
    features = parameters.features.replace_source(source)
    return join_components([replace(component, features=features) for component in parameters.components])


class Model:
    """A hierarchical compositional model with a component for each view or kind of object."""

    def __init__(
        self, parameters: LearnedParameters, settings: Settings, record: Record, metadata: dict[str, Any] | None = None
    ) -> None:
        self.known = parameters  # the learned tensors: the tree, its Gaussians, the shape prior
        self.settings = settings
        self.record = record  # how it was learned: vocabularies, hypotheses, excluded images
        self.metadata = metadata or {}  # plain values that are saved with it; the commands record the data set here
        self._cached_detector: MixtureDetector | None = None

    @property
    def device(self) -> torch.device:
        return self.known.device

    @cached_property
    @isolate_torch_state()
    def structure(self) -> Structure:
        """The tree in its reference state."""
        return build_structure(self.known)

    @property
    def fingerprint(self) -> str:
        """A digest of the parameters and of all settings except the path of the backbone."""
        settings = replace(self.settings, evidence=replace(self.settings.evidence, backbone=""))
        return compute_digest(serialize_value([_replace_backbone_path(self.known, ""), settings]))

    def detect(
        self,
        photos: ImageSource | Iterable[ImageSource],
        search: SearchSettings | None = None,
        landmarks: Landmarks | None = None,
        classes: str | Iterable[str | None] | None = None,
    ) -> Result | list[Result]:
        """Return one result for one image, and a list for several images or a directory.

        A single unreadable image raises PhotoError. Among several, it gives a result with an `error`.
        `classes` has a name for each component: equal names join components in a class, and None drops one.
        """
        sources, is_single = (photos, False) if is_lazy_iterable(photos) else list_sources(photos)
        results = list(self.stream(sources, search, landmarks, classes))
        if is_single and results[0].error:
            raise PhotoError(results[0].error)
        return results[0] if is_single else results

    def stream(
        self,
        photos: ImageSource | Iterable[ImageSource],
        search: SearchSettings | None = None,
        landmarks: Landmarks | None = None,
        classes: str | Iterable[str | None] | None = None,
        with_previews: bool = True,
    ) -> Iterator[Result]:
        """Yield results in input order, in bounded memory. An unreadable image gives a result with an `error`.

        An item is read when it is drawn from `photos`, which may then reuse, close or delete it.
        Without `with_previews`, each `preview` is empty.
        """
        class_names = resolve_classes(classes, len(self.known.components))
        pipeline = Pipeline(self._get_detector(search), self.structure, landmarks, class_names)
        return pipeline.run(draw_sources(photos, pipeline.max_side), with_previews)

    @isolate_torch_state()
    def landmarks(
        self, files: AnnotationSource | Sequence[AnnotationSource], search: SearchSettings | None = None
    ) -> Landmarks:
        """Register the points of LabelMe or TPS `files`. Raises HcmError if an image lacks the object."""
        sources = [files] if isinstance(files, Annotation | str | os.PathLike) else files
        if not sources:
            raise HcmError("landmarks need at least one LabelMe or TPS file")
        annotations = [source for source in sources if isinstance(source, Annotation)]
        annotations += read_landmark_files(path for path in sources if not isinstance(path, Annotation)).annotations
        search = validate_search(search or self.settings.search)
        return register_landmarks(annotations, self.known, search)

    @isolate_torch_state()
    def proposals(self, photo: ImageSource) -> dict[str, np.ndarray]:
        """Return each inner node's proposals [k, 3] (x, y, score) in one image, by node id (the paper's Figure 5).

        Of several components, only the one that parses the image best has entries.
        """
        mixture = self._get_detector(replace(self.settings.search, count=1))
        image = read_image(photo, get_decoded_side(mixture.search.smallest))
        batch = mixture.prepare_images([SearchImage.from_image(image, mixture.search.smallest)])
        component = 0
        if len(mixture.detectors) > 1:
            component = min(mixture.detect_instances(batch, GraphCutSolver()).detections, default=0)
        detector = mixture.detectors[component]
        pose = detector.propose_instances(batch).poses[:, 0]
        proposals = propose_nodes(batch.images, pose, detector.parameters).cpu().numpy()
        unit = max(image.width, image.height)
        structure = self.structure.select_component(component)
        ids = structure.ids[structure.leaf_count :]
        return {name: rows[rows[:, 2] > 0] * (unit, unit, 1) for name, rows in zip(ids, proposals, strict=True)}

    def to(self, device: str | torch.device) -> "Model":
        """Move this model to `device` (auto, cpu, cuda or cuda:1), and return it."""
        self.known = self.known.to(resolve_device(device))
        self._cached_detector = None
        return self

    def save(self, path: str | Path) -> None:
        """Write a checkpoint atomically."""
        write_checkpoint(Checkpoint(self.settings, self.known, self.record, self.metadata), path)

    def _get_detector(self, search: SearchSettings | None) -> MixtureDetector:
        search = validate_search(search or self.settings.search)
        detector = self._cached_detector
        if detector is None or detector.parameters is not self.known or detector.search != search:
            with isolate_torch_state():
                detector = self._cached_detector = MixtureDetector(self.known, search)
        return detector

    def _repr_png_(self) -> bytes:
        from hcm_torch.visualization.notebook import render_model_png  # Only notebooks need it.

        return render_model_png(self.structure, self.record.refusal)


@isolate_torch_state()
def load(path: str | Path, device: str | torch.device = "auto", backbone: str | None = None) -> Model:
    """Read a checkpoint, or the run directory that contains one. `backbone` is a new path of the pretrained weights."""
    device = resolve_device(device)
    checkpoint = read_checkpoint(path)
    settings = checkpoint.settings
    settings = replace(settings, evidence=replace(settings.evidence, backbone=backbone or settings.evidence.backbone))
    parameters = _replace_backbone_path(checkpoint.parameters, settings.evidence.backbone)
    return Model(parameters.to(device), settings, checkpoint.record, checkpoint.metadata)
