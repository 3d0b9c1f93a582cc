"""The public object."""

from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import aclosing, closing, suppress
from typing import Any

import numpy as np

from unstall.api.prompts import Generation, Prompt
from unstall.api.runtime import Runtime
from unstall.core import checks
from unstall.core.errors import ArgumentError, UnstallError, UnsupportedError
from unstall.core.progress import JobBar
from unstall.core.results import Chunk, Completion
from unstall.placement.report import Placement


class Model:
    """A loaded model, from `unstall.load`. Any number of threads and coroutines may call it at once, and are batched.

    A prompt is text, a list of token ids or a list of chat messages. The options are `max_new_tokens`,
    `min_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`, `typical_p`, `repetition_penalty`,
    `frequency_penalty`, `presence_penalty`, `logit_bias`, `stop`, `seed`, `logprobs`, `ignore_eos` and
    `chat_template_kwargs`. Unset ones follow the checkpoint's generation settings.

    One of these may bind the text: `json_schema` (a dict, JSON text or a pydantic model), `choices` (a list of
    strings), `regex` and `grammar` (in Lark's notation). For agents there are `tools` (OpenAI's dicts, typed functions
    or pydantic models), `tool_choice`, `parallel_tool_calls`, `split_reasoning` and `max_reasoning_tokens`.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def placement(self) -> Placement:
        """Where each layer lives, its bytes and the kernels in use. Prints as a table."""
        return self._runtime.placement

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        return self._runtime.prompter.context

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        return self._complete(self._prepare([prompt], options), JobBar(False, 1))[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], *, progress: bool | None = None, **options: Any
    ) -> list[Completion]:
        """One completion for each prompt, in order. With a `seed`, each equals its own call alone.

        `progress` shows a bar. By default a long job on a terminal or in a notebook has one.
        """
        generations = self._prepare(_iterate("generate_batch", prompts), options)
        return self._complete(generations, JobBar(progress, len(generations)))

    def generate_each(
        self,
        prompts: Iterable[Prompt | tuple[Prompt, Mapping[str, Any]]],
        *,
        progress: bool | None = None,
        **options: Any,
    ) -> Generator[tuple[int, Completion | UnstallError], None, None]:
        """Each item's index and completion, as they finish. A bad item gives its error instead, and the rest go on.

        An item is a prompt, or a prompt and a dict of options that replace the shared ones. `prompts` may be endless.
        It is read on this thread, only as many ahead as a step can run, and so must not wait for a result. If it
        raises, the items that it has given are finished first. Closing the iterator cancels those in progress.
        """
        from unstall.api.each import generate_each

        items = _iterate("generate_each", prompts)
        return generate_each(self._runtime, items, options, JobBar(progress, _length(prompts)))

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk, None, None]:
        """A chunk for each token. Bad input is refused here, not at the first chunk. Closing the iterator cancels."""
        generations = self._prepare([prompt], options)

        def chunks() -> Generator[Chunk, None, None]:
            with closing(self._runtime.run(generations, streamed=True)) as tokens:
                for _, reader in tokens:
                    yield reader.chunk()

        return chunks()

    async def agenerate(self, prompt: Prompt, **options: Any) -> Completion:
        """`generate`, without blocking the event loop. Cancelling the task frees the work."""
        generations = await self._prepare_async(prompt, options)
        async with aclosing(self._runtime.run_async(generations, streamed=False)) as finished:
            _, reader = await anext(finished)
        return reader.completion()

    async def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Chunk, None]:
        """`stream`, without blocking the event loop. Bad input is refused in place of the first chunk."""
        generations = await self._prepare_async(prompt, options)
        async with aclosing(self._runtime.run_async(generations, streamed=True)) as tokens:
            async for _, reader in tokens:
                yield reader.chunk()

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        pooling: str | None = None,
        normalize: bool | None = None,
        *,
        dimensions: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        progress: bool | None = None,
    ) -> np.ndarray:
        """A float32 row for each text. A list of token ids stands for a text, and has nothing added to it.

        Unset options follow the checkpoint's sentence-transformers files. Without any, vectors are the last token's
        and normalised.

        Args:
            pooling: "last" for the last token's hidden state, or "mean" for that of all tokens.
            normalize: scale each vector to length 1.
            dimensions: keep only this many values of each, before normalising.
            prompt: text to put before each, such as an instruction.
            prompt_name: the same, from those that the checkpoint names, such as "query".
            truncate: embed the start of a text that is too long, and do not refuse it.
            progress: as in `generate_batch`.
        """
        from unstall.api.pooling import Vectors

        self._runtime.engine.check_usable()
        embedder = self._runtime.embedder
        options = embedder.options(pooling, normalize, dimensions, prompt, prompt_name, truncate)
        if isinstance(texts, bytes | Mapping | Set) or not np.iterable(texts):
            raise checks.refuse("texts", texts, "a list of texts")
        vectors = Vectors(embedder.prepare([texts] if isinstance(texts, str) else texts, options), options.dimensions)
        vectors.compute(self._runtime, JobBar(progress, len(vectors.values), label="Embedding"))
        return vectors.values

    def tokenize(
        self, prompt: Prompt, *, chat_template_kwargs: Mapping[str, Any] | None = None, tools: Any = None
    ) -> list[int]:
        """The ids that `generate` would use."""
        prompter = self._runtime.prompter
        options = prompter.options({"chat_template_kwargs": chat_template_kwargs, "tools": tools}, must_fit=False)
        return prompter.tokenize(prompt, options)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The ids' text, without special tokens."""
        prompter = self._runtime.prompter
        return prompter.need_tokenizer("text").decode(checks.token_ids("token_ids", token_ids, prompter.vocabulary))

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """The float32 logits that follow each token, of shape (tokens, vocabulary)."""
        prompter = self._runtime.prompter
        ids = prompter.fitting_ids("token_ids", token_ids)
        rows = np.empty((len(ids), prompter.vocabulary), np.float32)
        with closing(self._runtime.logits(ids)) as results:
            for position, row in enumerate(results):
                rows[position] = row if isinstance(row, np.ndarray) else row.cpu().numpy()
        return rows

    def release_memory(self) -> None:
        """Give back the KV cache's memory, and forget earlier prompts. Calls in progress read their text again."""
        self._runtime.engine.release_memory()

    def close(self) -> None:
        """Give back memory and threads. Calls in progress end with an `UnstallError`."""
        self._runtime.engine.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<unstall.Model {self._runtime.checkpoint.name!r}>"

    def __reduce__(self) -> Any:
        raise ArgumentError("A model cannot be pickled or copied. Share it among threads, or load it in each process.")

    def _complete(self, generations: list[Generation], bar: JobBar) -> list[Completion]:
        readers = {}
        with bar, closing(self._runtime.run(generations, streamed=bar.is_on)) as news:
            for index, reader in news:
                readers[index] = reader
                bar.advance(finished=bool(reader.finish_reason), new_tokens=1)
        return [readers[index].completion() for index in range(len(readers))]

    def _prepare(self, prompts: Iterable[Prompt], given: dict[str, Any]) -> list[Generation]:
        self._runtime.engine.check_usable()
        prompter = self._runtime.prompter
        options = prompter.options(given)
        generations: list[Generation] = []
        for prompt in prompts:
            try:
                generations += prompter.prepare(prompt, options)
            except (ArgumentError, UnsupportedError) as error:
                if generations:
                    error.args = (f"At index {len(generations)} of the batch: {error}",)
                raise
        return generations

    async def _prepare_async(self, prompt: Prompt, given: dict[str, Any]) -> list[Generation]:
        import asyncio

        return await asyncio.to_thread(self._prepare, [prompt], given)  # tokenizing a long prompt takes a while


def runtime_of(model: Model) -> Runtime:
    """For the layers above, which need more than users do."""
    return model._runtime


def _iterate(method: str, prompts: Any) -> Iterator[Any]:
    """Only once, as that may start a query or a data loader's workers."""
    if not isinstance(prompts, str | bytes | Mapping):
        with suppress(TypeError):
            return iter(prompts)
    raise ArgumentError(f"{method} takes a list of prompts. For a single prompt, use generate.")


def _length(prompts: Any) -> int | None:
    try:
        return len(prompts)
    except (TypeError, OverflowError):
        return None
