"""Selection of a dataset by `data.name`."""

from hcm_torch.config.data import DataSettings
from hcm_torch.data.caltech101 import open_caltech101
from hcm_torch.data.dataset import ImageDataset, Sample, Split
from hcm_torch.data.demo_set import open_demo
from hcm_torch.data.image_directory import open_image_directory
from hcm_torch.data.weizmann import open_weizmann
from hcm_torch.errors import HcmError

__all__ = ["ImageDataset", "Sample", "open_dataset"]

_DATASETS = {
    "demo": open_demo,
    "folder": open_image_directory,
    "weizmann": open_weizmann,
    "caltech101": open_caltech101,
}


def open_dataset(settings: DataSettings, split: Split) -> ImageDataset:
    """Return the images of `split`. "val" falls back to "test" for a dataset without a tuning split."""
    if settings.name not in _DATASETS:
        raise HcmError(f"unknown dataset {settings.name!r}; expected one of: {', '.join(_DATASETS)}")
    if settings.masks and settings.name != "folder":
        raise HcmError(f"data.masks requires data=folder; data={settings.name} has its own masks")
    dataset = _DATASETS[settings.name](settings, split)
    if not dataset.samples:
        raise HcmError(f"no images in {dataset.root} are left to score; lower data.train_count or change data.split")
    return dataset
