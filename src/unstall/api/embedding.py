"""From a user's texts and options to `Embedding`s that are sure to run."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from unstall.api.prompts import Prompter
from unstall.core import checks
from unstall.core.errors import CONTEXT_LENGTH_EXCEEDED, ArgumentError, UnsupportedError, blaming
from unstall.engine.sequence import Request
from unstall.formats.checkpoint import Checkpoint
from unstall.formats.embedding import POOLINGS, Dense

_FIRST_CHARACTERS = 16 * 1024
_TOKENS_PER_CUT = 32  # far more than cutting a text short can change


class EmbeddingOptions(NamedTuple):
    pooling: str
    dense: tuple[Dense, ...]
    dimensions: int
    normalize: bool
    prompt: str | None  # None: the checkpoint's default
    truncate: bool


class Embedding(NamedTuple):
    """One vector to make: the mean of the hidden states that the request asks for, and what is then done to it."""

    request: Request
    options: EmbeddingOptions


class Embedder:
    def __init__(self, checkpoint: Checkpoint, prompter: Prompter) -> None:
        self._name, self._prompter = checkpoint.name, prompter
        self._settings = settings = checkpoint.embedding_settings()
        self._depth = len(checkpoint.spec.layers)
        self._width = len(settings.dense[-1].weight) if settings.dense else checkpoint.spec.output_width
        self._limit = min(prompter.context, settings.max_tokens or prompter.context)

    def options(
        self,
        pooling: Any = None,
        normalize: Any = None,
        dimensions: Any = None,
        prompt: Any = None,
        prompt_name: Any = None,
        truncate: Any = False,
    ) -> EmbeddingOptions:
        """Those of `Model.embed`."""
        settings = self._settings
        with blaming("pooling"):
            pooling = self._own_pooling() if pooling is None else checks.choice("pooling", pooling, POOLINGS)
        with blaming("dimensions"):
            dimensions = (settings.dimensions or self._width) if dimensions is None else dimensions
            dimensions = checks.whole_number("dimensions", dimensions, 1, self._width)
        with blaming("prompt" if prompt_name is None else "prompt_name"):
            prompt = self._prompt(prompt, prompt_name)
        normalize = settings.normalize if normalize is None else checks.flag("normalize", normalize)
        truncate = checks.flag("truncate", truncate)
        return EmbeddingOptions(pooling, settings.dense, dimensions, normalize, prompt, truncate)

    def prepare(self, texts: Iterable[Any], options: EmbeddingOptions) -> list[Embedding]:
        embeddings: list[Embedding] = []
        for text in texts:
            try:
                embeddings.append(self._embedding(text, options))
            except ArgumentError as error:
                error.args = (f"At index {len(embeddings)}: {error}",)
                raise
        return embeddings

    def _own_pooling(self) -> str:
        if self._settings.pooling not in POOLINGS:
            raise UnsupportedError(
                f"{self._name} pools by {self._settings.pooling!r:.80}, which unstall does not support. Embed with "
                "sentence-transformers, or set pooling to 'last' or 'mean' for other vectors than its makers'."
            )
        return self._settings.pooling

    def _prompt(self, prompt: Any, name: Any) -> str | None:
        prompts = self._settings.prompts
        if prompt is not None and not isinstance(prompt, str):
            raise checks.refuse("prompt", prompt, "text")
        if name is None:
            return prompt
        if prompt is not None:
            raise ArgumentError("Give prompt or prompt_name, not both.")
        if not prompts:
            raise ArgumentError(f"{self._name} names no prompts. Leave out prompt_name, or give the text as prompt.")
        if not isinstance(name, str) or name not in prompts:
            raise checks.refuse("prompt_name", name, "one of " + ", ".join(map(repr, prompts)))
        return prompts[name]

    def _embedding(self, text: Any, options: EmbeddingOptions) -> Embedding:
        first = 0
        if isinstance(text, str):
            prompt = self._settings.default_prompt if options.prompt is None else options.prompt
            ids = self._text_ids(prompt, text, options.truncate) if text else []
            if prompt and options.pooling == "mean" and not self._settings.pools_prompt:
                first = self._prompt_tokens(prompt)
        else:
            ids = self._given_ids(text, options)
        ids = checks.token_ids("The text", ids, self._prompter.vocabulary)
        if len(ids) <= first:
            raise ArgumentError("The text is empty, so it has no embedding. Leave it out.")
        first = len(ids) - 1 if options.pooling == "last" else first
        return Embedding(Request(ids, 0, depths=(self._depth,), hidden_from=first), options)

    def _given_ids(self, given: Any, options: EmbeddingOptions) -> list[Any]:
        """Nothing is added to them."""
        if isinstance(given, Mapping | bytes | set) or not np.iterable(given):
            raise checks.refuse("A text", given, "a string or a list of token ids")
        if options.prompt:
            raise ArgumentError("A prompt cannot go before token ids. Give the text, or put the prompt among the ids.")
        ids = list(islice(given.tolist() if hasattr(given, "tolist") else given, self._limit + 1))
        if len(ids) > self._limit and not options.truncate:
            raise self._too_long(f"more than {self._limit} tokens")
        return ids[: self._limit]

    def _text_ids(self, prompt: str, text: str, truncate: bool) -> list[int]:
        # A huge text is tokenized no further than it takes to see that it is too long.
        size = _FIRST_CHARACTERS
        while len(ids := self._encode(prompt, text[:size])) <= self._limit + _TOKENS_PER_CUT and size < len(text):
            size *= 4
        if len(ids) <= self._limit:
            return ids
        if not truncate:
            raise self._too_long(f"{'more than ' if size < len(text) else ''}{len(ids)} tokens")
        if prompt and len(self._encode(prompt, "")) >= self._limit:
            raise ArgumentError(f"The prompt alone fills the {self._limit} tokens that this model embeds. Shorten it.")
        ending = self._ending(prompt)[-self._limit :]
        return ids[: self._limit - len(ending)] + ending

    def _encode(self, prompt: str, text: str) -> list[int]:
        settings, tokenizer = self._settings, self._prompter.need_tokenizer("text")
        if settings.lower_case:
            prompt, text = prompt.lower(), text.lower()
        if settings.chat is not None:
            messages = [{"role": "system", "content": prompt}] if prompt else []
            messages.append({"role": "user", "content": text})
            chat = tokenizer.render_chat(messages, **settings.chat)
            return tokenizer.encode(chat) if settings.frames_chat else tokenizer.encode_bare(chat)
        ids = tokenizer.encode(prompt + text)
        lacks_end = settings.adds_end and not tokenizer.framing.after
        return [*ids, tokenizer.eos_id] if lacks_end and tokenizer.eos_id is not None else ids

    def _ending(self, prompt: str) -> list[int]:
        """The tokens that follow any text. A model may have been trained to pool the last of them."""
        one, other = (self._encode(prompt, text)[::-1] for text in ("1", "2"))
        shared = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        return one[:shared][::-1]

    def _prompt_tokens(self, prompt: str) -> int:
        """As sentence-transformers counts them."""
        if self._settings.chat is not None:
            return 0
        ids = self._encode(prompt, "")
        return len(ids) - (not self._prompter.need_tokenizer("text").special_ids.isdisjoint(ids[-1:]))

    def _too_long(self, amount: str) -> ArgumentError:
        cure = self._prompter.context_cure if self._limit != self._settings.max_tokens else ""
        return ArgumentError(
            f"The text has {amount}, and this model embeds up to {self._limit}. Split it, or set truncate to embed "
            f"its start{cure}.",
            code=CONTEXT_LENGTH_EXCEEDED,
        )
