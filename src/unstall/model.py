"""The public object."""

import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any

import numpy as np

from unstall.api.client import Client
from unstall.api.prompts import Prompt
from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.core.results import Chunk, Completion
from unstall.engine.sequence import Request
from unstall.formats.description import Description
from unstall.placement.report import Placement


class Model:
    """A loaded model, from `unstall.load`. Any number of threads and coroutines may call it at once, and are batched.

    A prompt is text, a list of token ids or a list of chat messages. The options are `max_new_tokens`,
    `min_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`, `typical_p`, `repetition_penalty`,
    `frequency_penalty`, `presence_penalty`, `logit_bias`, `stop`, `seed`, `logprobs`, `ignore_eos`, `json_schema`
    (a dict or JSON text) and `chat_template_kwargs`. Unset ones follow the checkpoint's generation settings.
    """

    def __init__(self, description: Description, client: Client, placement: Placement) -> None:
        self._description = description
        self._client = client
        self._placement = placement
        # Also runs at exit, before the interpreter takes daemon threads down in the middle of a native step.
        weakref.finalize(self, client.engine.close)

    @property
    def placement(self) -> Placement:
        """Where each layer lives, its bytes and the kernels in use. Prints as a table."""
        return self._placement

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        return self._client.prompter.context

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        return self._complete([prompt], options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """One completion for each prompt, in order. With a `seed`, each equals its own call alone."""
        if isinstance(prompts, str | bytes | Mapping) or not np.iterable(prompts):
            raise ArgumentError("generate_batch takes a list of prompts. For a single prompt, use generate.")
        return self._complete(prompts, options)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk, None, None]:
        """A chunk for each token. Bad input is refused here, not at the first chunk. Closing the iterator cancels."""
        prepared = self._prepare([prompt], options)

        def chunks(model: Model) -> Generator[Chunk, None, None]:  # holds the model, which closes when dropped
            with closing(model._client.run(*prepared, streamed=True)) as tokens:
                for _, reader in tokens:
                    yield reader.chunk()

        return chunks(self)

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """`generate`, without blocking the event loop. Cancelling the task frees the work."""
        prepared = await self._prepare_async(prompt, options)
        async with aclosing(self._client.run_async(*prepared, streamed=False)) as finished:
            _, reader = await anext(finished)
        return reader.completion()

    async def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Chunk, None]:
        """`stream`, without blocking the event loop. Bad input is refused in place of the first chunk."""
        prepared = await self._prepare_async(prompt, options)
        async with aclosing(self._client.run_async(*prepared, streamed=True)) as tokens:
            async for _, reader in tokens:
                yield reader.chunk()

    def tokenize(self, prompt: Prompt, *, chat_template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """The ids that `generate` would use."""
        prompter = self._client.prompter
        options = prompter.options({"chat_template_kwargs": chat_template_kwargs})
        return prompter.tokenize(prompt, options.chat_template_kwargs)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The ids' text, without special tokens."""
        prompter = self._client.prompter
        return prompter.need_tokenizer("text").decode(checks.token_ids("token_ids", token_ids, prompter.vocabulary))

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """The float32 logits that follow each token, of shape (tokens, vocabulary)."""
        prompter = self._client.prompter
        ids = checks.token_ids("token_ids", token_ids, prompter.vocabulary)
        prompter.room_after(ids, least=0)
        return self._client.logits(ids)

    def close(self) -> None:
        """Give back memory and threads. Calls in progress end with an `UnstallError`."""
        self._client.engine.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<unstall.Model {self._description.name!r}>"

    def __reduce__(self) -> Any:
        raise ArgumentError("A model cannot be pickled or copied. Share it among threads, or load it in each process.")

    def _complete(self, prompts: Iterable[Prompt], given: dict[str, Any]) -> list[Completion]:
        with closing(self._client.run(*self._prepare(prompts, given), streamed=False)) as finished:
            readers = dict(finished)
        return [readers[index].completion() for index in range(len(readers))]

    def _prepare(self, prompts: Iterable[Prompt], given: dict[str, Any]) -> tuple[list[Request], tuple[str, ...]]:
        self._client.engine.check_usable()
        prompter = self._client.prompter
        options = prompter.options(given)
        requests: list[Request] = []
        for prompt in prompts:
            try:
                requests.append(prompter.request(prompt, options))
            except ArgumentError as error:
                if not requests:
                    raise
                raise ArgumentError(f"At index {len(requests)} of the batch: {error}") from None
        return requests, options.stop

    async def _prepare_async(self, prompt: Prompt, given: dict[str, Any]) -> tuple[list[Request], tuple[str, ...]]:
        import asyncio

        return await asyncio.to_thread(self._prepare, [prompt], given)  # tokenizing a long prompt takes a while


def parts_of(model: Model) -> tuple[Description, Client]:
    """For the layers above, which need more than users do. Keep the model alive while using these."""
    return model._description, model._client
