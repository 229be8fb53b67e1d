from xml.etree import ElementTree

from PIL import Image

from hcm_torch.visualization.colors import ACCENT_COLOR, GRID_COLOR
from hcm_torch.visualization.sweep import BAR_WIDTH, write_sweep_plot


def make_job(label, iou=None, accuracy=None, error=None):
    return {"job": label, "iou": iou, "accuracy": accuracy, "error": error}


def test_every_job_has_a_row_and_the_best_is_highlighted(tmp_path):
    rows = [
        make_job("seed=0", 0.5, 0.9),
        make_job("data.root=<é>", 0.8, 0.85),
        make_job("seed=2", error="no\nobject"),
        make_job(""),
    ]
    png, svg = write_sweep_plot(rows, tmp_path)
    root = ElementTree.parse(svg).getroot()
    texts = [text.text for text in root.iterfind(".//{*}text")]
    assert texts[2:10] == ["seed=0", "50.0%", "90.0%", "data.root=<é>", "80.0%", "85.0%", "seed=2", "failed: no object"]
    assert texts.count("not scored") == 2
    bars = [(float(bar.get("width")) / BAR_WIDTH, bar.get("fill")) for bar in root.iterfind(".//{*}rect")]
    assert [bar for bar in bars if bar[1] in (ACCENT_COLOR, GRID_COLOR)] == [
        (0.5, GRID_COLOR),
        (0.9, ACCENT_COLOR),
        (0.8, ACCENT_COLOR),
        (0.85, GRID_COLOR),
    ]
    assert Image.open(png).width == int(root.get("width"))


def test_long_labels_wrap_and_all_jobs_may_fail(tmp_path):
    png, _ = write_sweep_plot([make_job("data.root=/" + "long/" * 100, error="error " * 200)] * 2, tmp_path)
    assert Image.open(png).width < 1400
