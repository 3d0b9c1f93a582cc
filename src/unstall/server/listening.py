"""uvicorn as `unstall serve` runs it: it outlasts connections that say nothing, and tells each client when it stops."""

import asyncio
import logging
import socket
import sys
import time
from typing import Any

import uvicorn
from fastapi import FastAPI

from unstall.server import connection

HEADER_SECONDS = 10.0  # for a request's headers to arrive
CROWDED_HEADER_SECONDS = 1.0  # the same, while others wait for a file handle
SPARE_HANDLES = 64  # for the model, and for modules that are imported at their first use
_RETRY_SECONDS = 0.1
_LAST_WORD_SECONDS = 2.0

_log = logging.getLogger("uvicorn.error")


class Server(uvicorn.Server):
    """It accepts connections itself. Out of file handles, asyncio's own loop logs thousands of tracebacks a second."""

    def __init__(self, app: FastAPI, listener: socket.socket, drain_seconds: float) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False, ws="none"))
        self._service = app.state.service
        self._listener = listener
        self._drain_seconds = drain_seconds
        self._capacity = _most_connections()
        self._opening: set[asyncio.Task[Any]] = set()
        self._idle_since: dict[tuple[Any, Any], float] = {}  # by a connection and its last request
        self._log_filter = _OnceAMinute()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _log.addFilter(self._log_filter)
        self._listener.setblocking(False)
        self._listener.listen(self.config.backlog)
        await super().startup(sockets=[])
        self._accepting = asyncio.create_task(self._accept())

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            self._drop_idle(HEADER_SECONDS)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.gather(self._accepting, *self._opening, return_exceptions=True)
        self._listener.close()
        draining = asyncio.create_task(super().shutdown())
        await asyncio.wait([draining], timeout=self._drain_seconds)
        self._service.cut_replies()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_WORD_SECONDS)
        for protocol in list(self.server_state.connections):
            protocol.transport.abort()
        await draining
        if self.force_exit:  # a second Ctrl-C, after which uvicorn would leave this to be cancelled, with a traceback
            await self.lifespan.shutdown()
        _log.removeFilter(self._log_filter)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if len(self.server_state.connections) + len(self._opening) >= self._capacity:
                await self._make_room(f"{self._capacity} are open")
                continue
            try:
                client, _ = await loop.sock_accept(self._listener)
            except ConnectionError:  # it left while it waited
                continue
            except OSError as error:
                await self._make_room(str(error))
                continue
            opening = loop.create_task(loop.connect_accepted_socket(self._protocol, client))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)

    def _protocol(self) -> asyncio.Protocol:
        protocol_class: Any = self.config.http_protocol_class
        return protocol_class(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

    async def _make_room(self, cause: str) -> None:
        _log.warning("New connections must wait: %s. Raise the limit on open files (ulimit -n).", cause)
        self._drop_idle(CROWDED_HEADER_SECONDS)
        await asyncio.sleep(_RETRY_SECONDS)

    def _drop_idle(self, seconds: float) -> None:
        """uvicorn's own timer runs only from the end of a reply to the next byte, and waits for unsent data."""
        now, idle_since = time.monotonic(), {}
        protocol: Any
        for protocol in list(self.server_state.connections):
            request, transport = protocol.cycle, protocol.transport
            if request is None or request.response_complete or transport.is_closing():
                since = idle_since[protocol, request] = self._idle_since.get((protocol, request), now)
                allowed = connection.STALL_SECONDS if transport.get_write_buffer_size() else seconds
                if now - since >= allowed:
                    transport.abort()
        self._idle_since = idle_since


class _OnceAMinute(logging.Filter):
    """For messages that a client can bring about as often as it likes."""

    def __init__(self) -> None:
        super().__init__()
        self._minute = 0.0
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.created >= self._minute + 60:
            self._minute, self._said = record.created, set()
        is_new = str(record.msg) not in self._said
        self._said.add(str(record.msg))
        return is_new


def _most_connections() -> int:
    if sys.platform == "win32":  # which has no such limit
        return sys.maxsize
    import resource

    handles, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if handles == resource.RLIM_INFINITY:
        return sys.maxsize
    return max(handles - SPARE_HANDLES, handles // 2)
