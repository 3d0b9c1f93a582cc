"""One request's connection: a bounded body in, bounded writes out, and an end to the work when the client goes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from unstall.protocols.errors import HttpError

STALL_SECONDS = 60.0
SLOWEST_BYTES_PER_SECOND = 1024  # or a body could trickle in for ever
KEEP_ALIVE_SECONDS = 10.0
# The server buffers whatever one `send` gives it, and applies back pressure only between them. A slice is also as much
# as is written before other requests get a turn.
_SLICE_BYTES = 64 * 2**10

_JSON = (b"content-type", b"application/json")
# The last asks a proxy to pass each event on as it comes.
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Gone(Exception):
    """The client closed the connection."""


class Stalled(Exception):
    """The client has stopped reading."""


class Connection:
    """A finished reply looks like a disconnect to `while_open`, so the work returns its last bytes, for `end`."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.status: int | None = None  # once the reply has begun
        self.is_inside_event = False
        self._scope, self._receive, self._send = scope, receive, send
        self._sending_since: float | None = None
        self._last_sent = time.monotonic()
        self._writing = asyncio.Lock()  # so that no keep-alive lands inside an event

    async def read_body(self, limit: int, hold: Callable[[int], None]) -> bytes:
        """`hold` is told the size so far, and may refuse it."""
        declared = Headers(scope=self._scope).get("content-length", "")
        if declared.isdecimal() and float(declared) > limit:
            raise _too_large(limit)
        body, more, start = bytearray(), True, time.monotonic()
        while more:
            behind = time.monotonic() - start - len(body) / SLOWEST_BYTES_PER_SECOND
            try:
                message = await asyncio.wait_for(self._receive(), STALL_SECONDS - max(behind, 0))
            except asyncio.TimeoutError:
                raise HttpError(408, f"Little or no more of the body came for {STALL_SECONDS:g} seconds.") from None
            if message["type"] == "http.disconnect":
                raise Gone
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > limit:
                raise _too_large(limit)
            hold(len(body))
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

    async def send_json(self, parts: Iterable[str]) -> bytes:
        """Sends all but the end, and returns that. Only a short reply states its length."""
        slices = _slices(parts)
        first = next(slices)
        if len(first) < _SLICE_BYTES:
            await self.begin(200, [_JSON, (b"content-length", b"%d" % len(first))])
            return first
        await self.begin(200, [_JSON])
        await self._send_body(first)
        return await self._send_full(slices)

    @asynccontextmanager
    async def event_stream(self, keep_alive: Callable[[], Iterable[str]]) -> AsyncIterator[None]:
        """A long prompt or a long tool call gives no events for minutes, and proxies and clients would give up."""
        await self.begin(200, _EVENTS)
        pinging = asyncio.create_task(self._keep_alive(keep_alive))
        try:
            yield
        finally:
            pinging.cancel()
            await asyncio.gather(pinging, return_exceptions=True)

    async def write(self, parts: Iterable[str]) -> None:
        async with self._writing:
            if rest := await self._send_full(_slices(parts)):
                await self._send_body(rest)

    async def write_last(self, parts: Iterable[str]) -> bytes:
        """Sends all but the end, and returns that."""
        async with self._writing:
            return await self._send_full(_slices(parts))

    async def end(self, data: bytes, seconds: float | None = None) -> None:
        try:
            await asyncio.wait_for(self._send_body(data, more=False), seconds or STALL_SECONDS)
        except asyncio.TimeoutError:
            raise Stalled from None

    async def _send_full(self, slices: Iterator[bytes]) -> bytes:
        while len(data := next(slices)) == _SLICE_BYTES:
            await self._send_body(data)
            await asyncio.sleep(0)  # sending to a quick reader never waits
        return data

    async def _send_body(self, data: bytes, more: bool = True) -> None:
        await self._deliver({"type": "http.response.body", "body": data, "more_body": more})
        self.is_inside_event = not data.endswith(b"\n\n")

    async def _deliver(self, message: Message) -> None:
        self._sending_since = time.monotonic()
        try:
            await self._send(message)
        except OSError:
            raise Gone from None
        self._sending_since, self._last_sent = None, time.monotonic()

    async def _keep_alive(self, event: Callable[[], Iterable[str]]) -> None:
        while True:
            quiet = time.monotonic() - self._last_sent
            if quiet < KEEP_ALIVE_SECONDS:
                await asyncio.sleep(KEEP_ALIVE_SECONDS - quiet)
            else:
                await self.write(event())

    async def _until_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


def _slices(parts: Iterable[str]) -> Iterator[bytes]:
    """Full slices, and then one that is shorter, and may be empty."""
    pending = bytearray()
    for part in parts:
        pending += part.encode()
        while len(pending) >= _SLICE_BYTES:
            yield bytes(pending[:_SLICE_BYTES])
            del pending[:_SLICE_BYTES]
    yield bytes(pending)


def _too_large(limit: int) -> HttpError:
    return HttpError(413, f"The body is past the limit of {limit / 2**20:.3g} MiB.", code="request_too_large")
