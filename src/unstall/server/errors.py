"""An error as an HTTP response, in the shape of the protocol that was asked."""

from starlette.responses import Response

from unstall.protocols import messages, openai
from unstall.protocols.errors import HttpError
from unstall.protocols.json_parts import encode

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: HttpError, path: str) -> Response:
    """The path may begin with wherever the app is mounted, and need not be a route."""
    shape = messages.error_object if "/v1/messages" in path else openai.error_object
    return Response(encode(shape(error)), error.status, _HEADERS.get(error.status), "application/json")
