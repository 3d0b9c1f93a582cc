"""From a user's prompt and options to a `Generation` that is sure to fit."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.api.answers import Answer
from unstall.api.fitting import Context
from unstall.api.forcing import Forcing
from unstall.api.grammars import Grammars
from unstall.api.options import Options, resolve_options
from unstall.api.rules import GrammarRule
from unstall.core import checks
from unstall.core.errors import ArgumentError, blaming
from unstall.engine.sequence import Request, Rule
from unstall.ir.sampling import derive_key
from unstall.text import Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Generation:
    """One completion to make: what the engine is asked, and how its tokens are read back."""

    request: Request
    stop: tuple[str, ...]
    tokenizer: Tokenizer | None
    answer: Answer | None


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocabulary: int,
        context: int,
        context_cure: str,
        end_tokens: frozenset[int],
        defaults: Mapping[str, Any],
    ) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.context = context
        self.context_cure = context_cure  # how to get a longer one
        self.end_tokens = end_tokens
        self.defaults = defaults
        self._context = Context(context, context_cure)
        self._grammars = Grammars(tokenizer, vocabulary, end_tokens) if tokenizer else None

    def options(self, given: Mapping[str, Any], strict_schema: bool = False) -> Options:
        options = resolve_options(given, self.defaults, self.vocabulary, strict_schema)
        if given.get("stop"):
            with blaming("stop"):
                self.need_tokenizer("stop strings")
        return options

    def prepare(self, prompt: Prompt, options: Options, count: int = 1) -> list[Generation]:
        """Several of one prompt, each with its own random numbers. The first is the same whatever the count."""
        with blaming("prompt"):
            ids = self._ids(prompt, options, self._context)
            room = self.room_after(ids)
        seed = secrets.randbits(64) if options.seed is None else options.seed
        generations = []
        for index in range(count):
            request = Request(
                ids,
                min(options.max_new_tokens or room, room),
                options.sampling,
                derive_key(seed, index),
                frozenset() if options.ignore_eos else self.end_tokens,
                options.min_new_tokens,
                options.logit_bias,
                self._rule(options, len(ids)),
                options.logprobs,
            )
            generations.append(Generation(request, options.stop, self.tokenizer, options.answer))
        return generations

    def tokenize(self, prompt: Any, options: Options) -> list[int]:
        """The prompt's ids, whether or not they fit."""
        with blaming("prompt"):
            return self._ids(prompt, options, None)

    def room_after(self, ids: list[int], least: int = 1) -> int:
        return self._context.room_after(ids, least)

    def fitting_ids(self, name: str, ids: Any) -> list[int]:
        """Ids to be scored, which may fill the whole context."""
        ids = checks.token_ids(name, self._context.bounded_ids(ids), self.vocabulary)
        self.room_after(ids, least=0)
        return ids

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ArgumentError(
                f"This checkpoint has no tokenizer, so it cannot handle {what}. Use token ids, or load it with "
                "tokenizer= set to a hub name or folder."
            )
        return self.tokenizer

    def _ids(self, prompt: Any, options: Options, context: Context | None) -> list[int]:
        ids: Any
        if isinstance(prompt, str):
            tokenizer = self.need_tokenizer("text")
            if context:
                context.check_text(prompt, tokenizer)
            ids = tokenizer.encode(prompt)
        elif _is_chat(prompt):
            tokenizer, variables = self.need_tokenizer("chat messages"), options.chat_template_kwargs or {}
            if context:
                context.check_start_of_chat(prompt, lambda start: tokenizer.encode_chat(start, **variables))
                context.check_text(tokenizer.render_chat(prompt, **variables), tokenizer)
            ids = tokenizer.encode_chat(prompt, **variables)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str):
            raise ArgumentError("The prompt is a list of texts. Pass one text, or give the list to generate_batch.")
        elif isinstance(prompt, Mapping | bytes) or not hasattr(prompt, "__iter__"):
            raise checks.refuse("A prompt", prompt, "text, a list of token ids or a list of chat messages")
        else:
            ids = context.bounded_ids(prompt) if context else prompt
        return checks.token_ids("The prompt", ids, self.vocabulary)

    def _rule(self, options: Options, prompt_length: int) -> Rule | None:
        if options.answer is None:
            return None
        name = options.answer.option
        with blaming(name):
            tokenizer = self.need_tokenizer(name)
            assert self._grammars
            matcher = self._grammars.matcher(name, options.answer.grammar, self.end_tokens)
        # Forcing would change the tokens that json_schema has always given.
        forcing = None if name == "json_schema" else Forcing(tokenizer, self.vocabulary, _banned(options))
        return GrammarRule(name, matcher, prompt_length, self.end_tokens, forcing)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _banned(options: Options) -> frozenset[int]:
    bias = options.logit_bias
    return frozenset(bias.token_ids[np.isneginf(bias.values)].tolist() if bias else ())
