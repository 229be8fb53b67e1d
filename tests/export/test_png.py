import io

import numpy as np
import pytest
from PIL import Image

from hcm_torch.export.png import encode_gray_png


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1), (7, 13)])
def test_pillow_decodes_the_encoded_pixels(shape, dtype):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True).T
    decoded = np.asarray(Image.open(io.BytesIO(encode_gray_png(pixels))))
    assert decoded.dtype == dtype
    assert np.array_equal(decoded, pixels)
