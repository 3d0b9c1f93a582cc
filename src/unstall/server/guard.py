"""Who may call: the API key, and the origins of web pages."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.protocols.errors import HttpError
from unstall.server.errors import error_response


def check_key(key: object) -> str | None:
    """A key read from a file ends in a line break, which no header can. An empty one must not open the door."""
    if key is None:
        return None
    if not isinstance(key, str) or not key.strip() or not (key.isascii() and key.strip().isprintable()):
        raise ArgumentError("The API key must be printable ASCII, and not empty. To serve without one, leave it out.")
    return key.strip()


def check_origins(given: object) -> list[str]:
    """As browsers send them: in lower case, with no path and no default port. Any other form would never match."""
    if given is None:
        return []
    origins = []
    for each in given if isinstance(given, list | tuple | set | frozenset) else [given]:
        origin = each.strip().lower().removesuffix("/") if isinstance(each, str) else ""
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,]+", origin):
            raise checks.refuse("allow_origin", each, "a scheme and a host, such as 'http://localhost:3000', or '*'")
        default_port = ":443" if origin.startswith("https:") else ":80"
        origins.append(origin.removesuffix(default_port))
    return origins


class Guard:
    """Middleware that passes `receive` on untouched, so that disconnects still show."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            response = error_response(HttpError(401, message, code="invalid_api_key"), scope["path"])
            await response(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"] in ("/health", scope.get("root_path", "") + "/health"):
            return True
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(key.strip().encode(), self._key) for key in offered)
