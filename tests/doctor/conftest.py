from dataclasses import replace

import pytest

from tests.doctor.cases import ONE_CORE
from tests.hf.conftest import serial_torch  # noqa: F401


@pytest.fixture
def machine(monkeypatch):
    """One core and no GPU, whatever runs the tests. Call it to change what diagnoses see."""

    def pretend(**changes):
        monkeypatch.setattr("unstall.doctor.machine.examine_machine", lambda: replace(ONE_CORE, **changes))

    pretend()
    monkeypatch.setattr("unstall.backends.native.usable_cores", lambda: 1)
    return pretend
