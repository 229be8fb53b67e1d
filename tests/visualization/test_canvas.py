import io
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hcm_torch.visualization.canvas import Canvas, Circles, LineSegments, RasterImage, Rectangle, Text
from hcm_torch.visualization.figures.charts import compute_tick_step, draw_histogram
from hcm_torch.visualization.figures.layout import arrange_grid

SVG = "{http://www.w3.org/2000/svg}"
RED = "#ff0000"
GREEN = "#00ff00"
BLUE = "#0000ff"


def decode_png(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)


@pytest.fixture
def sample():
    """A canvas with every shape type, and a tile whose line extends beyond its edge."""
    raster = RasterImage(0, 0, Image.new("RGB", (20, 20), GREEN))
    tile = Canvas(30, 30, "#808080", [raster, LineSegments(np.array([[10.0, 25, 60, 25]]), BLUE, 4)])
    shapes = [raster, Rectangle(30, 10, 20, 10, RED), Circles(np.array([[20.0, 45, 8]]), BLUE)]
    canvas = Canvas(120, 60, shapes=shapes)
    canvas.add_tile(60, 20, tile)
    return canvas


def test_shapes_are_drawn_at_their_coordinates_and_tiles_clip(sample):
    pixels = decode_png(sample.render_png())
    assert pixels.shape == (60, 120, 3)
    assert np.array_equal(np.argwhere((pixels == [255, 0, 0]).all(2))[[0, -1]], [[10, 30], [19, 49]])
    assert pixels[45, 20].tolist() == pixels[45, 88].tolist() == [0, 0, 255]
    assert pixels[25, 65].tolist() == [0, 255, 0]
    assert pixels[45, 92].tolist() == [255, 255, 255]


def test_browser_rendering_of_the_svg_matches_the_png(sample, open_page, tmp_path):
    (tmp_path / "sample.svg").write_text(sample.render_svg())
    screenshot = open_page(tmp_path / "sample.svg").screenshot(clip={"x": 0, "y": 0, "width": 120, "height": 60})
    difference = np.abs(decode_png(screenshot) - decode_png(sample.render_png())).max(2)
    assert (difference > 100).mean() < 0.005


def test_repeated_image_is_embedded_once(sample):
    assert sample.render_svg().count("base64") == 1


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(st.characters() | st.sampled_from("<>&\"'\n\x00\udce9"), max_size=20))
def test_text_is_escaped(text):
    canvas = Canvas(80, 20, shapes=[Rectangle(0, 0, 5, 5, RED, title=text)], texts=[Text(0, 15, text)])
    root = ElementTree.fromstring(canvas.render_svg().encode())
    assert {element.tag.removeprefix(SVG) for element in root.iter()} <= {"svg", "rect", "g", "title", "text"}
    if text.isprintable():
        assert (root.find(f"{SVG}text").text or "") == text
    assert canvas.image.size == (80, 20)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=12), st.integers(1, 5))
def test_grid_tiles_do_not_overlap(sizes, column_count):
    canvas = arrange_grid([Canvas(width, height, "#000000") for width, height in sizes], column_count, gap=1)
    assert (np.asarray(canvas.image)[..., 0] == 0).sum() == sum(width * height for width, height in sizes)


@pytest.mark.parametrize(
    ("span", "max_step_count", "step"), [(100, 10, 10), (101, 10, 20), (7, 25, 0.5), (2600, 5, 1000)]
)
def test_tick_step_is_1_2_or_5_times_a_power_of_ten(span, max_step_count, step):
    assert compute_tick_step(span, max_step_count) == pytest.approx(step)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=30))
def test_histogram_counts_every_value(values):
    chart = draw_histogram(np.array(values, float), "instances", "concepts", 300, 140, is_integer=True)
    assert sum(int(bar.title.split()[0]) for bar in chart.shapes if isinstance(bar, Rectangle)) == len(values)
