import numpy as np
import pytest
import torch
from PIL import Image

from hcm_torch.data.image_io import DecodedImage
from hcm_torch.landmarks.local_detectors import compute_responses, train_local_detectors
from hcm_torch.landmarks.local_features import CELL_SIZES, InstanceCrops, compute_window_features

FRAME = (48, 48)
POSES = torch.tensor([[[0.01, 0.0, 0.5], [0.0, 0.01, 0.375]]])


def make_crops(poses=POSES, declared_scale=1):
    """Crop a 400 x 300 random texture that is declared to be `declared_scale` times as large."""
    noise = np.random.default_rng(0).integers(0, 256, (45, 60, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC))
    image = DecodedImage("texture", 400 * declared_scale, 300 * declared_scale, pixels)
    return InstanceCrops.from_images([image], poses, FRAME)


def test_response_peaks_at_the_labeled_position_at_every_level():
    crops = make_crops()
    points = torch.tensor([[[-4.0, 3.0], [5.0, -2.0]]])
    detectors = train_local_detectors([crops], points, torch.eye(2)[None])
    for level, (colors, cell_size) in enumerate(zip(crops.build_pyramid(), CELL_SIZES, strict=True)):
        centers = points + cell_size * torch.tensor([2.0, -1.0])
        windows = compute_window_features(colors, crops, centers, cell_size * torch.eye(2)[None], 17)
        responses = compute_responses(detectors[level], windows, torch.ones(1, 1, 2))[0].flatten(1)
        assert responses.argmax(1).tolist() == [5 * 9 + 2] * 2
        assert responses.amax(1).tolist() == pytest.approx([1, 1], abs=0.25)


def test_crop_does_not_depend_on_the_size_before_decoding():
    assert torch.equal(make_crops().pixels, make_crops(declared_scale=3).pixels)


def test_gradients_are_zero_outside_the_image():
    crops = make_crops(torch.tensor([[[0.01, 0.0, 0.0], [0.0, 0.01, 0.375]]]))
    centers = torch.tensor([[[-15.0, 0.0], [15.0, 0.0]]])
    outside, inside = compute_window_features(crops.build_pyramid()[2], crops, centers, torch.eye(2)[None], 9)[
        0, :, :10
    ]
    assert outside.abs().max() < 0.01 < inside.abs().mean()
