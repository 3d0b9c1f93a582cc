"""Starts a server on loopback and talks to it with as little work as possible, as the two share the cores."""

import asyncio
import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from benchmarks.turns import Unavailable

HOST = "127.0.0.1"


class Server:
    """A command that takes --host and --port, and answers /health once it is ready."""

    def __init__(self, command: Sequence[object], log: Path) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        with log.open("w") as output:
            arguments = [*map(str, command), "--host", HOST, "--port", str(self.port)]
            self.process = subprocess.Popen(arguments, stdout=output, stderr=output)
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self.get("/health")[0] == 200:
                    return
            time.sleep(0.1)
        self.close()
        raise Unavailable(f"did not start (see {log})")

    def get(self, path: str, headers: dict[str, str] | None = None) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=10)) as connection:
            connection.request("GET", path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.asynccontextmanager
async def posting(port: int, path: str, body: dict | bytes, headers: str = "") -> AsyncIterator[asyncio.StreamReader]:
    """Sends a request, and closes the connection when the block ends, whether or not the reply was read."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}{headers}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield reader
    finally:
        writer.close()


async def post(port: int, path: str, body: dict | bytes, headers: str = "") -> tuple[int, bytes]:
    """The status and the whole body. A stream is taken as it comes, and parsed only at its end."""
    async with posting(port, path, body, headers) as reader:
        head, _, rest = (await reader.read()).partition(b"\r\n\r\n")
    status = int(head.split()[1])
    if b"transfer-encoding: chunked" not in head.lower():
        return status, rest
    pieces, start = [], 0
    while size := int(rest[start : (start := rest.index(b"\r\n", start) + 2)], 16):
        pieces.append(rest[start : start + size])
        start += size + 2
    return status, b"".join(pieces)


def events(stream: bytes) -> list[dict]:
    *lines, last = (line.removeprefix(b"data: ") for line in stream.split(b"\n") if line.startswith(b"data: "))
    if last != b"[DONE]":
        raise ValueError(f"the stream ends with {last[:200]!r}")
    return [json.loads(line) for line in lines]
