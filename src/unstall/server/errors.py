"""OpenAI's error objects."""

import json
import logging
import traceback

from starlette.responses import Response

from unstall.core.errors import ClosedError, UnstallError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, ClosedError):
            return cls(503, str(error))
        if isinstance(error, UnstallError):
            return cls(400 if isinstance(error, ValueError) else 500, str(error))
        # Without the message, which may quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("unstall.server").error("A request failed with %s:\n%s", type(error).__name__, frames)
        return cls(500, f"The server failed with {type(error).__name__}. Its log says where.")

    def json(self) -> str:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self) -> Response:
        return Response(self.json(), self.status, _HEADERS.get(self.status), "application/json")
