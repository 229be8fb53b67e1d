"""Each page's Python blocks run in order, as one script, in a directory with the files that the examples name."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hcm_torch.data.demo import make_demo_image

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

# Precedes each script. `learn` runs every stage with the example's own images and settings, but with fewer samples.
PRELUDE = """
def _reduce_learning_cost():
    from dataclasses import replace

    import hcm_torch

    learn = hcm_torch.learn

    def learn_quickly(photos, settings=None, *args, **kwargs):
        settings = settings or hcm_torch.Settings()
        settings = replace(
            settings,
            learn=replace(settings.learn, seed_count=60, hypothesis_count=2, finalists=1, refinement_iterations=1),
            bottom_up=replace(settings.bottom_up, triplet_count=10_000, candidates=60),
        )
        return learn(photos, settings, *args, **kwargs)

    hcm_torch.learn = learn_quickly


_reduce_learning_cost()
"""


def extract_script(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL))


def write_labelme_file(path, image_path, mask):
    rows, columns = np.nonzero(mask)
    faces_right = columns[rows.argmin()] > columns.mean()  # The ear is the topmost point.
    tip = columns.argmax() if faces_right else columns.argmin()
    points = {"muzzle": [columns[tip] + 0.5, rows[tip] + 0.5], "body": [columns.mean(), rows.mean()]}
    shapes = [{"label": label, "points": [point], "shape_type": "point"} for label, point in points.items()]
    path.write_text(json.dumps({"shapes": shapes, "imagePath": image_path, "imageData": None}))


@pytest.fixture
def example_directory(tmp_path, checkpoint):
    """The training images `photos/`, `photo.jpg`, the LabelMe file `clicked.json`, and `model.pt`."""
    (tmp_path / "photos").mkdir()
    for index in range(12):
        Image.fromarray(make_demo_image(index)[0]).save(tmp_path / f"photos/{index:02d}.jpg", quality=95)
    Image.fromarray(make_demo_image(20)[0]).save(tmp_path / "photo.jpg", quality=95)
    write_labelme_file(tmp_path / "clicked.json", "photos/00.jpg", make_demo_image(0)[1])
    shutil.copy(checkpoint, tmp_path / "model.pt")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if extract_script(page)], ids=lambda page: page.name)
def test_examples_run(page, example_directory):
    (example_directory / "example.py").write_text(PRELUDE + extract_script(page), "utf-8")
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "example.py"],
        cwd=example_directory,
        env=os.environ | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
