"""Each test of the kernels runs on every instruction set of this processor, and if slow tests are on, on every
other one and under sanitizers, through a stand-alone runner."""

import pytest

from tests.native.runner.builds import BUILDS, build
from tests.native.runner.remote import Remote
from unstall import _native
from unstall.backends.native import backend, machine, packing

TARGETS = [
    *(pytest.param((None, name), id=name) for name in _native.instruction_sets()),
    *(
        pytest.param((kind, name), id=f"{kind}-{name}", marks=[pytest.mark.slow, pytest.mark.timeout(900)])
        for kind, recipe in BUILDS.items()
        for name in recipe.sets
    ),
]


@pytest.fixture(params=TARGETS)
def kernels(request, monkeypatch):
    """Makes back ends that the test opens use one instruction set, and gives its name."""
    kind, name = request.param
    monkeypatch.setenv("UNSTALL_ISA", name)
    if kind is None:
        yield name
        return
    with Remote(build(kind)) as remote:
        if name not in remote.instruction_sets():
            pytest.skip(f"this processor lacks {name}")
        for module in (backend, machine, packing):
            monkeypatch.setattr(module, "_native", remote)
        yield name
