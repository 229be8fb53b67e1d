import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.resized_image import ResizedImage

IMAGES = ImageBatch.from_images(
    [ResizedImage(np.full((16, 16, 3), 40 * index, np.uint8), (16, 10 + index)) for index in range(5)],
    torch.device("cpu"),
)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=8))
def test_slices_concatenate_to_the_selected_rows(rows):
    selected = ImageBatch.cat(IMAGES.slice_rows(np.array(rows)))
    assert torch.equal(selected.color, IMAGES.color[rows])
    assert torch.equal(selected.extent, IMAGES.extent[rows])


def test_consecutive_rows_are_one_view_and_no_rows_are_none():
    (view,) = IMAGES.slice_rows(np.arange(1, 4))
    assert view.color.data_ptr() == IMAGES.color[1].data_ptr()
    assert IMAGES.slice_rows(np.array([])) == []
