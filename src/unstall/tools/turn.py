"""One model's way of writing a turn, and what follows from it for one request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from unstall.core.errors import ArgumentError, UnstallError, warn
from unstall.core.frozen import frozen
from unstall.text.messages import Message, normalise_messages
from unstall.text.tokenizer import Tokenizer
from unstall.tools import history
from unstall.tools.budget import ReasoningBudget
from unstall.tools.definitions import Tool, ToolUse
from unstall.tools.format import Format, KeyedArguments
from unstall.tools.grammar import turn_grammar
from unstall.tools.marks import Marks
from unstall.tools.offer import Offer, Place, starting_place
from unstall.tools.parser import ReplyParser, SplittingParser
from unstall.tools.plain_schemas import plain_parameters
from unstall.tools.probe import probe
from unstall.tools.schemas import parameters_of
from unstall.tools.splitter import Splitter

_LONGEST_MARKERS = 64  # in tokens: as much of a prompt's end as can show where it leaves the model


@frozen
class Turn:
    """The reply to one prompt, before it is written."""

    tokenizer: Tokenizer
    prompt_ids: Sequence[int]
    grammar: str | None
    end_tokens: frozenset[int]
    marks: Marks | None = None  # with the offer, unless the reply is all text
    offer: Offer | None = None
    is_answer: bool = False
    splits_reasoning: bool = False

    def parser(self, stop: Sequence[str] = ()) -> ReplyParser:
        if self.offer is None or self.marks is None:
            return ReplyParser(self.tokenizer, self.prompt_ids, stop)
        splitter = Splitter(self.offer, self.is_answer, self.splits_reasoning, self._is_new_id)
        return SplittingParser(self.tokenizer, self.prompt_ids, stop, self.marks, splitter)

    def budget(self, max_reasoning_tokens: int) -> ReasoningBudget:
        return ReasoningBudget(max_reasoning_tokens, self._closer_ids(), self.tokenizer, self.parser)

    def _closer_ids(self) -> list[int]:
        if self.offer is None or self.offer.format.reasoning is None or self.marks is None:
            return []
        found, reasoning = self.offer.format, self.offer.format.reasoning
        closer = reasoning.before_closer + reasoning.closer
        if found.channels and self.grammar is None:
            closer += found.text_opener  # or nothing would keep the model from reasoning again
        return self.tokenizer.encode_continuation(self.marks.spell(closer))

    def _is_new_id(self, call_id: str) -> bool:
        return call_id not in self.tokenizer.decode(self.prompt_ids)


class TurnFormat:
    """Probes the template when it is first needed. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens

    @property
    def format(self) -> Format:
        return self._probed[0]

    @property
    def marks(self) -> Marks:
        return self._probed[1]

    @cached_property
    def has_channels(self) -> bool:
        """Their names are plain words, which would be left in a reply that was not split."""
        may_have = any("analysis" in source for source in self._tokenizer.templates.sources.values())
        return may_have and self.format.channels is not None  # other models are spared the probe

    def describe(self) -> str | None:
        """The format of calls, in a line. None for a model that takes no chat messages."""
        return self.format.describe(self.marks) if self._tokenizer.templates.sources else None

    def for_template(
        self, messages: Any, use: ToolUse, variables: Mapping[str, Any] | None = None
    ) -> tuple[Sequence[Mapping[str, Any]], dict[str, Any]]:
        """The messages and the variables to render. A chat that has nothing to do with `use` is left as it is."""
        variables = dict(variables or {})
        if use.tools and variables.get("tools"):
            raise ArgumentError("chat_template_kwargs has tools too. Pass them only as tools.", parameter="tools")
        chat = normalise_messages(messages)
        if not use.tools and (variables.get("tools") or not self._must_rewrite(chat, use)):
            return messages, variables
        chat = history.checked_history(chat)
        self._tokenizer.templates.source(with_tools=True)  # which says so if there is no template
        if self.format.problem:
            warn(
                f"The chat template of {self._tokenizer.templates.model_name} {self.format.problem}, so tools are "
                "explained in a system prompt instead. A model that was trained on tools will call them better."
            )
        elif use.tools:
            variables["tools"] = self._definitions(use.tools, variables)
        elif self.format.habits.arguments_without_tools is None:
            variables["tools"] = []
        return history.for_template(chat, use.tools, self.format), variables

    def turn(
        self,
        prompt_ids: Sequence[int],
        use: ToolUse,
        split_reasoning: bool,
        answer: str | None = None,
        is_prefilled: bool = False,
    ) -> Turn:
        """`answer` is a grammar for the text. `is_prefilled` says that the prompt ends inside the assistant's turn."""
        plain = Turn(self._tokenizer, prompt_ids, answer, self._end_tokens)
        if not use.tools and not (split_reasoning and (self.format.reasoning or self.format.text_opener)):
            return plain
        found, marks = self._probed
        start = starting_place(
            found, self._marked(prompt_ids[0 if is_prefilled else -_LONGEST_MARKERS :]), is_prefilled
        )
        if answer is not None and not split_reasoning and start is not Place.TEXT:
            start = Place.BODY
        schemas = {tool.name: tool.enforced for tool in use.tools if use.name in (None, tool.name)}
        if found.calls and isinstance(found.calls.arguments, KeyedArguments):
            for tool in use.tools:
                _report_unread(tool)
        offer = Offer(found, start, schemas, use.choice, use.parallel)
        grammar = turn_grammar(offer, marks.token_of, answer) if schemas or answer is not None else None
        end_tokens = found.end_tokens(self._end_tokens, marks)
        return Turn(self._tokenizer, prompt_ids, grammar, end_tokens, marks, offer, answer is not None, split_reasoning)

    def _must_rewrite(self, chat: Sequence[Message], use: ToolUse) -> bool:
        """Of a chat with no tools. A caller who says nothing of them may have written calls for this very template."""
        if use.is_stated:
            return history.has_calls(chat) or history.has_results(chat)
        if not history.has_calls(chat):
            return False
        return not history.has_only_arguments_of(self.format.habits.arguments_without_tools, chat)

    def _definitions(self, tools: Sequence[Tool], variables: Mapping[str, Any]) -> list[dict[str, Any]]:
        """As they were given, if the template can write them."""
        definitions = [tool.definition() for tool in tools]
        trial = {**variables, "tools": definitions, "continue_final_message": False}
        try:
            self._tokenizer.render_chat([{"role": "user", "content": "Hi"}], **trial)
        except UnstallError:
            return [replace(tool, parameters=plain_parameters(tool.parameters)).definition() for tool in tools]
        return definitions

    def _marked(self, ids: Sequence[int]) -> str:
        marks, spelling = self.marks.of_token, self._tokenizer.token_bytes
        return "".join(marks.get(token) or spelling(token).decode(errors="replace") for token in ids)

    @cached_property
    def _probed(self) -> tuple[Format, Marks]:
        tokenizer = self._tokenizer
        added = tokenizer.codec.added_ids | tokenizer.special_ids | self._end_tokens
        spellings = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in added}
        marks = Marks({spellings[token]: token for token in tokenizer.special_ids | self._end_tokens})
        known_texts = "\n".join([*tokenizer.templates.sources.values(), *spellings.values()])
        return probe(tokenizer.render_chat, marks, self._end_tokens, known_texts), marks


def _report_unread(tool: Tool) -> None:
    """Where arguments are written one by one, what a schema says of them all together is beyond the grammar."""
    if unread := ", ".join(parameters_of(tool.enforced, tool.enforced).unread):
        fault = f"The schema of {tool.name} has {unread} at its top, which cannot be enforced in this model's format"
        if tool.strict:
            raise ArgumentError(f"{fault}. Move it into a property, or turn strict off.", parameter="tools")
        warn(f"{fault}, so check it in the result.")
