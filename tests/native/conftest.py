"""Each test of the kernels runs on every instruction set of this processor. The slow ones, and those under Wine, run it
through a stand-alone runner too: under sanitizers, from other compilers, and on the sets that this processor lacks."""

from contextlib import ExitStack

import pytest

from tests.native.runner.builds import WINE, build, targets
from tests.native.runner.remote import Remote
from tests.support.matrix import FULL_MATRIX
from unstall import _native
from unstall.backends.native import backend, machine, packing


def pytest_generate_tests(metafunc):
    if "kernels" not in metafunc.fixturenames:
        return
    here = [(None, name) for name in _native.instruction_sets()]
    elsewhere = targets()
    if metafunc.definition.get_closest_marker("any_set"):
        here = here[:1]
        elsewhere = [("sanitized", "avx2"), (WINE, "avx2")]
    elif (for_amx := bool(metafunc.definition.get_closest_marker("amx"))) or not FULL_MATRIX:
        # That set is mostly avx512vnni's code, and its own tests hold the rest to the same bits.
        here, elsewhere = ([case for case in cases if (case[1] == "amx") == for_amx] for cases in (here, elsewhere))
    if metafunc.definition.get_closest_marker("in_process"):
        elsewhere = []
    cases = [pytest.param((kind, name), id=name) for kind, name in here]
    for kind, name in elsewhere:
        marks = [pytest.mark.wine if kind == WINE else pytest.mark.slow, pytest.mark.timeout(900)]
        cases.append(pytest.param((kind, name), id=f"{kind}-{name}", marks=marks))
    metafunc.parametrize("kernels", cases, indirect=True)


@pytest.fixture(scope="module")
def runner():
    """Gives the runner of a kind of build. A module's tests share it, unless one of them kills it."""
    started = {}
    with ExitStack() as stack:

        def runner_of(kind):
            if kind not in started or not started[kind].alive():
                started[kind] = stack.enter_context(Remote(build(kind)))
            return started[kind]

        yield runner_of


@pytest.fixture
def kernels(request, monkeypatch, runner):
    """Makes back ends that the test opens use one instruction set, and gives its name."""
    kind, name = request.param
    monkeypatch.setenv("UNSTALL_ISA", name)
    if kind is not None:
        remote = runner(kind)
        if name not in remote.instruction_sets():
            pytest.skip(f"this processor lacks {name}")
        for module in (backend, machine, packing):
            monkeypatch.setattr(module, "_native", remote)
    return name
