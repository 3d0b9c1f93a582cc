import pytest

import unstall
from tests.server.harness import serving
from tests.server.tiny import AGENT_TEMPLATE, write_tiny_model
from unstall.server import create_app


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="package")
def load(folder):
    return lambda **keywords: unstall.load(folder, **{"device": "cpu", "threads": 1, "dtype": "float32", **keywords})


@pytest.fixture(scope="package")
def model(load):
    with load() as model:
        yield model


@pytest.fixture(scope="package")
def server(model):
    with serving(create_app(model, name="org/tiny")) as server:
        yield server


@pytest.fixture(scope="package")
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    """A model whose template has tools and reasoning."""
    folder = write_tiny_model(tmp_path_factory.mktemp("agent"), context=4096, template=AGENT_TEMPLATE)
    with unstall.load(folder, device="cpu", threads=1, dtype="float32") as model:
        yield model


@pytest.fixture(scope="package")
def agent_server(agent):
    with serving(create_app(agent, api_key="key"), key="key") as server:
        yield server
