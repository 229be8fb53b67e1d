"""A lower bound on the single-core time of inference, from the bytes and FLOPs of its tensor operations."""

import sys
import tempfile
import timeit
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import hcm_torch
from benchmarks.datasets import ImageDirectories
from benchmarks.measure import print_table
from benchmarks.stages import classify_frame

IMAGE_COUNT = 32
# Operations that read only part of their first argument, with the elements read per element written.
READS_PER_OUTPUT = {"grid_sampler": 4, "grid_sampler_2d": 4, "index": 1, "index_select": 1, "gather": 1}
NO_OP_NAMES = ("empty", "empty_like", "new_empty", "_unsafe_view")


def _count_bytes(values: object) -> int:
    tensors = [tensor for tensor in tree_leaves(values) if isinstance(tensor, torch.Tensor)]
    # An expanded tensor is read once.
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class OperationCounter(TorchDispatchMode):
    """Counts each stage's operations, the bytes that they read and write, and the FLOPs of their matrix products."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = defaultdict[str, Counter[str]](Counter)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # In inference mode, composite operations such as `matmul` are not yet decomposed.
            if (output := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return output
        output = func(*args, **(kwargs or {}))
        packet = func.overloadpacket
        if not func.is_view and packet.__name__ not in NO_OP_NAMES:
            reads_per_output = READS_PER_OUTPUT.get(packet.__name__)
            bytes_read = (
                min(_count_bytes(args[0]), reads_per_output * _count_bytes(output)) + _count_bytes(args[1:])
                if reads_per_output
                else _count_bytes(args)
            )
            flops = flop_registry[packet](*args, **(kwargs or {}), out_val=output) if packet in flop_registry else 0
            self.stages[classify_frame(sys._getframe())].update(
                calls=1, bytes=bytes_read + _count_bytes(output), flops=flops
            )
        return output


def measure_throughput() -> tuple[float, float]:
    """Return the bytes per second of an addition within the cache, and the FLOP/s of a large matrix product."""
    a, b, c = torch.ones(3, 250_000)
    square = torch.ones(1024, 1024)
    addition_seconds = min(timeit.repeat(lambda: torch.add(a, b, out=c), number=100, repeat=10)) / 100
    product_seconds = min(timeit.repeat(lambda: square @ square, number=1, repeat=10))
    return 3 * a.nbytes / addition_seconds, 2 * 1024**3 / product_seconds


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        directories = ImageDirectories(Path(root))
        model = hcm_torch.learn(directories.prepare_training(12), device="cpu")
        paths = sorted(directories.prepare_test(IMAGE_COUNT).iterdir())
        model.detect(paths[0])
        with OperationCounter() as counter:
            model.detect(paths)
    bandwidth, flop_rate = measure_throughput()
    rows = (
        [
            stage,
            round(count["calls"] / IMAGE_COUNT),
            f"{count['bytes'] / IMAGE_COUNT / 1e6:.0f}",
            f"{count['flops'] / IMAGE_COUNT / 1e6:.0f}",
            f"{1000 * (count['bytes'] / bandwidth + count['flops'] / flop_rate) / IMAGE_COUNT:.1f}",
        ]
        for stage, count in sorted(counter.stages.items(), key=lambda pair: -pair[1]["bytes"])
    )
    print(f"One core moves {bandwidth / 1e9:.0f} GB/s, and multiplies at {flop_rate / 1e9:.0f} GFLOP/s.")
    print_table("Lower bounds per image", ["Stage", "Operations", "MB moved", "MFLOP", "Bound, ms"], rows)


if __name__ == "__main__":
    main()
