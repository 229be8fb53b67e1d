import io

import pytest
from PIL import Image, ImageColor

from hcm_torch.visualization.colors import PART_COLORS
from hcm_torch.visualization.notebook import render_model_png, render_result_png


def open_png(png):
    return Image.open(io.BytesIO(png), formats=["PNG"])


def find_part_colors(png):
    pixel_colors = {color for _, color in open_png(png).getcolors(1 << 24)}
    return [color for color in PART_COLORS if ImageColor.getrgb(color) in pixel_colors]


def test_result_and_model_use_the_same_colors(synthetic, structure):
    assert (
        find_part_colors(render_result_png(synthetic.make_result(structure)))
        == find_part_colors(render_model_png(structure))
        == list(PART_COLORS[:10])
    )
    assert find_part_colors(render_result_png(synthetic.make_result(structure, scores=()))) == []


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (2000, 1500)])
def test_figure_size_is_bounded_for_any_aspect_ratio(synthetic, structure, size):
    assert (
        48
        <= min(size_in_pixels := open_png(render_result_png(synthetic.make_result(structure, size=size))).size)
        <= max(size_in_pixels)
        < 900
    )


def test_unreadable_image_shows_its_error(synthetic, structure):
    short, long = (
        open_png(render_result_png(synthetic.make_error_result(structure, "a", "error " * count))) for count in (1, 9)
    )
    assert long.width > short.width
    assert long.convert("L").getextrema()[0] < 200


def test_warnings_and_a_forced_model_add_a_notice(synthetic, structure):
    plain_result = open_png(render_result_png(synthetic.make_result(structure)))
    warned_result = open_png(render_result_png(synthetic.make_result(structure, warnings=("page 2 was skipped",))))
    assert warned_result.height == plain_result.height + 48
    plain_model = open_png(render_model_png(structure))
    assert open_png(render_model_png(structure, "no common object")).height == plain_model.height + 48
