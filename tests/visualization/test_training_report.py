import dataclasses
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from hcm_torch.runs.training_report import MAX_PARSED_IMAGES, write_model_report
from hcm_torch.visualization.training import write_refusal_report

MARKUP_NAMES = ["<script>.jpg", "=1+1.jpg", 'é & "b" <img src=x onerror=alert(1)>.jpg']
FIGURES = ["model", "parses", "hierarchy", "proposals", "vocabulary", "table", "roots"]


@pytest.fixture(scope="module")
def run(synthetic, structure, tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    images = [directory / name for name in [*MARKUP_NAMES, "plain.jpg", "<b>copy.jpg", "broken.jpg"]]
    for image in images:
        Image.fromarray(synthetic.make_result(structure).preview).save(image)
    images[5].write_bytes(b"not an image")
    left_out = {str(images[4]): f"a duplicate of {images[0]}", str(images[5]): "unreadable"}
    model = synthetic.make_model(structure, [str(image) for image in images[:4]], left_out)
    model.settings = dataclasses.replace(model.settings, learn=dataclasses.replace(model.settings.learn, root=1))
    return model, directory / "output", write_model_report(model, images, directory / "output")


def test_returned_paths_are_the_written_files_and_every_figure_opens(run):
    _, output_directory, files = run
    assert sorted(files) == sorted(path for path in output_directory.rglob("*") if path.is_file())
    for name in FIGURES:
        svg = ElementTree.parse(output_directory / f"figures/{name}.svg").getroot()
        with Image.open(output_directory / f"figures/{name}.png") as png:
            assert png.size == (int(svg.get("width")), int(svg.get("height")))
            assert np.asarray(png).min() < 100


def test_only_used_images_are_parsed_and_settings_are_unchanged(run):
    model, _, _ = run
    assert model.stream_calls == [(4, dataclasses.replace(model.settings.search, count=1))]
    assert model.settings.search.count is None


def test_page_is_self_contained_and_names_are_escaped(run, open_page, tmp_path):
    (tmp_path / "moved.html").write_bytes((run[1] / "report.html").read_bytes())
    page = open_page(tmp_path / "moved.html")
    assert page.locator("#parses .name").all_text_contents() == [*MARKUP_NAMES, "plain.jpg"]
    assert page.locator("script").count() == 1
    urls = page.eval_on_selector_all(
        "[src], [href]", "elements => elements.map(element => element.getAttribute('href'))"
    )
    assert all(url.startswith(("#", "data:")) for url in urls)


def test_page_shows_table_2_roots_and_excluded_images(run, open_page):
    page = open_page(run[1] / "report.html")
    level_2 = page.locator("#table tbody tr").nth(2).locator("td").all_text_contents()
    assert level_2 == ["2", "167,431", "14,684", "262", "100", "1.50 s"]
    assert page.locator("#roots code").all_text_contents() == ["learn.root=0", "learn.root=1", "learn.root=2"]
    assert page.locator("#roots .selected code").text_content() == "learn.root=1"
    excluded_text = page.locator("#excluded").inner_text()
    assert all(
        text in excluded_text for text in ["a duplicate of <script>.jpg", "<b>copy.jpg", "unreadable", "broken.jpg"]
    )
    assert page.locator("#excluded image").count() == 1
    assert page.locator("#vocabulary title", has_text="instances").count() == 8 + 40 + 100 + 60 + 12
    assert page.locator("#proposals text", has_text="proposals").count() == 30 + 10 + 3 + 1


def list_opaque_parts(page):
    """Return the ids of the opaque parts in each gallery image."""
    return page.eval_on_selector_all(
        ".gallery figure",
        """figures => figures.map(figure => [...new Set([...figure.querySelectorAll("[data-part]")]
            .filter(shape => getComputedStyle(shape).opacity === "1").map(shape => shape.dataset.part))])""",
    )


def test_hovering_highlights_a_part_in_all_images(run, open_page):
    page = open_page(run[1] / "report.html")
    all_parts = [[f"2.{index}" for index in range(10)]] * 4
    assert list_opaque_parts(page) == all_parts
    page.hover('#hierarchy svg svg > [data-part="3.1"]')
    assert list_opaque_parts(page) == [["2.4", "2.5", "2.6"]] * 4
    page.hover("h1")
    assert list_opaque_parts(page) == all_parts
    page.click('.legend [data-part="2.7"]')
    page.hover("h1")
    assert list_opaque_parts(page) == [["2.7"]] * 4
    page.keyboard.press("Escape")
    assert list_opaque_parts(page) == all_parts


def test_parsed_image_count_is_bounded(synthetic, tmp_path):
    structure = synthetic.make_structure((9, 3, 1))
    model = synthetic.make_model(structure, [f"image {index}" for index in range(200)], {})
    write_model_report(model, [np.zeros((30, 40, 3), np.uint8)] * 200, tmp_path)
    assert model.stream_calls[0][0] == MAX_PARSED_IMAGES
    assert f"Shown: {MAX_PARSED_IMAGES} of 200 images" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_report_is_written_without_detections(synthetic, structure, tmp_path):
    model = synthetic.make_model(structure, ["image 0"], {})
    model.stream = lambda images, search: [synthetic.make_result(structure, scores=())]
    files = write_model_report(model, [np.zeros((30, 40, 3), np.uint8)], tmp_path)
    assert {file.stem for file in files} == {"report", *FIGURES} - {"proposals"}
    assert "no detection" in files[0].read_text(encoding="utf-8")


def test_reports_import_no_heavy_package(pytestconfig):
    modules = ", ".join(f"hcm_torch.visualization.{name}" for name in ["training", "inference", "sweep", "notebook"])
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True).split()
    assert not {"torch", "matplotlib", "scipy"} & set(loaded)


@pytest.mark.parametrize(("model_saved", "expected"), [(True, "forced with"), (False, "no model was saved")])
def test_refusal_is_shown_above_the_model(synthetic, open_page, tmp_path, model_saved, expected):
    model = synthetic.make_model(synthetic.make_structure((9, 3, 1)), ["image 0"], {}, "score <0.2> is too low")
    paths = write_model_report(model, [np.zeros((30, 40, 3), np.uint8)], tmp_path, model_saved)
    page = open_page(paths[0])
    alert = page.get_by_role("alert")
    assert expected in alert.inner_text()
    assert "score <0.2> is too low" in alert.inner_text()
    assert alert.bounding_box()["y"] < page.locator("#model").bounding_box()["y"]


def test_accepted_model_has_no_alert(run, open_page):
    assert open_page(run[1] / "report.html").get_by_role("alert").count() == 0


def test_run_without_a_model_reports_only_the_reason(open_page, tmp_path):
    (path,) = write_refusal_report(tmp_path, "no <b>edges</b>")
    page = open_page(path)
    assert "no <b>edges</b>" in page.get_by_role("alert").inner_text()
    assert page.locator("svg").count() == 0
