from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from hcm_torch.features.image_batch import ImageBatch
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.learning.border_affinity import compute_background_probability

SKY, BAND, OBJECT = range(3)


def compute_probability(band_feature, device):
    """Return the labels and the background probability of images in which a band passes behind the object."""
    labels = torch.full((12, 16, 16), SKY, device=device)
    labels[:, 7:9] = BAND
    labels[1:, 5:11, 5:11] = OBJECT
    labels[0, 5:11, :6] = OBJECT
    images = ImageBatch.from_images([ResizedImage(np.zeros((32, 32, 3), np.uint8), (32, 32))] * 12, device)
    features = F.normalize(torch.tensor([[1.0, 0, 0], band_feature, [0, 0, 1]], device=device))[labels]
    images = replace(images, patch_features=features.permute(0, 3, 1, 2), objectness=(labels != SKY)[:, None].float())
    return labels, compute_background_probability(images)[:, 0]


def test_horizon_is_background_but_an_object_that_one_image_crops_is_not(device):
    labels, probability = compute_probability([0.8, 1, -0.3], device)
    assert probability[labels == OBJECT].max() == 0
    assert probability[labels != OBJECT].min() == 1


def test_band_that_resembles_the_object_is_not_background(device):
    _, probability = compute_probability([0, 1, 0.5], device)
    assert not probability.any()
