import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter
from scipy import ndimage

from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.ground_truth import VOID, read_ground_truth
from tests.data.helpers import make_stored_image, save_image

MASK = make_demo_image(0)[1]
WHITE = Image.fromarray(MASK).convert("L")
IDS = np.zeros((60, 90), np.uint8)
IDS[6:27, 9:36] = 1
IDS[30:54, 33:84] = 2


def make_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def map_labels(labels, values, dtype=np.uint8):
    return Image.fromarray(np.array(values, dtype)[labels.astype(int)])


def blur_image(image, radius=0.8):
    return image.filter(ImageFilter.GaussianBlur(radius))


RED = map_labels(MASK, [(0, 0, 0), (128, 0, 0)])
RED_ON_WHITE = map_labels(MASK, [(255, 255, 255), (200, 0, 0)])
VOC_PALETTE = [0, 0, 0, 128, 0, 0] + [0] * 759 + [224, 224, 192]
SINGLE_INSTANCE_MASKS = {
    "bilevel.png": Image.fromarray(MASK),
    "ones.png": map_labels(MASK, [0, 1]),
    "one-and-two.png": map_labels(MASK, [2, 1]),
    "white.png": WHITE,
    "16-bit.tif": map_labels(MASK, [0, 65535], np.uint16),
    "16-bit-ones.png": map_labels(MASK, [0, 1], np.uint16),
    "float.tif": map_labels(MASK, [np.nan, 1], np.float32),
    "probability.tif": Image.fromarray(0.02 + 0.9 * ndimage.gaussian_filter(MASK.astype(np.float32), 0.8)),
    "opaque.png": WHITE.convert("RGBA"),
    "red.png": RED,
    "red-on-white.png": RED_ON_WHITE,
    "white-object-at-index-0.gif": make_palette_image(~MASK, [255, 255, 255, 0, 0, 0]),
    "white-background-at-index-0.png": make_palette_image(MASK, [255, 255, 255, 200, 0, 0]),
    "black-object-at-index-1.png": make_palette_image(MASK, [255, 255, 255, 0, 0, 0]),
    "all-black-palette.png": make_palette_image(MASK, [0] * 6),
    "alpha.png": Image.merge("LA", [Image.new("L", WHITE.size), WHITE]),
    "cutout.png": Image.fromarray(np.dstack([make_demo_image(0)[0], blur_image(WHITE)])),
    "soft.png": blur_image(WHITE),
    "soft-palette.gif": blur_image(WHITE),
    "soft-red.png": blur_image(RED),
    "soft-red-on-white.png": blur_image(RED_ON_WHITE),
    "ringing.png": map_labels(MASK, [0, 200]).resize((800, 600), Image.Resampling.LANCZOS).resize(WHITE.size),
    "noisy.jpg": WHITE,
    "noisy.webp": WHITE,
    "red.jpg": RED,
    "red-on-white.jpg": RED_ON_WHITE,
}


@pytest.mark.parametrize("name", SINGLE_INSTANCE_MASKS)
def test_one_instance_in_any_encoding(tmp_path, name):
    ids = read_ground_truth(save_image(tmp_path / name, SINGLE_INSTANCE_MASKS[name]))
    assert np.unique(ids).tolist() == [0, 1]
    assert (ids != MASK).mean() < 0.005


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(IDS),
        map_labels(IDS, [0, 128, 255]),
        map_labels(IDS, [0, 1000, 2000], np.uint16),
        map_labels(IDS, [(255, 255, 255), (0, 128, 0), (128, 0, 0)]),
        map_labels(IDS, [(0, 0, 0, 0), (0, 128, 0, 128), (128, 0, 0, 128)]),
        make_palette_image(IDS, [255, 255, 255, 0, 128, 0, 0, 0, 0]),
    ],
)
def test_each_value_or_color_is_an_instance(tmp_path, mask):
    assert np.array_equal(read_ground_truth(save_image(tmp_path / "a.png", mask)), IDS)


@pytest.mark.parametrize("values", [[0, 100, 255], [(0, 0, 0), (0, 120, 0), (255, 0, 0)]])
@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_instances_with_soft_edges_stay_separate(tmp_path, values, name):
    expected = IDS.repeat(3, 0).repeat(3, 1)
    ids = read_ground_truth(save_image(tmp_path / name, blur_image(map_labels(expected, values), 1), quality=90))
    assert np.unique(ids).tolist() == [0, 1, 2]
    assert (ids != expected).mean() < 0.005


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(
    "encode",
    [
        lambda labels: map_labels(labels, [0, 13, 255]),
        lambda labels: map_labels(labels, [0, 1, 255]),
        lambda labels: map_labels(labels, [0, 150, 255]),
        lambda labels: map_labels(labels, [0, 1, 65535], np.uint16),
        lambda labels: map_labels(labels, [0, 1, -1], np.int32),
        lambda labels: map_labels(labels, [2, 1, 3]),
        lambda labels: map_labels(labels, [(0, 0, 0), (128, 0, 0), (224, 224, 192)]),
        lambda labels: make_palette_image(np.array([0, 1, 255])[labels], VOC_PALETTE),
    ],
)
def test_a_void_border_is_not_an_instance(tmp_path, encode, width):
    is_border = ndimage.binary_dilation(MASK, iterations=width) & ~MASK
    ids = read_ground_truth(save_image(tmp_path / "a.tif", encode(MASK + 2 * is_border)))
    assert np.array_equal(ids, np.where(is_border, VOID, MASK))


def test_the_uncertain_band_of_a_trimap_is_void(tmp_path):
    is_band = ndimage.binary_dilation(MASK, iterations=5) & ~MASK
    ids = read_ground_truth(save_image(tmp_path / "a.png", map_labels(MASK + 2 * is_band, [0, 255, 128])))
    assert np.array_equal(ids, np.where(is_band, VOID, MASK))


def test_a_separate_region_of_255_beside_class_ids_is_void(tmp_path):
    ids = read_ground_truth(save_image(tmp_path / "a.png", map_labels(IDS, [0, 7, 255])))
    assert np.array_equal(ids, np.array([0, 1, VOID])[IDS])


def test_more_than_255_instances(tmp_path):
    expected = np.arange(400, dtype=np.uint16).reshape(20, 20).repeat(6, 0).repeat(6, 1)
    tifffile.imwrite(tmp_path / "a.tif", expected.astype(np.uint32))
    assert np.array_equal(read_ground_truth(tmp_path / "a.tif"), expected)


def test_exif_orientation_is_applied(tmp_path):
    stored, exif = make_stored_image(Image.fromarray(IDS), 6)
    assert np.array_equal(read_ground_truth(save_image(tmp_path / "a.png", stored, exif=exif)), IDS)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize(("color", "expected_id"), [("black", 0), ("white", 1)])
def test_a_uniform_mask(tmp_path, name, color, expected_id):
    assert (read_ground_truth(save_image(tmp_path / name, Image.new("RGB", (8, 6), color))) == expected_id).all()


def test_a_thin_instance_is_not_a_soft_edge(tmp_path):
    expected = np.where(IDS == 2, IDS, np.eye(60, 90, 64, dtype=np.uint8))
    assert np.array_equal(read_ground_truth(save_image(tmp_path / "a.png", Image.fromarray(expected))), expected)
