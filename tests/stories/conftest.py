from tests.hf.conftest import serial_torch  # noqa: F401
