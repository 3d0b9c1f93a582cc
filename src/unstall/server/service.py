"""One request to generate, from its body to the last byte of its reply."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress

from starlette.types import Receive, Scope, Send

from unstall.core.errors import UnstallError
from unstall.model import Model, runtime_of
from unstall.server.connection import Connection, Gone, Stalled
from unstall.server.errors import HttpError
from unstall.server.fields import Job, read_job
from unstall.server.metrics import Metrics
from unstall.server.replies import ChatReply, CompletionReply, Piece

# Each write costs the steps a tenth of a millisecond or more, and twenty a second still look continuous.
PACE_SECONDS = 0.05
_CLIENT_LEFT = 499
# The last asks a proxy to pass each event on as it comes.
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    """What the routes share."""

    def __init__(self, model: Model, name: str, max_queue: int) -> None:
        self.runtime = runtime_of(model)
        self.tokenizer = self.runtime.prompter.need_tokenizer("OpenAI's API, whose replies are text")
        self.name = name
        self.max_queue = max_queue
        self._admitted: dict[object, int] = {}
        self.metrics = Metrics(self.runtime.loop, self.in_progress)

    def in_progress(self) -> int:
        return sum(list(self._admitted.values()))

    def check_open(self) -> None:
        try:
            self.runtime.engine.check_usable()
        except UnstallError as error:
            raise HttpError(503, str(error)) from None

    def check_room(self, completions: int) -> None:
        if self.in_progress() + completions > self.max_queue:
            message = f"The queue is full: it holds {self.max_queue} completions. Try again shortly."
            raise HttpError(429, message, code="rate_limit_exceeded")

    @contextmanager
    def admit(self, completions: int) -> Iterator[None]:
        self.check_room(completions)
        self._admitted[ticket := object()] = completions
        try:
            yield
        finally:
            del self._admitted[ticket]


class Generate:
    """A route. It speaks ASGI itself: the event loop shares the GIL with the steps, so each token must cost little."""

    def __init__(self, service: Service, path: str, chat: bool) -> None:
        self._service, self._path, self._chat = service, path, chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, status = Connection(scope, receive, send), _CLIENT_LEFT
        try:
            status = await self._serve(connection)
        except Gone:
            with suppress(Gone):  # middleware takes a missing reply for a fault
                if connection.status is None:
                    await connection.begin(_CLIENT_LEFT, [])
                    await connection.write(b"", last=True)
        except Stalled:
            pass  # the server closes a connection whose reply is left unfinished
        finally:
            self._service.metrics.requests.labels(self._path, status).inc()

    async def _serve(self, connection: Connection) -> int:
        service = self._service
        try:
            service.check_open()
            service.check_room(1)
            body = await connection.read_body()
            with service.admit(1):
                job = await asyncio.to_thread(read_job, body, service.runtime.prompter, self._chat)
            del body
            if len(job.generations) > service.max_queue:
                raise HttpError(400, f"This server takes up to {service.max_queue} completions at once. Lower n.", "n")
            with service.admit(len(job.generations)):
                ending = await connection.while_open(self._reply(job, connection))
            status = 200
        except (Gone, Stalled):
            raise
        except Exception as cause:
            error = HttpError.of(cause)
            status = error.status
            if connection.status is None:
                response = error.response()
                await connection.begin(status, response.raw_headers)
                ending = bytes(response.body)
            else:
                ending = f"data: {error.json()}\n\ndata: [DONE]\n\n".encode()
        await connection.write(ending, last=True)
        return status

    async def _reply(self, job: Job, connection: Connection) -> bytes:
        """Sends all but the end, and returns that. A finished reply looks like a disconnect to whoever is watching."""
        service = self._service
        reply = (ChatReply if self._chat else CompletionReply)(job, service.name, service.tokenizer)
        async with aclosing(self._bursts(job)) as bursts:
            if job.stream:
                await connection.begin(200, _EVENTS)
                async for pieces in bursts:
                    await connection.write(await _render(reply.events, pieces))
                return reply.last_events()
            body = await _render(reply.whole, [piece async for pieces in bursts for piece in pieces])
        await connection.begin(200, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))])
        ending = min(len(body), 2**14)
        await connection.write(body[:-ending])
        return body[-ending:]

    async def _bursts(self, job: Job) -> AsyncGenerator[list[Piece], None]:
        service = self._service
        pace = PACE_SECONDS if job.stream or job.stop else 0.0
        async with aclosing(service.runtime.run_in_bursts(job.generations, job.stream, pace)) as bursts:
            async for burst in bursts:
                pieces = [Piece(index, reader.chunk(), reader.prompt_logprobs) for index, reader in burst]
                for index, chunk, _ in pieces:
                    if chunk.timings:
                        service.metrics.finished(chunk.timings, first_of_prompt=index % job.n == 0)
                yield pieces


async def _render(render: Callable[[list[Piece]], bytes], pieces: list[Piece]) -> bytes:
    """Many log-probabilities take long enough to hold up other streams."""
    if sum(len(piece.chunk.logprobs) + len(piece.prompt_logprobs) for piece in pieces if piece.chunk.logprobs) > 32:
        return await asyncio.to_thread(render, pieces)
    return render(pieces)
