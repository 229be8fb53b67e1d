"""Dataclasses of tensors that are indexed, concatenated and moved like one tensor, and batched selection."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

FIXED_POINT_UNIT = 1024
CPU_CHUNK_PIXEL_COUNT = 1 << 17  # Smaller chunks fit the L2 cache better, but have more dispatch overhead.


class TensorContainer:
    """Base of dataclasses whose fields are tensors, other containers, or plain values."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def _iterate_fields(self) -> Iterator[tuple[str, Any]]:
        return ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to every tensor, recursively."""
        changes: dict[str, Any] = {
            name: function(value) if isinstance(value, Tensor) else value.map(function)
            for name, value in self._iterate_fields()
            if isinstance(value, Tensor | TensorContainer)
        }
        return dataclasses.replace(self, **changes)

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device))


class TensorBatch(TensorContainer):
    """A container whose tensors all have the same leading dimensions."""

    def __len__(self) -> int:
        return len(next(self._iterate_fields())[1])

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda tensor: tensor[index])

    @classmethod
    def cat(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches` along the first dimension. Plain fields come from the first batch."""
        if len(batches) == 1:
            return batches[0]

        def concatenate_values(values: list[Any]) -> Any:
            if isinstance(values[0], Tensor):
                return torch.cat(values)
            return values[0].cat(values) if isinstance(values[0], TensorBatch) else values[0]

        names = [name for name, _ in batches[0]._iterate_fields()]
        return cls(**{name: concatenate_values([getattr(batch, name) for batch in batches]) for name in names})


def split_evenly(length: int, max_size: int) -> list[slice]:
    """Return the fewest slices of at most `max_size` items that divide `length` items, with nearly equal sizes."""
    count = -(-length // max_size)
    return [slice(index * length // count, (index + 1) * length // count) for index in range(count)]


def split_for_cache(length: int, pixel_count: int, device: torch.device) -> list[slice]:
    """Divide `length` items of `pixel_count` pixels each into chunks that fit a CPU's cache. A GPU gets one chunk."""
    return split_evenly(length, length if device.type == "cuda" else max(1, CPU_CHUNK_PIXEL_COUNT // pixel_count))


def concatenate_chunks(chunks: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat(chunks)`, without copying a single chunk."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))


def select_top_k(scores: Tensor, count: int) -> Tensor:
    """Return the indices [..., count] of the largest `scores` [..., n], best first. Ties keep their order."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def gather_batched(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values` [*batch, n, *rest] at `indices` [*batch, k], as [*batch, k, *rest]."""
    trailing_shape = values.shape[indices.dim() :]
    expanded = indices.reshape(*indices.shape, *[1] * len(trailing_shape)).expand(*indices.shape, *trailing_shape)
    return values.gather(indices.dim() - 1, expanded)


def compute_histogram(bins: Tensor, weights: Tensor, bin_count: int) -> Tensor:
    """Return the sums [..., bin_count] of `weights` [..., n], each in [0, 1], grouped by `bins` [..., n].

    The sums use fixed point, because floating-point atomic additions on CUDA are not deterministic.
    """
    counts = torch.zeros(*weights.shape[:-1], bin_count, dtype=torch.int32, device=weights.device)
    return counts.scatter_add_(-1, bins.expand(weights.shape), (weights * FIXED_POINT_UNIT).int()) / FIXED_POINT_UNIT


def compute_soft_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection over union [view] of two batches of soft masks [view or 1, 1, H, W]."""
    return torch.minimum(first, second).sum((1, 2, 3)) / torch.maximum(first, second).sum((1, 2, 3)).clamp_min(1)
