"""Image directories for timing: the Weizmann horses if `HCM_DATA` is set, else generated images."""

import os
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

from PIL import Image

from hcm_torch.config.data import DataSettings
from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.registry import open_dataset

MAX_DISTINCT_IMAGES = 316  # A larger test directory repeats its images.
CROWD_GRID_SIDE = 3
CROWD_TILE_SIZE = (320, 240)


class ImageDirectories:
    """Creates each directory under `root` on first use."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.uses_real_data = bool(os.environ.get("HCM_DATA"))

    def prepare_training(self, count: int) -> Path:
        if self.uses_real_data:
            samples = open_dataset(DataSettings("weizmann", train_count=count), "train").samples
            return self._copy_images(f"train-{count}", (sample.path for sample in samples))
        return self._copy_images(f"train-{count}", map(self._generate_image, range(count)))

    def prepare_test(self, count: int) -> Path:
        if self.uses_real_data:
            paths = [sample.path for sample in open_dataset(DataSettings("weizmann"), "test").samples]
        else:
            paths = [self._generate_image(1000 + index) for index in range(min(count, MAX_DISTINCT_IMAGES))]
        return self._copy_images(f"test-{count}", islice(cycle(paths), count))

    def prepare_resized(self, count: int, size: tuple[int, int]) -> Path:
        """Return a directory of test images as JPEGs of `size` (width, height)."""
        directory = self.root / f"test-{count}-{size[0]}"
        if not directory.exists():
            directory.mkdir()
            for path in self.prepare_test(count).iterdir():
                with Image.open(path) as image:
                    image.convert("RGB").resize(size).save(directory / f"{path.stem}.jpg", quality=90)
        return directory

    def prepare_crowds(self, count: int) -> Path:
        """Return a directory of `count` mosaics, each a square grid of test images."""
        directory = self.root / f"crowds-{count}"
        if not directory.exists():
            directory.mkdir()
            width, height = CROWD_TILE_SIZE
            tiles = iter(sorted(self.prepare_resized(count * CROWD_GRID_SIDE**2, CROWD_TILE_SIZE).iterdir()))
            for index in range(count):
                mosaic = Image.new("RGB", (CROWD_GRID_SIDE * width, CROWD_GRID_SIDE * height))
                for tile_index in range(CROWD_GRID_SIDE**2):
                    row, column = divmod(tile_index, CROWD_GRID_SIDE)
                    with Image.open(next(tiles)) as tile:
                        mosaic.paste(tile, (column * width, row * height))
                mosaic.save(directory / f"{index:04d}.jpg", quality=90)
        return directory

    def prepare_two_views(self, source_directory: Path) -> Path:
        """Return `source_directory` with every second image rotated by 90 degrees, as a second view."""
        directory = self.root / f"two-views-{source_directory.name}"
        if not directory.exists():
            directory.mkdir()
            for index, path in enumerate(sorted(source_directory.iterdir())):
                with Image.open(path) as image:
                    rotated = image.convert("RGB").rotate(90 * (index % 2), expand=True)
                    rotated.save(directory / f"{path.stem}.jpg", quality=90)
        return directory

    def _generate_image(self, index: int) -> Path:
        path = self.root / f"demo-{index}.jpg"
        if not path.exists():
            Image.fromarray(make_demo_image(index)[0]).save(path, quality=90)
        return path

    def _copy_images(self, name: str, paths: Iterable[Path]) -> Path:
        directory = self.root / name
        if not directory.exists():
            directory.mkdir()
            for index, path in enumerate(paths):
                (directory / f"{index:04d}{path.suffix}").write_bytes(path.read_bytes())
        return directory
