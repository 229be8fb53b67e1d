"""Images of more than 8 bits per sample must give the pixels of their 8-bit original."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from hcm_torch.data.image_io import decode_image, read_image
from hcm_torch.errors import PhotoError
from tests.data.helpers import compute_mean_error, make_stored_image


def encode_tiff(samples, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, samples, **{"photometric": "rgb" if samples.ndim == 3 else "minisblack"} | options)
    return stream.getvalue()


def encode_planar_tiff(samples):
    if samples.ndim == 2:
        return encode_tiff(samples, byteorder=">")
    return encode_tiff(samples.transpose(2, 0, 1), planarconfig="separate", bigtiff=True)


def encode_netpbm(samples):
    header = f"P{6 if samples.ndim == 3 else 5}\n# comment\n{samples.shape[1]} {samples.shape[0]}\n65535\n"
    return header.encode() + samples.astype(">u2").tobytes()


def decode_pixels(content):
    return decode_image(io.BytesIO(content), "a").pixels


def rescale_image(image, white, dtype=np.uint16):
    samples = np.asarray(image) * (white / 255)
    return (samples if np.dtype(dtype).kind == "f" else samples.round()).astype(dtype)


ENCODERS = {
    "tiff": encode_tiff,
    "lzw": lambda samples: encode_tiff(samples, compression="lzw", predictor=True, tile=(32, 32)),
    "planar": encode_planar_tiff,
    "png": imagecodecs.png_encode,
    "netpbm": encode_netpbm,
}


@pytest.fixture(scope="module", params=["RGB", "L"])
def original(request, image):
    return image.reduce(4).convert(request.param)


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_any_bit_depth_with_or_without_hot_pixels(original, encoder, bit_depth):
    samples = rescale_image(original, 2**bit_depth - 1)
    expected = np.array(original.convert("RGB"))
    assert np.array_equal(decode_pixels(ENCODERS[encoder](samples)), expected)
    samples[[0, 9, 40], [0, 30, 7]] = 65535
    expected[[0, 9, 40], [0, 30, 7]] = 255
    assert np.array_equal(decode_pixels(ENCODERS[encoder](samples)), expected)
    assert np.array_equal(read_image(samples).pixels, expected)


@pytest.mark.parametrize(
    ("dtype", "white"), [("f2", 1), ("f4", 1), ("f8", 1), ("f4", 255), ("f4", 4095), ("i2", 4095), ("u4", 65535)]
)
def test_float_and_integer_tiffs(original, dtype, white):
    assert np.array_equal(decode_pixels(encode_tiff(rescale_image(original, white, dtype))), original.convert("RGB"))


@pytest.mark.parametrize("no_data", [np.nan, -np.inf, np.finfo(np.float32).min])
def test_missing_values_are_black_and_do_not_affect_the_scale(original, no_data):
    samples = rescale_image(original, 1, np.float32)
    samples[:20] = no_data
    pixels = decode_pixels(encode_tiff(samples))
    assert not pixels[:20].any()
    assert np.array_equal(pixels[20:], np.asarray(original.convert("RGB"))[20:])


@pytest.mark.parametrize("white", [4095, 65535])
def test_white_is_zero(image, white):
    gray = image.convert("L")
    content = encode_tiff(white - rescale_image(gray, white), photometric="miniswhite")
    assert np.array_equal(decode_pixels(content), gray.convert("RGB"))


@given(exponent=st.floats(-9, 12), offset=st.sampled_from([-3, -0.5, 0, 0.1, 5, 100]))
def test_any_affine_encoding_keeps_the_content_and_its_contrast(exponent, offset):
    ramp = np.linspace(0, 1, 1200).reshape(30, 40) ** 1.1
    pixels = decode_pixels(encode_tiff((ramp + offset) * 10**exponent))[..., 0]
    assert np.ptp(pixels) >= 63
    assert np.corrcoef(pixels.ravel(), ramp.ravel())[0, 1] > 0.995


@pytest.mark.parametrize(("offset", "dtype"), [(29000, np.uint16), (-1000, np.int16)])
def test_integer_data_with_an_offset_is_stretched(offset, dtype):
    ramp = np.arange(256).repeat(4).reshape(32, 32)
    assert compute_mean_error(decode_pixels(encode_tiff((3 * ramp + offset).astype(dtype)))[..., 0], ramp) < 1


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("i8", 255)])
@pytest.mark.parametrize("divisor", [16, 256])
def test_a_dark_array_converted_from_8_bits_is_restored(image, dtype, white, divisor):
    dark = (np.asarray(image, int) // divisor).astype(np.uint8)
    assert np.array_equal(read_image(rescale_image(dark, white, dtype)).pixels, dark)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, lambda rgba: encode_tiff(rgba, extrasamples=[2])])
def test_alpha_is_scaled_separately_from_12_bit_color(encode):
    rgba = np.zeros((8, 8, 4), np.uint16)
    rgba[:4] = (4095, 0, 1606, 65535)
    pixels = decode_pixels(encode(rgba))
    assert (pixels[:4] == (255, 0, 100)).all()
    assert (pixels[4:] == 255).all()


def test_orientation_pages_and_extra_channels_of_a_16_bit_tiff(image):
    stored, _ = make_stored_image(image, 6)
    page = np.pad(rescale_image(stored, 4095), [(0, 0), (0, 0), (0, 1)])
    options = {"photometric": "rgb", "extrasamples": [0], "extratags": [(274, "H", 1, 6)]}
    decoded = decode_image(io.BytesIO(encode_tiff(np.stack([page, page]), **options)), "a.tif")
    assert np.array_equal(decoded.pixels, image)
    assert decoded.warnings[0].startswith("a.tif: skipped page or frame 2 of 2")
    assert decoded.warnings[1].startswith("a.tif: skipped 1 extra channel")


def test_frames_that_the_caller_opened_with_pillow_keep_their_low_bits(image):
    frames = np.stack([np.asarray(image), np.asarray(image)[::-1]])
    with Image.open(io.BytesIO(encode_tiff(rescale_image(frames, 1023), photometric="rgb"))) as opened:
        assert np.array_equal([read_image(frame).pixels for frame in ImageSequence.Iterator(opened)], frames)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_truncated_file_is_an_error(original, encoder):
    content = ENCODERS[encoder](rescale_image(original, 4095))
    with pytest.raises(PhotoError, match="can't read a: "):
        decode_pixels(content[: len(content) // 2])
