"""Time learning, inference and their stages, through the commands and the Python API, and print Markdown tables.

The images are the Weizmann horses if HCM_DATA is set, and generated otherwise.
"""

import argparse
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from benchmarks.datasets import CROWD_GRID_SIDE, ImageDirectories
from benchmarks.measure import Measurement, print_table, run_python


@dataclass(frozen=True)
class Workload:
    training_counts: tuple[int, ...]
    test_counts: tuple[int, ...]
    image_sizes: tuple[tuple[int, int], ...]  # widths and heights
    large_image_count: int  # for each image size, and of crowds
    batch_image_count: int  # for interfaces and launch counts
    profiled_image_count: int


@dataclass(frozen=True)
class Machine:
    name: str
    device: str
    core_count: int | None = None


FULL = Workload((12, 50, 200), (1, 316, 3000), ((160, 120), (1600, 1200), (4000, 3000), (6000, 4000)), 12, 64, 128)
QUICK = Workload((12,), (1, 32), ((6000, 4000),), 2, 8, 16)
CORE_COUNT = len(os.sched_getaffinity(0))
MACHINES = {
    "1": Machine("1 core", "cpu", 1),
    "2": Machine("2 cores", "cpu", 2),
    "all": Machine(f"all {CORE_COUNT} cores", "cpu"),
    "cuda": Machine("CUDA", "cuda"),
}
INFERENCE_HEADER = ["Detections", "API, ms per image", "infer.py, s", "Peak MB", "GPU MB"]
GRABCUT_HEADER = "GrabCut on 1 core, ms per image"


def run_job(*arguments: object, **options: Any) -> Any:
    """Return the result of a function of `benchmarks.jobs`. `options` go to `run_python`."""
    return json.loads(run_python("-m", "benchmarks.jobs", *arguments, **options).output)


@cache
def measure_grabcut(directory: Path) -> str:
    return f"{1000 * run_job('time_grabcut', directory, core_count=1):.0f}" if find_spec("cv2") else "no OpenCV"


@cache
def list_exports() -> list[str]:
    """Return the key of every export flag that infer.py has."""
    exports = OmegaConf.create(run_python("infer.py", "--cfg", "job").output).export
    return [f"export.{name}" for name, value in exports.items() if value is False]


def format_memory(command: Measurement, api: dict[str, float]) -> list[str]:
    return [f"{command.megabytes:,.0f}", f"{api['gpu_megabytes']:,.0f}" if api["gpu_megabytes"] else ""]


class SpeedBenchmark:
    """The tables for one kind of evidence."""

    def __init__(self, images: ImageDirectories, machines: list[Machine], workload: Workload, evidence: str) -> None:
        self.images = images
        self.machines = machines
        self.workload = workload
        self.evidence = evidence
        self.root = images.root / evidence
        self.training_count = workload.training_counts[0]
        self.run_indices = itertools.count()
        self.largest_machines = list({machine.device: machine for machine in machines}.values())  # of each device

    def _run_command(self, script: str, machine: Machine, directory: Path, name: str, *overrides: str) -> Measurement:
        common = ["data=folder", f"data.root={directory}", f"out={self.root / name}", f"device={machine.device}"]
        return run_python(script, *common, "overwrite=true", *overrides, core_count=machine.core_count)

    def _run_training(self, machine: Machine, count: int) -> Measurement:
        directory = self.images.prepare_training(count)
        return self._run_command("train.py", machine, directory, f"model-{count}", f"evidence={self.evidence}")

    def _prepare_checkpoint(self) -> Path:
        checkpoint = self.root / f"model-{self.training_count}"
        if not checkpoint.exists():
            self._run_training(self.machines[-1], self.training_count)
        return checkpoint

    def _run_inference(self, machine: Machine, directory: Path, checkpoint: Path, *overrides: str) -> Measurement:
        name = f"inference-{next(self.run_indices)}"  # A new directory, so that no deletion is timed.
        return self._run_command("infer.py", machine, directory, name, f"ckpt={checkpoint}", *overrides)

    def _measure_inference(
        self, machine: Machine, directory: Path, annotation_path: Path | str = "", checkpoint: Path | None = None
    ) -> list[object]:
        checkpoint = checkpoint or self._prepare_checkpoint()
        arguments = (machine.device, directory, checkpoint, annotation_path)
        api = run_job("time_detection", *arguments, core_count=machine.core_count)
        overrides = [f"landmarks={annotation_path}"] if annotation_path else []
        command = self._run_inference(machine, directory, checkpoint, *overrides)
        milliseconds = 1000 * api["seconds"] / len(list(directory.iterdir()))
        return [api["detections"], f"{milliseconds:.1f}", f"{command.seconds:.2f}", *format_memory(command, api)]

    def _list_cases(self, counts: tuple[int, ...]) -> list[tuple[Machine, int]]:
        """The largest of three or more `counts` runs only on the largest machine of each device."""
        small_counts = counts[:-1] if len(counts) > 2 else counts
        return [
            (machine, count)
            for machine in self.machines
            for count in (counts if machine in self.largest_machines else small_counts)
        ]

    def print_learning(self) -> None:
        def measure_row(machine: Machine, count: int) -> list[object]:
            directory = self.images.prepare_training(count)
            api = run_job("time_learning", machine.device, directory, self.evidence, core_count=machine.core_count)
            command = self._run_training(machine, count)
            seconds = [f"{api['seconds']:.1f}", f"{command.seconds:.1f}"]
            return [machine.name, count, *seconds, *format_memory(command, api)]

        header = ["Machine", "Images", "API, s", "train.py, s", "Peak MB", "GPU MB"]
        print_table(
            "Learning", header, (measure_row(*case) for case in self._list_cases(self.workload.training_counts))
        )

    def print_inference(self) -> None:
        rows = (
            [machine.name, f"{count:,}", *self._measure_inference(machine, directory), measure_grabcut(directory)]
            for machine, count in self._list_cases(self.workload.test_counts)
            for directory in [self.images.prepare_test(count)]
        )
        print_table("Inference", ["Machine", "Images", *INFERENCE_HEADER, GRABCUT_HEADER], rows)
        import_seconds = min(run_python("-c", "import os, torch; os._exit(0)").seconds for _ in range(2))
        print(f"\n`import torch` alone takes {import_seconds:.2f} s.")

    def print_sizes(self) -> None:
        count = self.workload.large_image_count
        cases = {
            f"{size[0]} x {size[1]}": self.images.prepare_resized(count, size) for size in self.workload.image_sizes
        }
        cases[f"Crowds of {CROWD_GRID_SIDE**2}"] = self.images.prepare_crowds(count)
        rows = (
            [machine.name, label, *self._measure_inference(machine, directory), measure_grabcut(directory)]
            for machine in self.largest_machines
            for label, directory in cases.items()
        )
        print_table(f"Inference on {count} images each", ["Machine", "Images", *INFERENCE_HEADER, GRABCUT_HEADER], rows)

    def _measure_interfaces(self, machine: Machine) -> Iterator[list[object]]:
        directory = self.images.prepare_test(self.workload.batch_image_count)
        annotation_path = self.root / "landmarks.json"
        labeled_image = min(self.images.prepare_training(self.training_count).iterdir())
        checkpoint = self._prepare_checkpoint()
        run_job("write_annotation", machine.device, labeled_image, checkpoint, annotation_path)
        yield ["Masks", *self._measure_inference(machine, directory)]
        yield ["Landmarks", *self._measure_inference(machine, directory, annotation_path)]
        for key in list_exports():  # Only the command has exports. They include the landmarks.
            command = self._run_inference(machine, directory, checkpoint, f"landmarks={annotation_path}", f"{key}=true")
            yield [f"Landmarks, `{key}`", "", "", f"{command.seconds:.2f}", f"{command.megabytes:,.0f}", ""]

    def print_interfaces(self) -> None:
        rows = ([machine.name, *row] for machine in self.largest_machines for row in self._measure_interfaces(machine))
        print_table(
            f"Outputs for {self.workload.batch_image_count} images", ["Machine", "Output", *INFERENCE_HEADER], rows
        )

    def print_components(self) -> None:
        if self.evidence != "edges":  # Models that are learned separately have different codebooks.
            return
        count = self.workload.batch_image_count
        training_directory = self.images.prepare_two_views(self.images.prepare_training(2 * self.training_count))
        directory = self.images.prepare_two_views(self.images.prepare_test(count))
        checkpoint = self.images.root / "two-components.pt"
        run_job("write_two_components", self.machines[-1].device, training_directory, checkpoint)
        rows = (
            [machine.name, *self._measure_inference(machine, directory, checkpoint=checkpoint)]
            for machine in self.largest_machines
        )
        print_table(f"Two components, on {count} images", ["Machine", *INFERENCE_HEADER], rows)

    def print_stages(self) -> None:
        count = self.workload.profiled_image_count
        directories = (self.images.prepare_training(self.training_count), self.images.prepare_test(count))
        environment = {"CUDA_LAUNCH_BLOCKING": "1"}  # Attributes a kernel to the stage that launched it.
        for machine in self.largest_machines:
            arguments = (machine.device, *directories, self.evidence)
            profiles = run_job("time_stages", *arguments, core_count=1, environment=environment)
            learning, inference = (profile | {"all": sum(profile.values())} for profile in profiles.values())
            stages = sorted(learning | inference, key=lambda stage: (stage == "all", -inference.get(stage, 0)))
            rows = [
                [stage, f"{learning.get(stage, 0):.2f}", f"{1000 * inference.get(stage, 0) / count:.2f}"]
                for stage in stages
            ]
            header = ["Stage", f"Learning from {self.training_count} images, s", "Inference, ms per image"]
            print_table(f"Stages on {machine.device}, run sequentially on one core", header, rows)

    def print_launches(self) -> None:
        count = self.workload.batch_image_count
        directories = (self.images.prepare_training(self.training_count), self.images.prepare_test(count))
        counts = json.loads(run_python("-m", "benchmarks.launches", *directories, self.evidence).output)
        labels = {
            "learning": f"Learning from {self.training_count} images",
            "inference": f"Inference on {count} images",
        }
        rows = ([label, *(f"{total:,}" for total in counts[key])] for key, label in labels.items())
        print_table("On the fake CUDA device", ["Job", "Kernel launches", "Host synchronizations"], rows)


TABLES = {
    "learning": SpeedBenchmark.print_learning,
    "inference": SpeedBenchmark.print_inference,
    "sizes": SpeedBenchmark.print_sizes,
    "interfaces": SpeedBenchmark.print_interfaces,
    "components": SpeedBenchmark.print_components,
    "stages": SpeedBenchmark.print_stages,
    "launches": SpeedBenchmark.print_launches,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use few images, and finish in a few minutes")
    parser.add_argument("--on", nargs="+", choices=MACHINES, help="core counts, or cuda; default: all available")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--evidence", nargs="+", default=["edges"], help="edges, dinov2 or both")
    options = parser.parse_args()
    host = run_job("describe_machine")
    is_available = {"1": True, "2": CORE_COUNT >= 2, "all": CORE_COUNT > 2, "cuda": host["gpu"]}
    machines = [
        machine for key, machine in MACHINES.items() if (key in options.on if options.on else is_available[key])
    ]
    with tempfile.TemporaryDirectory() as root:
        images = ImageDirectories(Path(root))
        source = "Weizmann horses" if images.uses_real_data else "Generated images"
        print(f"{source}; torch {host['torch']}, {CORE_COUNT} cores, {host['gpu'] or 'no GPU'}.")
        for evidence in options.evidence:
            print(f"\n## evidence={evidence}")
            benchmark = SpeedBenchmark(images, machines, QUICK if options.quick else FULL, evidence)
            for name in options.tables:
                TABLES[name](benchmark)


if __name__ == "__main__":
    main()
