"""The torch back end on the CPU, with its KV cache in the memory of a stand-in for the NVIDIA driver."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from unstall.backends.torch.driver import Driver


class FakeCuda:
    """Its attributes are the variables of fake_cuda.c."""

    def __init__(self, path):
        library = ctypes.CDLL(path)
        vars(self).update(library=library, driver=Driver(library, 0))
        self.capacity = 2**40

    def __getattr__(self, name):
        return ctypes.c_longlong.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_longlong.in_dll(self.library, name).value = value

    def leave_free(self, size):
        """The user's tensors take the rest, but for the margin that the cache never grows into."""
        self.capacity = self.mapped + 64 * 2**20 + size


def build(folder):
    headers = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/include"
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    source, built = Path(__file__).with_suffix(".c"), folder / "fake_cuda.so"
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "-Wall", f"-I{headers}", source, "-o", built], check=True)
    return built
