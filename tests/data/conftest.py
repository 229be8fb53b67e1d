import os
from pathlib import Path

import pytest
from PIL import Image

from hcm_torch.data.demo import make_demo_image


@pytest.fixture(scope="session")
def image():
    return Image.fromarray(make_demo_image(2)[0])


@pytest.fixture
def public_data():
    """A function that returns a directory under $HCM_DATA, or skips the test."""

    def find_directory(name):
        directory = Path(os.environ.get("HCM_DATA", "data"), name)
        if not directory.is_dir():
            pytest.skip(f"needs {name} under $HCM_DATA")
        return directory

    return find_directory
