"""OpenAI's HTTP API for a loaded model, as an ASGI app to serve or to mount in another."""

from importlib.util import find_spec

from unstall.core.errors import UnstallError

if _missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
    raise UnstallError(f"The server needs {', '.join(_missing)}. In unstall's folder, run: pip install '.[server]'")

from unstall.server.app import create_app

__all__ = ["create_app"]
