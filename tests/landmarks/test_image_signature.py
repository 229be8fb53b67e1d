import io

import numpy as np
from PIL import Image

from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.image_io import read_image
from hcm_torch.landmarks.image_signature import ImageSignature, find_matching_signatures


def test_reencoded_image_matches_and_a_shifted_or_other_one_does_not():
    images = [make_demo_image(index)[0] for index in range(3)]
    signatures = [ImageSignature.from_image(read_image(image), [(100, 100), (200, 150)]) for image in images[:2]]
    stream = io.BytesIO()
    Image.fromarray(images[1]).save(stream, "JPEG", quality=75)
    queries = [images[0], Image.open(stream), images[2], np.roll(images[0], 1, 1), images[0][:-1]]
    assert [find_matching_signatures(read_image(query), signatures) for query in queries] == [[0], [1], [], [], []]


def test_motion_of_a_small_object_in_a_large_image_is_noticed():
    image = np.full((2000, 2000, 3), 200, np.uint8)
    image[1000:1040, 1000:1060] = 100
    signature = ImageSignature.from_image(read_image(image), [(1000, 1000), (1060, 1040)])
    assert find_matching_signatures(read_image(np.roll(image, 2, 0)), [signature]) == []
