"""What the routes share: the model, and the limits on what all requests together may hold."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from unstall.core.errors import UnstallError
from unstall.model import Model, runtime_of
from unstall.protocols.body import Ignored
from unstall.protocols.errors import HttpError
from unstall.server.metrics import Metrics

LARGE_BODY_BYTES = 256 * 2**10
MAX_HELD_BODY_BYTES = 256 * 2**20  # of the large ones, while they arrive and wait to be read

Result = TypeVar("Result")


class Budget:
    """An amount that requests share. One that wants more than is left gets a 429."""

    def __init__(self, limit: int, refusal: str) -> None:
        self.limit = limit
        self._refusal = refusal
        self._shares: dict[object, int] = {}

    def used(self) -> int:
        return sum(list(self._shares.values()))

    def check_room(self, amount: int) -> None:
        if self.used() + amount > self.limit:
            raise HttpError(429, f"{self._refusal} Try again shortly.", code="rate_limit_exceeded")

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that sets the share's size. It is given back when the block ends."""

        def resize(amount: int) -> None:
            self.check_room(amount - self._shares.get(resize, 0))
            self._shares[resize] = amount

        try:
            yield resize
        finally:
            self._shares.pop(resize, None)


class Service:
    def __init__(self, model: Model, name: str, max_queue: int, split_reasoning: bool) -> None:
        self._model = model  # which closes when dropped
        self.runtime = runtime_of(model)
        self.tokenizer = self.runtime.prompter.need_tokenizer("OpenAI's API, whose replies are text")
        self.name = name
        self.split_reasoning = split_reasoning
        self.completions = Budget(max_queue, f"The queue is full: it holds {max_queue} completions.")
        self.large_bodies = Budget(
            MAX_HELD_BODY_BYTES, f"{MAX_HELD_BODY_BYTES >> 20} MiB of large requests are waiting."
        )
        self.metrics = Metrics(self.runtime.loop, self.completions.used)
        self.replying: set[asyncio.Task[Any]] = set()
        self.is_stopping = False
        self.ignore = Ignored().warn
        self._large_reader = ThreadPoolExecutor(1, "unstall-large-requests")

    def check_open(self) -> None:
        try:
            self.runtime.engine.check_usable()
        except UnstallError as error:
            raise HttpError(503, str(error)) from None

    async def read(self, reader: Callable[[bytes], Result], body: bytes) -> Result:
        """Off the event loop. Large bodies take turns, so that they never take every thread, nor much of the GIL."""
        executor = self._large_reader if len(body) > LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(executor, reader, body)

    def cut_replies(self) -> None:
        """Ends every request in progress with an error that its client can read."""
        self.is_stopping = True
        for task in self.replying:
            task.cancel()
