import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, ImageSequence

from hcm_torch.data.image_io import decode_image, get_source_name, list_sources, read_image
from hcm_torch.errors import PhotoError
from tests.data.helpers import INVERSE_TRANSPOSITIONS, compute_mean_error, make_stored_image, save_image


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp", ".webp", ".ppm", ".PNG"])
@pytest.mark.parametrize("max_side", [None, 100])
def test_lossless_formats_give_the_same_pixels(image, tmp_path, suffix, max_side):
    path = save_image(tmp_path / "été, a=b" / f"x y{suffix}", image, lossless=True)
    decoded = read_image(path, max_side)
    assert (decoded.name, decoded.width, decoded.height) == (str(path), 320, 240)
    assert np.array_equal(decoded.pixels, read_image(image, max_side).pixels)
    assert decoded.pixels.flags.writeable and decoded.pixels.flags.c_contiguous


@pytest.mark.parametrize("name", ["a.heic", "really-heic.jpg"])
def test_heic_is_detected_by_content_and_oriented_once(image, tmp_path, name):
    stored, exif = make_stored_image(image, 6)
    pillow_heif.encode("RGB", stored.size, stored.tobytes(), tmp_path / name, quality=90, exif=exif.tobytes())
    assert compute_mean_error(read_image(tmp_path / name).pixels, image) < 3


@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSITIONS)
@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_exif_orientation_is_exact(image, tmp_path, orientation, suffix):
    stored, exif = make_stored_image(image, orientation)
    decoded = read_image(save_image(tmp_path / f"a{suffix}", stored, exif=exif, lossless=True), 90)
    assert (decoded.width, decoded.height) == image.size
    assert np.array_equal(decoded.pixels, read_image(image, 90).pixels)


@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSITIONS)
def test_a_jpeg_draft_of_odd_size_stays_aligned(image, tmp_path, orientation):
    stored, exif = make_stored_image(image.convert("L").resize((801, 601)), orientation)
    path = save_image(tmp_path / "a.jpg", stored, exif=exif, quality=95)
    with Image.open(path) as opened:
        expected = ImageOps.exif_transpose(opened).resize((70, 53), Image.Resampling.BICUBIC).convert("RGB")
    decoded = read_image(path, 70)
    assert (decoded.width, decoded.height) == (801, 601)
    assert compute_mean_error(decoded.pixels, expected) < 1.2


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", ".jpg"), ("CMYK", ".tif"), ("P", ".gif"), ("RGBA", ".png")])
def test_color_modes(image, tmp_path, mode, suffix):
    converted = image.quantize() if mode == "P" else image.convert(mode)
    assert compute_mean_error(read_image(save_image(tmp_path / f"a{suffix}", converted)).pixels, image) < 4


def test_cmyk_with_a_leftover_rgb_profile(image, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    path = save_image(tmp_path / "a.tif", image.convert("CMYK"), icc_profile=profile)
    assert np.array_equal(read_image(path).pixels, image)


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array,
        lambda array: array.transpose(2, 0, 1),
        lambda array: array / 255,
        lambda array: array.astype(np.float32),
        lambda array: array.astype(np.int64),
        lambda array: array.astype(np.uint16) * 257,
        lambda array: np.dstack([array, np.full(array.shape[:2], 255, np.uint8)]),
        lambda array: torch.tensor(array),
        lambda array: torch.tensor(array).permute(2, 0, 1)[None],
        lambda array: (torch.tensor(array).permute(2, 0, 1) / 255).requires_grad_(),
        lambda array: torch.tensor(array).bfloat16(),
    ],
)
def test_arrays_and_tensors(image, convert):
    decoded = read_image(convert(np.array(image)))
    assert decoded.name == "" and np.array_equal(decoded.pixels, image)


@pytest.mark.parametrize("shape", [(240, 320), (240, 320, 1), (1, 240, 320)])
def test_gray_arrays(image, shape):
    gray = image.convert("L")
    assert np.array_equal(read_image(np.reshape(gray, shape)).pixels, gray.convert("RGB"))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (np.zeros((9, 9, 9)), "shape"),
        (np.zeros((0, 9, 3)), "shape"),
        (np.full((9, 9), np.nan), "NaN"),
        (np.linspace(-2, 2.6, 81).reshape(9, 9), "normalization"),
        (None, "expected a path.*got NoneType"),
    ],
)
def test_bad_sources_name_the_reason(source, reason):
    with pytest.raises(PhotoError, match=reason):
        read_image(source)


def test_bad_files_are_named_with_the_reason(image, tmp_path):
    complete = save_image(tmp_path / "complete.jpg", image).read_bytes()
    (tmp_path / "truncated.jpg").write_bytes(complete[: len(complete) // 2])
    (tmp_path / "empty.jpg").touch()
    save_image(tmp_path / "a.NEF", image, format="TIFF")
    reasons = {"truncated.jpg": "truncated", "empty.jpg": "empty", "missing.jpg": "No such file", "a.NEF": "camera RAW"}
    for name, reason in reasons.items():
        with pytest.raises(PhotoError, match=f"{name}: .*{reason}"):
            read_image(tmp_path / name, 100)


def test_broken_exif_is_ignored(image, tmp_path):
    assert np.array_equal(read_image(save_image(tmp_path / "a.png", image, exif=b"Exif\0\0nonsense")).pixels, image)


def test_an_image_above_the_limit_is_refused_from_its_header(tmp_path):
    content = bytearray(save_image(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 30000, 20000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(PhotoError, match="30000 x 20000 exceeds the limit of 500 megapixels"):
        decode_image(io.BytesIO(content), "a.png")


@pytest.mark.filterwarnings("error")
def test_an_image_of_200_megapixels_is_read(tmp_path):
    decoded = read_image(save_image(tmp_path / "a.jpg", Image.new("L", (16320, 12240), 90)), 320)
    assert (decoded.width, decoded.pixels.shape, decoded.pixels.mean()) == (16320, (240, 320, 3), 90)


def test_threads_restore_pillows_limit(image, tmp_path, monkeypatch):
    path = save_image(tmp_path / "a.tif", image)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with ThreadPoolExecutor(4) as pool:
        assert {decoded.width for decoded in pool.map(read_image, [path] * 40)} == {320}
    assert Image.MAX_IMAGE_PIXELS == 10


def test_reading_a_jpeg_imports_no_heavy_module(tmp_path):
    script = (
        "import sys, hcm_torch.data.registry, hcm_torch.data.labelme, hcm_torch.evaluation.metrics;"
        "hcm_torch.data.image_io.read_image(sys.argv[1]);"
        "heavy_modules = {'torch', 'torchvision', 'scipy', 'pillow_heif', 'filelock', 'tifffile', 'imagecodecs'};"
        "print(*heavy_modules & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", script, save_image(tmp_path / "a.jpg")]) == b""


def test_the_callers_image_is_not_modified(image, tmp_path):
    stored, exif = make_stored_image(image, 6)
    with Image.open(save_image(tmp_path / "a.jpg", stored, exif=exif)) as opened:
        assert read_image(opened, 40).pixels.shape == (30, 40, 3)
        assert (opened.size, opened.getexif()[0x0112]) == ((240, 320), 6)


def test_a_decoded_image_is_downscaled_again_and_keeps_its_full_size(image):
    decoded = read_image(read_image(image, 200), 80)
    assert (decoded.width, decoded.height, decoded.pixels.shape) == (320, 240, (60, 80, 3))
    assert read_image(decoded, 500) is decoded


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 350), st.sampled_from(["JPEG", "PNG"]))
def test_any_size_is_fitted_and_never_enlarged(width, height, max_side, file_format):
    Image.new("L", (width, height), 77).save(stream := io.BytesIO(), file_format)
    decoded = decode_image(stream, "", max_side)
    scale = min(1, max_side / max(width, height))
    assert (decoded.width, decoded.height) == (width, height)
    assert max(decoded.pixels.shape[:2]) == min(max_side, max(width, height))
    assert decoded.pixels.shape[:2] == pytest.approx((height * scale, width * scale), abs=1)
    assert (decoded.pixels == 77).all()


def test_list_sources(image, tmp_path):
    paths = [save_image(tmp_path / name) for name in ("a.jpg", "b/c.png")]
    for single in (paths[0], str(paths[0]), image, np.array(image), torch.zeros(3, 9, 9), read_image(image)):
        (source,), is_single = list_sources(single)
        assert source is single and is_single
    assert list_sources(tmp_path) == list_sources(iter(paths)) == (paths, False)
    batch, is_single = list_sources(torch.zeros(1, 3, 9, 8))
    assert [read_image(source).width for source in batch] == [8] and not is_single
    assert get_source_name(paths[0]) == get_source_name(read_image(paths[0])) == str(paths[0])
    assert get_source_name(image) == ""


def test_real_files_in_uncommon_formats(public_data):
    directory = public_data("formats")
    images = {path.name: read_image(path) for path in list_sources(directory)[0]}
    assert len(images) == sum(not path.name.startswith("LICENSE") for path in directory.glob("*/*"))
    assert (images["Portrait_6.jpg"].width, images["Portrait_6.jpg"].height) == (1200, 1800)
    hopper = images["hopper.bmp"].pixels
    for name in ("hopper.gif", "hopper.webp", "hopper_orientation_6.webp"):
        assert compute_mean_error(images[name].pixels, hopper) < 12
    assert compute_mean_error(images["hopper_16bit.pgm"].pixels[..., 0], Image.fromarray(hopper).convert("L")) < 4
    assert compute_mean_error(images["RGB_10__128x128.heif"].pixels[[0, -1], [0, -1]], [[0, 0, 255], [255, 255, 0]]) < 4
    assert compute_mean_error(images["pil_sample_cmyk.jpg"].pixels, images["pil_sample_rgb.jpg"].pixels) < 10


@pytest.mark.parametrize("convert", [lambda array: array, torch.from_numpy, Image.fromarray])
@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3), (6, 8, 4)])
def test_pixels_do_not_alias_the_callers_buffer(convert, shape):
    buffer = np.full(shape, 255, np.uint8)
    decoded = read_image(convert(buffer))
    buffer[:] = 0
    assert (decoded.pixels == 255).all()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}])
@pytest.mark.parametrize("max_side", [None, 70])
def test_a_jpeg_needs_all_its_data_but_not_its_end_marker(image, tmp_path, options, max_side):
    stored, exif = make_stored_image(image, 6)
    content = save_image(tmp_path / "a.jpg", stored, exif=exif, **options).read_bytes()
    expected = read_image(tmp_path / "a.jpg", max_side).pixels
    for variant in (content[:-2], content[:-1], content[:-2] + bytes(100), content + b"appended video"):
        assert np.array_equal(decode_image(io.BytesIO(variant), "a.jpg", max_side).pixels, expected)
    for length in (len(content) // 3, len(content) - 300):
        with pytest.raises(PhotoError, match="truncated"):
            decode_image(io.BytesIO(content[:length]), "a.jpg", max_side)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_further_frames_are_named_as_skipped(tmp_path, suffix):
    first, *others = (Image.new("RGB", (8, 6), color) for color in ("red", "lime", "blue"))
    path = save_image(tmp_path / f"stack{suffix}", first, save_all=True, append_images=others, lossless=True)
    decoded = read_image(read_image(path), 4)
    assert (decoded.pixels == (255, 0, 0)).all()
    assert decoded.warnings == (
        f"{path}: skipped pages or frames 2 to 3 of 3; save each as a separate file to process it",
    )
    assert read_image(save_image(tmp_path / f"single{suffix}", first)).warnings == ()
    with Image.open(path) as opened:
        assert [read_image(frame).pixels[0, 0].argmax() for frame in ImageSequence.Iterator(opened)] == [0, 1, 2]


def test_a_jpeg_preview_is_not_a_skipped_frame(image, tmp_path):
    path = save_image(tmp_path / "a.jpg", image, format="MPO", save_all=True, append_images=[image.reduce(4)])
    assert read_image(path).warnings == ()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_list_sources_captures_each_state_of_a_reused_buffer(convert):
    def generate_frames():
        buffer = np.empty((6, 8), np.float32)
        for value in (np.nan, 0.2, 1):
            buffer[:] = value
            yield convert(buffer)

    invalid, *valid = list_sources(generate_frames())[0]
    assert [read_image(source).pixels.mean() for source in valid] == [51, 255]
    with pytest.raises(PhotoError, match="NaN"):
        read_image(invalid)
