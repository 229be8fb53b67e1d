"""The synthetic demo images as a dataset, rendered into a cache directory on first use."""

import os
import zlib
from pathlib import Path

from PIL import Image

from hcm_torch.config.data import DataSettings
from hcm_torch.data import demo
from hcm_torch.data.dataset import ImageDataset, Sample, Split, get_train_count, select_evaluation_split, shuffle_items
from hcm_torch.errors import HcmError
from hcm_torch.files import write_atomically

SPLITS = {"test": range(12, 60), "val": range(12, 36)}
_TRAINING_POOL = [index for index in range(1048) if index not in SPLITS["test"]]


def open_demo(settings: DataSettings, split: Split) -> ImageDataset:
    """Return images 0-11 for training, by default, and 12-59 for evaluation."""
    evaluation_indices = select_evaluation_split(SPLITS, settings, split)
    train_count = get_train_count(settings, len(_TRAINING_POOL))
    training_indices = sorted(shuffle_items(_TRAINING_POOL, settings.draw)[:train_count])
    indices = training_indices if split == "train" else evaluation_indices
    root = Path(settings.root or _get_cache_directory()).expanduser().absolute()
    try:
        return ImageDataset(root, [_render_sample(index, root) for index in indices])
    except OSError as error:
        raise HcmError(
            f"can't write the demo images to {root}: {error.strerror}; set data.root to a writable directory"
        ) from None


def _get_cache_directory() -> Path:
    """The name contains a checksum of the rendering code, so that no version reads another's images."""
    checksum = zlib.crc32(Path(demo.__file__).read_bytes())
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hcm_torch", f"demo-{checksum:08x}")


def _render_sample(index: int, root: Path) -> Sample:
    image_path = root / "photos" / f"demo{index:04d}.png"
    mask_path = root / "masks" / image_path.name
    if not (image_path.exists() and mask_path.exists()):
        for path, pixels in zip((image_path, mask_path), demo.make_demo_image(index), strict=True):
            with write_atomically(path) as partial_path:
                Image.fromarray(pixels).save(partial_path, "PNG", compress_level=1)
    return Sample.from_files(root, image_path, mask_path)
