from pathlib import PurePosixPath

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hcm_torch.export.masks import make_mask_names, write_masks

PATH_COMPONENTS = st.sampled_from(
    ["a.jpg", "A.JPG", "a.png", "a.jpg.png", "a.jpg.jpg", "a.jpg-2.png", "a", "é" * 125 + ".jpg"]
)


def test_names_drop_the_extension_unless_they_collide():
    names = ["s/a.jpg", "s/a.png", "a.jpg", "v1.2.HEIC"]
    assert make_mask_names(names) == ["s/a.jpg.png", "s/a.png.png", "a.png", "v1.2.png"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.lists(PATH_COMPONENTS, min_size=1, max_size=2).map("/".join), unique=True))
def test_names_never_collide_on_a_case_insensitive_file_system(names):
    masks = [PurePosixPath(name.lower()) for name in make_mask_names(names)]
    assert len(set(masks)) == len(names)
    assert not set(masks) & {mask.parent for mask in masks}
    assert all(mask.suffix == ".png" and len(mask.name.encode()) <= 250 for mask in masks)


def test_masks_are_8_bit_pngs_of_the_image_size(make_result, tmp_path):
    result = make_result((2, 3, 12, 8), (40, 30, 80, 60))
    assert write_masks(result, tmp_path, "s/a.png") == [tmp_path / "masks/s/a.png", tmp_path / "instances/s/a.png"]
    for directory, expected in {"masks": 255 * result.mask, "instances": result.instances}.items():
        with Image.open(tmp_path / directory / "s/a.png") as image:
            assert (image.format, image.mode) == ("PNG", "L")
            assert np.array_equal(image, expected)
    assert write_masks(make_result(size=(0, 0), error="damaged"), tmp_path, "b.png") == []


def test_more_than_255_instances_give_a_16_bit_label_map(make_result, tmp_path):
    result = make_result(*[(index, 0, index + 1, 2) for index in range(1000)], size=(1000, 3))
    with Image.open(write_masks(result, tmp_path, "a.png")[1]) as image:
        assert image.mode == "I;16"
        assert np.array_equal(image, result.instances)
