"""A synthetic model and its results, so that the reports are tested without learning."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from hcm_torch.config.settings import Settings
from hcm_torch.data.image_io import read_image
from hcm_torch.export.jsonl import make_row
from hcm_torch.results import Detection, EnergyTerms, Record, Result, Root, Structure, Vocabulary

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def make_contour(point_count):
    """Return a three-lobed contour in a 120 x 100 frame, as complex numbers x + iy."""
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    return 60 + 50j + 34 * (1 + 0.3 * np.cos(3 * angles) + 0.1 * np.sin(5 * angles)) * np.exp(1j * angles)


def fill_contour(points, width, height):
    image = Image.new("L", (width, height))
    ImageDraw.Draw(image).polygon([(point.real, point.imag) for point in points], 1)
    return np.array(image)


def make_structure(node_counts=(120, 30, 10, 3, 1)):
    """Return a tree with `node_counts[level]` nodes per level. The last fifth of each level is marked top-down."""
    starts = np.cumsum([0, *node_counts])
    levels = np.repeat(range(len(node_counts)), node_counts)
    indices = np.concatenate([np.arange(count) for count in node_counts])
    parents = [
        starts[level + 1] + index * node_counts[level + 1] // node_counts[level]
        for level, index in zip(levels[:-1], indices[:-1], strict=True)
    ]
    parents = np.array([*parents, -1])
    points = make_contour(node_counts[0])
    tangent_angles = np.angle(np.roll(points, -1) - np.roll(points, 1), deg=True)
    state = np.zeros((len(levels), 4))
    state[:, 3] = 1
    state[: node_counts[0], :3] = np.c_[points.real, points.imag, tangent_angles]
    for node in range(node_counts[0], len(levels)):
        state[node, :2] = state[parents == node, :2].mean(0)
    ids = [f"{level}.{index}" for level, index in zip(levels, indices, strict=True)]
    top_down = indices >= 0.8 * np.array(node_counts)[levels]
    shape_prior = fill_contour(make_contour(200), 120, 100).astype(np.float32)
    return Structure(ids, levels, parents, np.zeros_like(levels), state, top_down, shape_prior)


def make_result(structure, name="a.jpg", scores=(0.9,), size=(400, 300), warnings=(), **detection_fields):
    """Return a result with one object per score, in a row. Leaf 0 is missing."""
    width, height = size
    instances = np.zeros((height, width), np.uint16)
    detections = []
    for index, score in enumerate(scores):
        scale = min(width / len(scores) / 120, height / 100)
        offset = complex(index * width / len(scores), height / 2 - 50 * scale)
        points = make_contour(200) * scale + offset
        instances[fill_contour(points, width, height) > 0] = index + 1
        state = structure.state * [scale, scale, 1, scale] + [offset.real, offset.imag, 0, 0]
        box = points.real.min(), points.imag.min(), points.real.max(), points.imag.max()
        energy = EnergyTerms(*np.zeros((3, len(state))))
        transform = np.array([[scale, 0, offset.real], [0, scale, offset.imag]])
        present = np.arange(len(state)) > 0
        detections.append(Detection(score, box, False, 0.0, state, present, energy, transform, **detection_fields))
    preview = np.array([[90, 120, 100], [190, 140, 110]], np.uint8)[np.minimum(instances, 1)]
    return Result(name, width, height, detections, instances, preview, structure, warnings=warnings)


def make_error_result(structure, name, error):
    return Result(name, 0, 0, [], np.zeros((0, 0), np.uint8), np.zeros((0, 0, 3), np.uint8), structure, error)


class FakeModel:
    """The attributes of `Model` that the training report reads. `stream_calls` records (image count, search)."""

    def __init__(self, structure, used, left_out, refusal=None):
        rng = np.random.default_rng(0)
        leaves = structure.state[: structure.leaf_count, :3]
        vocabularies = []
        for level, count in enumerate([8, 40, 100, 60, 12]):
            sketches = leaves[(rng.integers(len(leaves), size=(count, 1)) + np.arange(3**level)) % len(leaves)]
            children = rng.integers(8, size=(count, 3 if level else 0))
            instances = rng.poisson(900 / 3**level, count)
            vocabularies.append(Vocabulary(level, 167431, 14684, 262, count, 1.5, sketches, children, instances))
        roots = [Root(3.0 - index, leaves[:: index + 1], structure.silhouette) for index in range(3)]
        self.structure = structure
        self.settings = Settings()
        self.record = Record(vocabularies, roots, used, left_out, {"bottom-up": 7.5, "top-down": 3.0}, refusal)
        self.stream_calls = []

    def stream(self, images, search):
        self.stream_calls.append((len(images), search))
        return [make_result(self.structure, read_image(image).name) for image in images]

    def proposals(self, image):
        rng = np.random.default_rng(0)
        node_ids = self.structure.ids[self.structure.leaf_count :]
        return {node_id: rng.random((90 // int(node_id[0]) ** 2, 3)) * [400, 300, 1] for node_id in node_ids}


def make_scored_row(result, metrics=None):
    return make_row(result, result.name, f"masks/{result.name}.png") | ({"metrics": metrics} if metrics else {})


def write_run(directory, results, metrics=None, extra_rows=()):
    """Write images, masks and results.jsonl as inference does. Return the output directory and the image root."""
    output_directory = directory / "out"
    image_root = directory / "images"
    for path in (output_directory / "masks", image_root):
        path.mkdir(parents=True)
    rows = [make_scored_row(result, (metrics or {}).get(result.name)) for result in results]
    for result, row in zip(results, rows, strict=True):
        if result.error:
            continue
        mask = result.mask.astype(np.uint8) * 255
        for path, pixels in [(image_root / result.name, result.preview), (output_directory / row["mask"], mask)]:
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(path)
    (output_directory / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows, *extra_rows]))
    return output_directory, image_root


@pytest.fixture(scope="session")
def synthetic():
    return SimpleNamespace(
        make_structure=make_structure,
        make_result=make_result,
        make_error_result=make_error_result,
        make_model=FakeModel,
        make_row=make_scored_row,
        write_run=write_run,
    )


@pytest.fixture(scope="session")
def structure():
    return make_structure()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """Open a file offline. The test fails if the page raises an error, opens a dialog or requests a remote URL."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    violations = []

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", violations.append)
        page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or violations.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not violations
