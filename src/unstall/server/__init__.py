"""OpenAI's and Anthropic's HTTP APIs for a loaded model, as an ASGI app to serve or to mount in another."""

from unstall.core import extras

extras.require("The server", extras.SERVER)

from unstall.server.app import create_app  # noqa: E402

__all__ = ["create_app"]
