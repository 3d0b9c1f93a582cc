from tests.doctor.conftest import machine  # noqa: F401
