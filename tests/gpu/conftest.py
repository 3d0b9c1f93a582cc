import shutil

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, torch's threads only wait for each other, and for very long on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def fake_library(tmp_path_factory):
    from tests.gpu import fake_cuda

    return fake_cuda.build(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def cuda(fake_library, tmp_path, monkeypatch):
    """Each test loads a copy, and so has a GPU of its own."""
    from tests.gpu.fake_cuda import FakeCuda

    fake = FakeCuda(shutil.copy(fake_library, tmp_path))
    monkeypatch.setattr("unstall.backends.torch.driver.driver_of", lambda device: fake.driver)
    return fake
