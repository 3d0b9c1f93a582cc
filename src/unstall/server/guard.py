"""The API key."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from unstall.core.errors import ArgumentError
from unstall.server.errors import HttpError


def check_key(key: object) -> str | None:
    """A key read from a file ends in a line break, which no header can. An empty one must not open the door."""
    if key is None:
        return None
    if not isinstance(key, str) or not key.strip() or not (key.isascii() and key.strip().isprintable()):
        raise ArgumentError("The API key must be printable ASCII, and not empty. To serve without one, leave it out.")
    return key.strip()


class Guard:
    """Middleware that passes `receive` on untouched, so that disconnects still show."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            await HttpError(401, message, code="invalid_api_key").response()(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"] in ("/health", scope.get("root_path", "") + "/health"):
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key)
