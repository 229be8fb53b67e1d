"""Partitioning a list of images into shards, and the model structure that each shard saves for the merge."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from hcm_torch.errors import HcmError
from hcm_torch.files import write_atomically
from hcm_torch.results import Structure

STRUCTURE_FILE = ".structure.npz"  # lets the merge write its report without the checkpoint

Item = TypeVar("Item")


@dataclass(frozen=True)
class Shard:
    """Every `count`-th image, from the `number`-th. The stride spreads each subdirectory over all shards."""

    number: int = 1
    count: int = 1

    @classmethod
    def from_string(cls, text: str | None) -> "Shard":
        """Parse `i/n`. `0/n` equals `n/n`, so that jobs may count from 0 or from 1."""
        if text is None:
            return cls()
        match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
        if not match or int(match[1]) > int(match[2]):
            raise HcmError(f"shard={text} is invalid: expected i/n with i from 1 to n, such as shard=2/8")
        return cls(int(match[1]) or int(match[2]), int(match[2]))

    def select_items(self, items: list[Item]) -> list[Item]:
        return items[self.number - 1 :: self.count]

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


def save_structure(structure: Structure, output_directory: Path) -> None:
    with write_atomically(output_directory / STRUCTURE_FILE) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **asdict(structure))


def load_structure(output_directory: Path) -> Structure:
    with np.load(output_directory / STRUCTURE_FILE) as arrays:
        return Structure(**dict(arrays) | {"ids": arrays["ids"].tolist()})
