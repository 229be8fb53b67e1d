from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hcm_torch.data.image_io import read_image
from hcm_torch.features.edgelets import EdgeletConfig
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.features.pyramid import LEVEL_GAP, PyramidConfig, make_pyramid_layout
from hcm_torch.features.resized_image import ResizedImage
from tests.api.samples import make_images

CPU = torch.device("cpu")


@given(st.floats(6, 30), st.floats(1, 6))
def test_levels_and_their_gaps_fit_without_overlap(min_cell_count, ratio):
    layout = make_pyramid_layout(ratio * min_cell_count, min_cell_count, CPU)
    coverage = np.zeros(layout.size, int)
    for top, left, side in layout.levels:
        coverage[top : top + side + LEVEL_GAP, left : left + side + LEVEL_GAP] += 1
    assert coverage.max() == 1
    assert coverage.sum() == sum((side + LEVEL_GAP) ** 2 for _, _, side in layout.levels)


def test_gains_remove_most_of_the_dependence_of_contrast_on_resolution():
    layout = make_pyramid_layout(30, 20, CPU)
    reference = FeatureExtractor(EdgeletConfig(), PyramidConfig(), use_objectness=False)
    coarse = replace(reference, pyramid=replace(reference.pyramid, pixels_per_cell=3.5))
    resized = [ResizedImage.from_image(read_image(pixels, 400), 400) for pixels in make_images(4)]
    images = reference.prepare_images(resized, CPU)
    valid_mask = layout.compute_valid_mask(images)

    def compute_contrast(features, gains=1.0):
        return (features.compute_pyramid(images, layout) * gains).movedim(1, -1)[valid_mask].std(0).mean()

    gains = layout.compute_contrast_gains(coarse.pyramid, np.inf, reference.pyramid.pixels_per_cell)
    expected = compute_contrast(reference)
    assert abs(compute_contrast(coarse, gains) - expected) < abs(compute_contrast(coarse) - expected) / 2
