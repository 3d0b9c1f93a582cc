import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def serial_torch():
    """On tiny tensors, OpenMP's barriers cost far more than the arithmetic whenever a core is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
