import numpy as np

from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.learning.null_model import TILE_COUNT, shuffle_tiles


def test_shuffling_permutes_whole_tiles():
    labels = np.arange(TILE_COUNT**2, dtype=np.uint8).reshape(TILE_COUNT, TILE_COUNT)
    pixels = np.kron(labels, np.ones((8, 8), np.uint8))[..., None].repeat(3, 2)
    shuffled = shuffle_tiles(ResizedImage(pixels, (40, 30)), np.random.default_rng(0))
    shuffled_labels = shuffled.pixels[::8, ::8, 0]
    assert (shuffled.pixels[..., 0] == np.kron(shuffled_labels, np.ones((8, 8)))).all()
    assert sorted(shuffled_labels.flat) == list(labels.flat) != list(shuffled_labels.flat)
    assert shuffled.size == (40, 30)
