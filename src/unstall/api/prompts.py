"""From a user's prompt and options to a `Generation` that is sure to fit."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unstall.api.answers import ANSWER_OPTIONS, Answer
from unstall.api.fitting import Context
from unstall.api.forcing import Forcing
from unstall.api.grammars import Grammars
from unstall.api.options import Options, resolve_options
from unstall.api.rules import BudgetRule, GrammarRule
from unstall.core import checks
from unstall.core.errors import ArgumentError, UnsupportedError, blaming
from unstall.core.frozen import frozen
from unstall.engine.sequence import Request, Rule
from unstall.ir.sampling import derive_key
from unstall.text import Tokenizer
from unstall.text.messages import normalise_messages
from unstall.tools import Tool, ToolUse, Turn, TurnFormat, read_tools

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_NEED_TOKENIZER = ("stop", "tools", "split_reasoning", "max_reasoning_tokens", *ANSWER_OPTIONS)


@frozen
class Generation:
    """One completion to make: what the engine is asked, and how its tokens are read back."""

    request: Request
    stop: tuple[str, ...]
    turn: Turn | None  # None without a tokenizer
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
        has_head: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.context = context
        self.context_cure = context_cure  # how to get a longer one
        self.end_tokens = end_tokens
        self.defaults = defaults
        self._has_head = has_head
        self._context = Context(context, context_cure)
        self.turn_format = TurnFormat(tokenizer, end_tokens) if tokenizer else None
        self._grammars = Grammars(tokenizer, vocabulary, end_tokens) if tokenizer else None

    def options(self, given: Mapping[str, Any], strict_schema: bool = False, must_fit: bool = True) -> Options:
        if must_fit and given.get("tools"):
            given = {**given, "tools": read_tools(given["tools"], check_fit=self._check_tools_fit)}
        options = resolve_options(given, self.defaults, self.vocabulary, strict_schema)
        for name in _NEED_TOKENIZER:
            if given.get(name):
                with blaming(name):
                    self.need_tokenizer("stop strings" if name == "stop" else name)
        return options

    def prepare(self, prompt: Prompt, options: Options, count: int = 1) -> list[Generation]:
        """Several of one prompt, each with its own random numbers. The first is the same whatever the count."""
        self._need_head()
        with blaming("prompt"):
            ids = self._ids(prompt, options, self._context)
            room = self.room_after(ids)
        if options.split_reasoning is None and _is_chat(prompt) and self.turn_format:
            options = replace(options, split_reasoning=self.turn_format.has_channels)
        turn = self._turn(ids, options, bool(options.split_reasoning))
        end_tokens = turn.end_tokens if turn else self.end_tokens
        seed = secrets.randbits(64) if options.seed is None else options.seed
        generations = []
        for index in range(count):
            request = Request(
                ids,
                min(options.max_new_tokens or room, room),
                options.sampling,
                derive_key(seed, index),
                frozenset() if options.ignore_eos else end_tokens,
                options.min_new_tokens,
                options.logit_bias,
                self._rule(turn, options) if turn else None,
                options.logprobs,
            )
            generations.append(Generation(request, options.stop, turn, options.answer))
        return generations

    def tokenize(self, prompt: Any, options: Options) -> list[int]:
        """The prompt's ids, whether or not they fit."""
        with blaming("prompt"):
            return self._ids(prompt, options, None)

    def room_after(self, ids: list[int], least: int = 1) -> int:
        return self._context.room_after(ids, least)

    def fitting_ids(self, name: str, ids: Any) -> list[int]:
        """Ids to be scored, which may fill the whole context."""
        self._need_head()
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

    def _need_head(self) -> None:
        if not self._has_head:
            raise no_head("This model")

    def _check_tools_fit(self, tools: Sequence[Tool]) -> None:
        tokenizer = self.need_tokenizer("tools")
        assert self.turn_format
        try:
            chat, variables = self.turn_format.for_template([{"role": "user", "content": ""}], ToolUse(tuple(tools)))
            text = tokenizer.render_chat(chat, **variables)
        except ArgumentError:
            return  # a malformed schema is better named when it is compiled
        self._context.check_text(text, tokenizer)

    def _ids(self, prompt: Any, options: Options, context: Context | None) -> list[int]:
        ids: Any
        if isinstance(prompt, str):
            tokenizer = self.need_tokenizer("text")
            if options.tool_use.tools:
                raise ArgumentError(
                    "tools are shown to the model by its chat template, so the prompt must be chat messages, such as "
                    "[{'role': 'user', 'content': 'Hello'}], and not text."
                )
            if context:
                context.check_text(prompt, tokenizer)
            ids = tokenizer.encode(prompt)
        elif _is_chat(prompt):
            if context:
                context.check_start_of_chat(prompt, lambda start: self._chat_ids(start, options, context))
            ids = self._chat_ids(prompt, options, context)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str):
            raise ArgumentError("The prompt is a list of texts. Pass one text, or give the list to generate_batch.")
        elif isinstance(prompt, Mapping | bytes) or not hasattr(prompt, "__iter__"):
            raise checks.refuse("A prompt", prompt, "text, a list of token ids or a list of chat messages")
        else:
            ids = context.bounded_ids(prompt) if context else prompt
        return checks.token_ids("The prompt", ids, self.vocabulary)

    def _chat_ids(self, chat: Sequence[Any], options: Options, context: Context | None) -> list[int]:
        tokenizer = self.need_tokenizer("chat messages")
        assert self.turn_format
        chat = normalise_messages(chat)  # each step below would otherwise join a message's parts anew
        messages, variables = self.turn_format.for_template(chat, options.tool_use, options.chat_template_kwargs)
        if context:
            context.check_text(tokenizer.render_chat(messages, **variables), tokenizer)
        return tokenizer.encode_chat(messages, **variables)

    def _turn(self, ids: list[int], options: Options, split_reasoning: bool) -> Turn | None:
        if self.turn_format is None:
            return None
        answer = options.answer.grammar if options.answer else None
        is_prefilled = bool((options.chat_template_kwargs or {}).get("continue_final_message"))
        return self.turn_format.turn(ids, options.tool_use, split_reasoning, answer, is_prefilled)

    def _rule(self, turn: Turn, options: Options) -> Rule | None:
        """A new one for each sequence."""
        rule = self._grammar_rule(turn, options)
        # An answer that is not split from reasoning binds from the first token, and leaves none to limit.
        if options.max_reasoning_tokens is None or (options.answer and not options.split_reasoning):
            return rule
        ids = list(turn.prompt_ids)
        splitting = turn if options.split_reasoning else self._turn(ids, options, split_reasoning=True)
        assert splitting
        if not (splitting.offer and splitting.offer.format.reasoning):
            return rule  # the model does not reason
        return BudgetRule(splitting.budget(options.max_reasoning_tokens), len(ids), self.vocabulary, rule)

    def _grammar_rule(self, turn: Turn, options: Options) -> Rule | None:
        if turn.grammar is None:
            return None
        name = options.answer.option if options.answer and not options.tool_use.tools else "tools"
        assert self._grammars
        with blaming(name):
            matcher = self._grammars.matcher(name, turn.grammar, turn.end_tokens)
        # Forcing would change the tokens that json_schema has always given.
        forcing = None if name == "json_schema" else Forcing(turn.tokenizer, self.vocabulary, _banned(options))
        return GrammarRule(name, matcher, len(turn.prompt_ids), turn.end_tokens, forcing)


def no_head(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is an embedding model, with no head for generating text. Use embed on a model from unstall.load, or "
        "/v1/embeddings."
    )


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _banned(options: Options) -> frozenset[int]:
    bias = options.logit_bias
    return frozenset(bias.token_ids[np.isneginf(bias.values)].tolist() if bias else ())
