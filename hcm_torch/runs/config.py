"""The configuration of a training run and of an inference run."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

from hcm_torch.config.data import DataSettings
from hcm_torch.config.settings import Settings, validate_settings
from hcm_torch.errors import HcmError
from hcm_torch.runs.shards import Shard


@dataclass
class RunConfig:
    """The keys that training and inference share."""

    out: str = "outputs/${now:%Y-%m-%d_%H-%M-%S_%f}"  # with microseconds, because two runs can start in one second
    device: str = "auto"  # auto, cpu, cuda or cuda:1; for inference also all
    overwrite: bool = False  # replace an earlier run in `out`
    resume: bool = False  # finish an earlier run in `out`
    jobs_per_gpu: int | None = None  # concurrent sweep jobs on one GPU; None derives it from the GPU's memory

    def validate_values(self) -> None:
        """Raise HcmError for a value outside its range."""
        if not self.out:
            raise HcmError("out is empty: expected a directory")
        if self.overwrite and self.resume:
            raise HcmError("set overwrite=true or resume=true, not both")
        if not re.fullmatch(r"auto|all|cpu|cuda(:\d+)?", self.device):
            raise HcmError(f"device={self.device} is invalid: expected auto, cpu, cuda, cuda:N or, for inference, all")
        _check_minimum("jobs_per_gpu", self.jobs_per_gpu, 1)


@dataclass
class TrainConfig(Settings, RunConfig):
    data: DataSettings = field(default_factory=DataSettings)
    evaluate: bool | None = None  # None evaluates only in a sweep, and only where there is ground truth

    @property
    def settings(self) -> Settings:
        return Settings(**{definition.name: getattr(self, definition.name) for definition in fields(Settings)})

    def validate_values(self) -> None:
        super().validate_values()
        if self.device == "all":
            raise HcmError("device=all is for inference: training uses one device, and a sweep distributes its jobs")
        _check_minimum("data.train_count", self.data.train_count, 1)
        validate_settings(self.settings)


@dataclass
class ExportSettings:
    """Optional outputs of inference."""

    coco: bool = False  # boxes, masks and keypoints as COCO JSON
    csv: bool = False  # one row per detection
    cutouts: bool = False  # each detection on a transparent background
    crops: bool = False  # each detection, aligned to the model frame
    coco_polygons: bool = False  # COCO JSON with polygons instead of run lengths
    tps: bool = False  # the landmarks, for geomorph and MorphoJ
    labelme: bool = False  # one LabelMe file per image, for review
    yolo: bool = False  # Ultralytics data sets for segmentation and pose
    scale: float | None = None  # units per pixel; None takes it from the TPS files in `landmarks`
    seed: int = 0  # of the YOLO split


@dataclass
class InferConfig(RunConfig):
    """`data`, `search` and `evidence` contain only the keys that override the checkpoint's values."""

    ckpt: str = ""  # model.pt, or the directory that contains it
    data: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] = field(default_factory=dict)
    evidence: dict[str, Any] = field(default_factory=dict)
    landmarks: list[str] = field(default_factory=list)  # annotation files, or directories of them
    classes: list[str | None] | None = None  # a name for each component; equal names join them, and None drops one
    export: ExportSettings = field(default_factory=ExportSettings)
    shard: str | None = None  # i/n

    def validate_values(self) -> None:
        super().validate_values()
        if not self.ckpt:
            raise HcmError("ckpt is missing: set ckpt=RUN/model.pt, a checkpoint that train.py wrote; see --help")
        _check_minimum("data.train_count", self.data.get("train_count"), 1)
        Shard.from_string(self.shard)
        if self.export.tps and not self.landmarks:
            raise HcmError("export.tps=true needs labeled points: set landmarks=PATH")
        if self.export.scale is not None and not 0 < self.export.scale < math.inf:
            raise HcmError(
                f"export.scale={self.export.scale} is invalid: expected a positive number of units per pixel"
            )


def _check_minimum(key: str, value: int | None, minimum: int) -> None:
    if value is not None and value < minimum:
        raise HcmError(f"{key}={value} is invalid: expected an integer of at least {minimum}, or null")
