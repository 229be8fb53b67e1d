import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hcm_torch.evaluation.metrics import summarize_metrics
from hcm_torch.visualization.inference import write_inference_report
from hcm_torch.visualization.report_rows import MAX_GALLERY_IMAGES, MIN_GALLERY_IMAGES, ReportRow, select_gallery_rows

SCRIPT = "</script><script>alert(1).jpg"
FORMULA = "=1+1.jpg"
URL_CHARACTERS = "é #1 100%?.jpg"
REVIEW_ORDER = ["<b>.jpg", "empty.jpg", "two.jpg", FORMULA, URL_CHARACTERS, SCRIPT]


@pytest.fixture(scope="module")
def report(synthetic, structure, tmp_path_factory):
    results = [
        synthetic.make_result(structure, SCRIPT, (0.95,), landmarks={"<i>eye</i>": (200.0, 150.0)}),
        synthetic.make_result(structure, FORMULA, (0.7,)),
        synthetic.make_result(structure, "empty.jpg", ()),
        synthetic.make_error_result(structure, "<b>.jpg", "can't read <b>.jpg: it is damaged"),
        synthetic.make_result(structure, URL_CHARACTERS, (0.8,), size=(200, 500)),
        synthetic.make_result(structure, "two.jpg", (0.99, 0.6)),
    ]
    ious = {SCRIPT: 0.25, FORMULA: 0.75, URL_CHARACTERS: 0.5}
    metrics = {name: {"iou": iou, "accuracy": 0.9, "objects": 2, "hits": 1} for name, iou in ious.items()}
    output_directory, image_root = synthetic.write_run(tmp_path_factory.mktemp("inference"), results, metrics)
    rows = map(json.loads, (output_directory / "results.jsonl").read_text().splitlines())
    return write_inference_report(output_directory, image_root, structure, metrics=summarize_metrics(rows))[0]


def list_table_names(page):
    return page.eval_on_selector_all("#images td.name", "cells => cells.map(cell => cell.firstChild.data)")


def list_gallery_names(page):
    return page.locator(".gallery .name").all_text_contents()


def test_lowest_scores_come_first_and_names_are_escaped(report, open_page):
    page = open_page(report)
    assert list_table_names(page) == REVIEW_ORDER
    assert list_gallery_names(page) == REVIEW_ORDER[1:]
    assert page.locator("#images .warning").text_content() == "can't read <b>.jpg: it is damaged"
    assert page.locator("main b, main i, main script").count() == 0


def test_page_shows_counts_and_metrics(report, open_page):
    page = open_page(report)
    statistics = zip(page.locator("dt").all_text_contents(), page.locator("dd").all_text_contents(), strict=True)
    assert dict(statistics) == {
        "images": "6",
        "with no detection": "1",
        "with one": "3",
        "with several": "1",
        "unreadable": "1",
        "pixel accuracy": "90.0%",
        "mean IoU": "50.0%",
        "box precision": "100.0%",
        "box recall": "50.0%",
    }


def test_sorting_and_filtering(report, open_page):
    page = open_page(report)
    page.click("th:has-text('Score')")
    assert list_table_names(page) == REVIEW_ORDER[::-1]
    page.click("th:has-text('IoU')")
    assert list_table_names(page)[:3] == [SCRIPT, URL_CHARACTERS, FORMULA]
    page.click("th:has-text('IoU')")
    assert list_table_names(page)[:3] == [FORMULA, URL_CHARACTERS, SCRIPT]
    page.select_option("#filter", "several")
    assert list_table_names(page) == ["two.jpg"]
    page.select_option("#order", "descending")
    assert list_gallery_names(page) == REVIEW_ORDER[:0:-1]
    page.select_option("#order", "iou")
    assert list_gallery_names(page)[:3] == [SCRIPT, URL_CHARACTERS, FORMULA]


def test_mask_links_resolve_for_any_name(report, open_page):
    page = open_page(report)
    page.locator("#images table").scroll_into_view_if_needed()
    page.wait_for_function("[...document.images].every(image => image.complete)")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [400, 400, 400, 200, 400]


def test_landmarks_are_drawn_and_parts_are_highlighted(report, open_page):
    page = open_page(report)
    landmark = page.locator(".gallery g:has(> title)")
    assert landmark.text_content() == "<i>eye</i>"
    assert [landmark.locator("circle").get_attribute(axis) for axis in ("cx", "cy")] == ["144.0", "108.0"]
    page.hover('.legend [data-part="2.3"]')
    assert page.locator(".gallery .highlighted").count() == 5 * 3  # detections times the part's children


def test_page_size_is_bounded_for_ten_thousand_images(synthetic, open_page, tmp_path):
    structure = synthetic.make_structure((9, 3, 1))
    result = synthetic.make_result(structure)
    row = synthetic.make_row(result)
    rows = [
        row | {"image": f"{index}.jpg", "detections": [row["detections"][0] | {"score": 1 - index / 20_000}]}
        for index in range(1, 10_000)
    ]
    output_directory, image_root = synthetic.write_run(tmp_path, [result], extra_rows=rows)
    for row in rows:
        (image_root / row["image"]).hardlink_to(image_root / result.name)
    files = write_inference_report(output_directory, image_root, structure)
    assert [file.name for file in files[1::2]] == ["detections.png", "scores.png"]
    assert files[0].stat().st_size < 1_500_000

    page = open_page(files[0])
    assert page.locator(".gallery figure > svg").count() == MAX_GALLERY_IMAGES
    assert page.locator("*").count() < 2000
    assert list_gallery_names(page)[0] == list_table_names(page)[0] == "9999.jpg"
    page.click("#next")
    assert list_table_names(page)[0] == "9974.jpg"
    page.fill("#search", "1234")
    assert list_table_names(page) == ["1234.jpg"]


def test_image_root_may_be_a_file(synthetic, structure, tmp_path):
    output_directory, image_root = synthetic.write_run(tmp_path, [synthetic.make_result(structure)])
    files = write_inference_report(output_directory, image_root / "a.jpg", structure)
    assert files == [
        output_directory / "report.html",
        output_directory / "figures/detections.png",
        output_directory / "figures/detections.svg",
    ]
    pixels = np.asarray(Image.open(files[1])).astype(int)[12:, 12:]
    foreground = [190, 140, 110]
    background = [90, 120, 100]
    assert pixels[108, [130, 280, 290 + 130]] == pytest.approx(np.array([foreground, background, foreground]), abs=4)
    assert pixels[108, 290 + 280].min() > 200  # the mask tile fades the background


def test_missing_image_and_non_unicode_name_are_reported_in_the_page(synthetic, structure, tmp_path):
    result = synthetic.make_result(structure)
    output_directory, image_root = synthetic.write_run(
        tmp_path, [result], extra_rows=[synthetic.make_row(result) | {"image": "caf\udce9.jpg"}]
    )
    (image_root / "a.jpg").unlink()
    assert write_inference_report(output_directory, image_root, structure) == [output_directory / "report.html"]
    assert (output_directory / "report.html").read_text(encoding="utf-8").count("can&#39;t read") == 2


def test_empty_shard_gets_a_page(synthetic, structure, open_page, tmp_path):
    (file,) = write_inference_report(*synthetic.write_run(tmp_path, []), structure)
    assert open_page(file).locator("#range").text_content() == "No images"


def make_report_rows(empty_count, detected_count, pixel_count=10**5):
    scores = [None] * empty_count + np.linspace(0.5, 1, detected_count).tolist()
    return [
        ReportRow(str(index), index, pixel_count, int(score is not None), score) for index, score in enumerate(scores)
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 300), st.integers(0, 300))
def test_gallery_is_bounded_and_includes_each_extreme(empty_count, detected_count):
    rows = make_report_rows(empty_count, detected_count)
    selected_rows = select_gallery_rows(rows)
    assert len(selected_rows) == min(len(rows), MAX_GALLERY_IMAGES)
    assert all(row in selected_rows for row in rows[:1] + rows[empty_count:][:6] + rows[empty_count:][-1:])


def test_gallery_has_fewer_large_images():
    assert len(select_gallery_rows(make_report_rows(0, 50, pixel_count=48_000_000))) == MIN_GALLERY_IMAGES


def test_gallery_includes_a_high_score_with_low_iou():
    rows = make_report_rows(0, 300)
    rows[234].metrics["iou"] = 0.1
    assert rows[234] in select_gallery_rows(rows)


def test_warnings_and_a_forced_model_are_shown(synthetic, structure, open_page, tmp_path):
    results = [
        synthetic.make_result(structure, "a.jpg"),
        synthetic.make_result(structure, "b.tif", warnings=("page <2> was skipped",)),
    ]
    page = open_page(write_inference_report(*synthetic.write_run(tmp_path, results), structure, "no common object")[0])
    assert "learn.refuse=false" in page.get_by_role("alert").inner_text()
    assert page.locator(".gallery .warning").all_text_contents() == ["page <2> was skipped"]
    page.select_option("#filter", "warnings")
    assert list_table_names(page) == ["b.tif"]
    assert page.locator("#images td .warning").text_content() == "page <2> was skipped"


def test_page_size_is_bounded_for_many_detections(synthetic, structure, tmp_path):
    result = synthetic.make_result(structure, scores=[0.9] * 300, size=(1200, 30))
    page = write_inference_report(*synthetic.write_run(tmp_path, [result]), structure)[0].read_text(encoding="utf-8")
    assert "300 detections" in page
    assert len(page) < 400_000


def test_landmark_section_names_outliers_and_the_images_to_label(synthetic, open_page, tmp_path):
    structure = synthetic.make_structure((9, 3, 1))
    names = ["tip", "<b>base</b>", "left", "right"]
    positions = np.array([[100.0, 100], [300, 120], [200, 60], [180, 240]])
    rng = np.random.default_rng(0)
    results = []
    for index in range(10):
        points = positions[[1, 0, 2, 3]] if index == 4 else positions + rng.uniform(-2, 2, (4, 2))
        fields = {"landmarks": dict(zip(names, points, strict=True)), "landmark_errors": dict.fromkeys(names, index)}
        given_names = tuple(names) if index == 9 else ()
        results.append(synthetic.make_result(structure, f"{index}.jpg", given_landmarks=given_names, **fields))
    output_directory, image_root = synthetic.write_run(tmp_path, results)
    paths = write_inference_report(
        output_directory, image_root, structure, landmark_names=names, landmark_warnings=["<a>.json: swapped"]
    )
    assert output_directory / "figures/procrustes.png" in paths

    page = open_page(paths[0])
    assert "<a>.json: swapped" in page.get_by_role("alert").inner_text()
    assert page.locator("#procrustes text").all_text_contents() == names
    assert page.locator("#procrustes title").all_text_contents() == ["4.jpg"]
    assert page.locator("#label-next td.name").all_text_contents() == [f"{index}.jpg" for index in "487653210"]
    assert page.locator("#label-next figure").first.locator("text").all_text_contents() == names
    assert page.locator("#landmark-statistics td").all_text_contents()[:4] == ["tip", "1", "9", "4.0 px"]
