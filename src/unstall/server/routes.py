"""One POST, from its body to the last byte of its reply.

These speak ASGI themselves: the event loop shares the GIL with the steps, so each token must cost little.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from typing import Any

from starlette.types import Receive, Scope, Send

from unstall.api.embedding import Embedding
from unstall.api.pooling import Vectors
from unstall.api.reader import Reader
from unstall.core.sizes import divide_up
from unstall.protocols.body import MAX_BODY_BYTES, read_body
from unstall.protocols.embeddings import EmbeddingsBody
from unstall.protocols.errors import HttpError
from unstall.protocols.job import Job, prepare
from unstall.protocols.json_parts import json_parts
from unstall.protocols.reply import GenerateBody, InquiryBody, Piece, Reply
from unstall.server.connection import Connection, Gone, Stalled
from unstall.server.errors import error_response
from unstall.server.service import LARGE_BODY_BYTES, Service

# Each write costs the steps a tenth of a millisecond or more, and twenty a second still look continuous.
PACE_SECONDS = 0.05
# A whole reply's tokens are read as they come too. All at once, they would take much memory and hold up the event loop.
WHOLE_PACE_SECONDS = 0.25
_LAST_WORD_SECONDS = 1.0
_INQUIRY_BYTES = 2**20
_INQUIRY_BYTES_PER_TOKEN = 16
_TEXTS_PER_COMPLETION = 16  # in the queue, where the longest list then counts as the most choices do
_CLIENT_LEFT = 499


class Exchange:
    """One request, and how far its reply has come."""

    def __init__(self, connection: Connection, path: str) -> None:
        self.connection = connection
        self.status = _CLIENT_LEFT  # for the metrics
        self.stream: Reply | None = None
        self._path = path

    async def fail(self, error: HttpError, seconds: float | None = None) -> None:
        self.status = error.status
        if self.connection.status is None:
            response = error_response(error, self._path)
            await self.connection.begin(error.status, response.raw_headers)
            await self.connection.end(bytes(response.body), seconds)
        elif self.stream:
            gap = "\n\n" if self.connection.is_inside_event else ""
            await self.connection.end((gap + "".join(self.stream.failure(error))).encode(), seconds)
        # Otherwise half of the JSON has gone out. The server closes a connection whose reply is left unfinished.


class Post(ABC):
    def __init__(self, service: Service, path: str, max_body: int = MAX_BODY_BYTES) -> None:
        self.path = path
        self._service, self._max_body = service, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, task = self._service, asyncio.current_task()
        assert task
        exchange = Exchange(Connection(scope, receive, send), self.path)
        service.replying.add(task)
        try:
            await self._serve(exchange)
        except Gone:
            with suppress(Gone, Stalled):  # middleware takes a missing reply for a fault
                if exchange.connection.status is None:
                    await exchange.connection.begin(_CLIENT_LEFT, [])
                    await exchange.connection.end(b"")
        except Stalled:
            pass  # the server closes a connection whose reply is left unfinished
        except asyncio.CancelledError:
            # An app that we are mounted in has its own reasons to cancel, and can answer until the reply has begun.
            if service.is_stopping or exchange.stream:
                with suppress(Gone, Stalled):
                    error = HttpError(503, "The server stopped before the reply was finished. Send the request again.")
                    await exchange.fail(error, _LAST_WORD_SECONDS)
            if not service.is_stopping:
                raise
        finally:
            service.replying.discard(task)
            service.metrics.requests.labels(self.path, exchange.status).inc()

    async def _serve(self, exchange: Exchange) -> None:
        service, connection = self._service, exchange.connection
        try:
            service.check_open()
            service.completions.check_room(1)
            with service.large_bodies.share() as hold_bytes, service.completions.share() as hold_completions:

                def hold_if_large(size: int) -> None:
                    if size > LARGE_BODY_BYTES:
                        hold_bytes(size)

                async def work(body: bytes) -> bytes:
                    hold_completions(1)
                    request = await service.read(self._read, body)
                    del body
                    hold_bytes(0)
                    return await self._reply(request, exchange, hold_completions)

                ending = await connection.while_open(work(await connection.read_body(self._max_body, hold_if_large)))
        except (Gone, Stalled):
            raise
        except Exception as error:
            await exchange.fail(HttpError.of(error))
        else:
            await connection.end(ending)
            exchange.status = 200

    @abstractmethod
    def _read(self, body: bytes) -> Any:
        """All the slow work that comes before a reply, and every refusal. It runs off the event loop."""

    @abstractmethod
    async def _reply(self, request: Any, exchange: Exchange, hold_completions: Callable[[int], None]) -> bytes:
        """Sends all but the end of the reply, and returns that."""


class Generate(Post):
    def __init__(self, service: Service, path: str, kind: type[GenerateBody]) -> None:
        super().__init__(service, path)
        self._kind = kind

    def _read(self, body: bytes) -> Reply:
        service = self._service
        fields = read_body(self._kind, body, service.runtime.prompter.context, service.ignore)
        job = prepare(fields.ask(service.split_reasoning), service.runtime.prompter)
        if len(job.generations) > (limit := service.completions.limit):
            raise HttpError(400, f"This server takes up to {limit} completions at once. Lower n.", "n")
        return fields.reply(job, service.name, service.tokenizer)

    async def _reply(self, request: Reply, exchange: Exchange, hold_completions: Callable[[int], None]) -> bytes:
        reply, connection = request, exchange.connection
        hold_completions(len(reply.job.generations))
        async with aclosing(self._bursts(reply.job)) as bursts:
            if not reply.job.stream:
                pieces = [piece async for burst in bursts for piece in burst]
                return await connection.send_json(json_parts(reply.whole(pieces)))
            exchange.stream = reply
            async with connection.event_stream(reply.keep_alive):
                await connection.write(reply.opening())
                async for burst in bursts:
                    await connection.write(part for piece in burst for part in reply.events(piece))
                return await connection.write_last(reply.closing())

    async def _bursts(self, job: Job) -> AsyncGenerator[Iterator[Piece], None]:
        pace = PACE_SECONDS if job.stream or job.has_stop_strings else WHOLE_PACE_SECONDS
        async with aclosing(self._service.runtime.run_in_bursts(job.generations, True, pace)) as bursts:
            async for burst in bursts:
                yield self._pieces(job, burst)

    def _pieces(self, job: Job, burst: Iterator[tuple[int, Reader]]) -> Iterator[Piece]:
        for index, reader in burst:
            if job.stream or reader.finish_reason:
                chunk = reader.chunk()
                if chunk.timings:
                    self._service.metrics.finished(chunk.timings, first_of_prompt=index % job.n == 0)
                yield Piece(index, chunk, reader)


class Embed(Post):
    def _read(self, body: bytes) -> tuple[EmbeddingsBody, list[Embedding]]:
        runtime = self._service.runtime
        fields = read_body(EmbeddingsBody, body, runtime.prompter.context, self._service.ignore)
        return fields, fields.prepare(runtime.embedder)

    async def _reply(self, request: Any, exchange: Exchange, hold_completions: Callable[[int], None]) -> bytes:
        service, (fields, embeddings) = self._service, request
        hold_completions(min(divide_up(len(embeddings), _TEXTS_PER_COMPLETION), service.completions.limit))
        vectors = Vectors(embeddings, embeddings[0].options.dimensions)
        await vectors.compute_async(service.runtime)
        tokens = sum(len(embedding.request.prompt) for embedding in embeddings)
        service.metrics.count_prompts(tokens, vectors.cached_tokens)
        return await exchange.connection.send_json(json_parts(fields.reply(service.name, vectors.values, tokens)))


class Inquire(Post):
    """A route that needs only the tokenizer."""

    def __init__(self, service: Service, path: str, kind: type[InquiryBody]) -> None:
        # Text that need not fit in the context must have another bound, as tokenizing takes time and memory.
        max_body = max(_INQUIRY_BYTES, _INQUIRY_BYTES_PER_TOKEN * service.runtime.prompter.context)
        super().__init__(service, path, min(max_body, MAX_BODY_BYTES))
        self._kind = kind

    def _read(self, body: bytes) -> dict[str, Any]:
        prompter = self._service.runtime.prompter
        return read_body(self._kind, body, prompter.context, self._service.ignore).answer(prompter)

    async def _reply(self, request: Any, exchange: Exchange, hold_completions: Callable[[int], None]) -> bytes:
        return await exchange.connection.send_json(json_parts(request))
