import pytest

import unstall
from tests.server.tiny import AGENT_TEMPLATE, write_tiny_model


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), context=1024, template=AGENT_TEMPLATE)


@pytest.fixture(scope="package")
def model(folder):
    with unstall.load(folder, device="cpu", threads=1) as model:
        yield model
