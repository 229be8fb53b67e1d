import numpy as np

from hcm_torch.data.image_io import DecodedImage
from hcm_torch.segmentation.mask_pasting import FrameMask, paste_instances

IMAGE = DecodedImage("", 200, 100, np.zeros((100, 200, 3), np.uint8))


def make_square(left, top, side):
    """Return a full square mask whose shape prior peaks at its middle column."""
    shape_prior = np.tile(1 - np.abs(np.linspace(-1, 1, side)), (side, 1))
    to_image = np.array([[1.0, 0, left], [0, 1, top]])
    return FrameMask(
        np.full((side, side), 255, np.uint8), np.zeros((4, side // 2, side // 2)), to_image, shape_prior, 0.6
    )


def test_shared_pixels_go_to_the_higher_shape_prior():
    labels, boxes = paste_instances([make_square(0, 0, 40), make_square(30, 0, 40)], IMAGE)
    assert boxes == {0: (0, 0, 35, 40), 1: (35, 0, 70, 40)}
    assert labels[20, 33:37].tolist() == [1, 1, 2, 2]


def test_invisible_masks_get_no_label():
    squares = [make_square(500, 0, 10), make_square(0, 0, 10), make_square(0, 0, 10), make_square(50, 0, 10)]
    labels, boxes = paste_instances(squares, IMAGE)
    assert list(boxes) == [1, 3]
    assert np.bincount(labels.flatten())[1:].tolist() == [100, 100]


def test_labels_are_uint16_above_255_instances():
    squares = [make_square(5 * (index % 40), 5 * (index // 40), 4) for index in range(300)]
    assert paste_instances(squares[:255], IMAGE)[0].dtype == np.uint8
    labels, boxes = paste_instances(squares, IMAGE)
    assert (labels.dtype, len(boxes)) == (np.uint16, 300)
    assert np.bincount(labels.flatten())[1:].tolist() == [16] * 300
