"""From a user's prompt and options to a `Request` that is sure to fit."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unstall.api.options import Options, resolve_options
from unstall.api.schema import SchemaRule, Schemas
from unstall.core import checks
from unstall.core.errors import CONTEXT_LENGTH_EXCEEDED, ArgumentError, blaming
from unstall.engine.sequence import Request
from unstall.ir.sampling import derive_key
from unstall.text import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

# Text is refused before it is tokenized when even tokens of this many characters could not bring it into the context.
MAX_CHARACTERS_PER_TOKEN = 128


@dataclass(frozen=True)
class Generation:
    """One completion to make: what the engine is asked, and how its tokens are read back."""

    request: Request
    stop: tuple[str, ...]
    tokenizer: Tokenizer | None


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer | None
    vocabulary: int
    context: int
    context_cure: str  # how to get a longer one
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any]
    schemas: Schemas = field(default_factory=Schemas)

    def options(self, given: Mapping[str, Any], strict_schema: bool = False) -> Options:
        """With `strict_schema`, a keyword of `json_schema` that cannot be enforced is an error, not a warning."""
        options = replace(resolve_options(given, self.defaults, self.vocabulary), strict_schema=strict_schema)
        if options.stop:
            with blaming("stop"):
                self.need_tokenizer("stop strings")
        return options

    def prepare(self, prompt: Prompt, options: Options, count: int = 1) -> list[Generation]:
        """Several of one prompt, each with its own random numbers. The first is the same whatever the count."""
        with blaming("prompt"):
            _check_characters(prompt, self.context)
            ids = self.tokenize(prompt, options)
            room = self.room_after(ids)
        seed = secrets.randbits(64) if options.seed is None else options.seed
        with blaming("json_schema"):
            rule = self._rule(options, len(ids))
        first = Request(
            ids,
            min(options.max_new_tokens or room, room),
            options.sampling,
            derive_key(seed, 0),
            frozenset() if options.ignore_eos else self.end_tokens,
            options.min_new_tokens,
            options.logit_bias,
            rule,
            options.logprobs,
        )
        others = (replace(first, key=derive_key(seed, n), rule=rule and rule.copy()) for n in range(1, count))
        return [Generation(request, options.stop, self.tokenizer) for request in (first, *others)]

    @blaming("prompt")
    def tokenize(self, prompt: Any, options: Options) -> list[int]:
        ids: Any
        if isinstance(prompt, str):
            ids = self.need_tokenizer("text").encode(prompt)
        elif _is_chat(prompt):
            ids = self.need_tokenizer("chat messages").encode_chat(prompt, **(options.chat_template_kwargs or {}))
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str):
            raise ArgumentError("The prompt is a list of texts. Pass one text, or give the list to generate_batch.")
        elif isinstance(prompt, Mapping | bytes) or not hasattr(prompt, "__iter__"):
            raise checks.refuse("A prompt", prompt, "text, a list of token ids or a list of chat messages")
        else:
            ids = prompt
        return checks.token_ids("The prompt", ids, self.vocabulary)

    def room_after(self, ids: list[int], least: int = 1) -> int:
        """How many tokens the context has left. Nothing is ever cut to make room."""
        if not ids:
            raise ArgumentError("The prompt is empty. Give at least one token to continue from.")
        if len(ids) + least > self.context:
            raise ArgumentError(
                f"The prompt has {len(ids)} tokens, which leaves no room in the context of {self.context} tokens. "
                f"Shorten it{self.context_cure}.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        return self.context - len(ids)

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ArgumentError(
                f"This checkpoint has no tokenizer, so it cannot handle {what}. Use token ids, or load it with "
                "tokenizer= set to a hub name or folder."
            )
        return self.tokenizer

    def _rule(self, options: Options, prompt_length: int) -> SchemaRule | None:
        if options.json_schema is None:
            return None
        tokenizer = self.need_tokenizer("json_schema")
        return self.schemas.rule(options.json_schema, tokenizer, self.vocabulary, self.end_tokens, prompt_length)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _check_characters(prompt: Any, context: int) -> None:
    texts = [message.get("content") for message in prompt if isinstance(message, Mapping)] if _is_chat(prompt) else []
    characters = sum(len(text) for text in (prompt, *texts) if isinstance(text, str))
    if characters > MAX_CHARACTERS_PER_TOKEN * context:
        raise ArgumentError(
            f"The prompt has {characters} characters, far past the context of {context} tokens. Shorten it.",
            code=CONTEXT_LENGTH_EXCEEDED,
        )
