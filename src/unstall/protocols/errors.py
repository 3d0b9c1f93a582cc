"""What a client is told when its request fails. Each protocol has its own shape for it."""

import logging
import traceback

from unstall.core.errors import ClosedError, UnstallError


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
