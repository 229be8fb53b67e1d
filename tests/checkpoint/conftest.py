import pytest


@pytest.fixture(scope="session")
def version_1_path(pytestconfig):
    return pytestconfig.rootpath / "tests/fixtures/version1/model.pt"
