import numpy as np
import pytest
from PIL import Image, ImageDraw

from hcm_torch.features.edgelets import EdgeletConfig
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.features.pyramid import PyramidConfig
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.learning.appearance import MAX_AGREEMENT, compute_appearance_agreement
from hcm_torch.segmentation.color_model import ColorConfig

COLORS = [(220, 30, 30), (20, 30, 160), (240, 230, 60), (10, 10, 10), (250, 250, 250), (200, 60, 220)]


def measure_agreement(colors, mode, device):
    images = []
    for index, color in enumerate(colors):
        image = Image.new("RGB", (400, 400), (60, 170, 70))
        ImageDraw.Draw(image).ellipse((60 + 20 * index, 80, 300, 200 + 25 * index), color)
        images.append(ResizedImage(np.asarray(image.convert(mode).convert("RGB")), image.size))
    features = FeatureExtractor(EdgeletConfig(), PyramidConfig(), use_objectness=True)
    return compute_appearance_agreement(features.prepare_images(images, device), ColorConfig())


@pytest.mark.parametrize(
    ("colors", "mode", "expected"),
    [(COLORS[:1] * 6, "RGB", MAX_AGREEMENT), (COLORS, "RGB", 0), (COLORS[:1] * 6, "L", 0)],
    ids=["one color", "unrelated colors", "gray"],
)
def test_only_recurring_colors_of_the_salient_regions_are_evidence(colors, mode, expected, device):
    assert measure_agreement(colors, mode, device) == pytest.approx(expected, abs=0.01)
