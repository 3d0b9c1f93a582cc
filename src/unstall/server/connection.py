"""One request's connection: a bounded body in, bounded writes out, and an end to the work when the client goes."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from unstall.server.errors import HttpError

MAX_BODY_BYTES = 8 * 2**20
STALL_SECONDS = 60.0
# The server buffers whatever one `send` gives it, and applies back pressure only between them.
_SLICE_BYTES = 64 * 2**10


class Gone(Exception):
    """The client closed the connection."""


class Stalled(Exception):
    """The client has stopped reading."""


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.status: int | None = None  # once the reply has begun
        self._scope, self._receive, self._send = scope, receive, send
        self._sending_since: float | None = None

    async def read_body(self) -> bytes:
        declared = Headers(scope=self._scope).get("content-length", "")
        body, more = bytearray(), True
        if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
            raise _too_large()
        while more:
            try:
                message = await asyncio.wait_for(self._receive(), STALL_SECONDS)
            except asyncio.TimeoutError:
                raise HttpError(408, f"No more of the body came for {STALL_SECONDS:g} seconds.") from None
            if message["type"] == "http.disconnect":
                raise Gone
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MAX_BODY_BYTES:
                raise _too_large()
        return bytes(body)

    async def while_open(self, work: Coroutine[Any, Any, bytes]) -> bytes:
        """Run `work`, and cancel it if the client leaves or stops reading.

        This waits on `receive`. Polling it, or counting on `send` to fail, misses a disconnect behind middleware.
        """
        tasks = working, leaving = asyncio.create_task(work), asyncio.create_task(self._until_disconnect())
        try:
            while not (working.done() or leaving.done()):
                waited = 0.0 if self._sending_since is None else time.monotonic() - self._sending_since
                if waited >= STALL_SECONDS:
                    raise Stalled
                await asyncio.wait(tasks, timeout=STALL_SECONDS - waited, return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise Gone
            return working.result()
        finally:
            working.cancel()
            leaving.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.status = status
        await self._deliver({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, last: bool = False) -> None:
        for start in range(0, len(data) or last, _SLICE_BYTES):
            stop = start + _SLICE_BYTES
            more = not last or stop < len(data)
            await self._deliver({"type": "http.response.body", "body": data[start:stop], "more_body": more})

    async def _deliver(self, message: Message) -> None:
        self._sending_since = time.monotonic()
        try:
            await self._send(message)
        except OSError:
            raise Gone from None
        self._sending_since = None

    async def _until_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


def _too_large() -> HttpError:
    return HttpError(413, f"The body is past the limit of {MAX_BODY_BYTES // 2**20} MiB.", code="request_too_large")
