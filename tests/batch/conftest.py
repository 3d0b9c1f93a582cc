import math

import pytest

import unstall
from tests.server.tiny import AGENT_TEMPLATE, write_tiny_model
from unstall.api import feeding


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine a list would pass for a slow iterable, and items would start in other steps."""
    monkeypatch.setattr(feeding, "_PATIENCE_SECONDS", math.inf)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), context=1024, template=AGENT_TEMPLATE)


@pytest.fixture(scope="package")
def model(folder):
    with unstall.load(folder, device="cpu", threads=1) as model:
        yield model
