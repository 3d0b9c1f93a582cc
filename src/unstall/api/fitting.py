"""Refuses a prompt that cannot fit, after work that grows with the context and not with the prompt."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from operator import length_hint
from typing import Any

from unstall.core.errors import CONTEXT_LENGTH_EXCEEDED, ArgumentError, UnstallError
from unstall.core.frozen import frozen
from unstall.text import Tokenizer

_FEW_ITEMS = 1024  # messages, and the calls in them
_PIECE_CHARACTERS = 16 * 1024
# Far more than the tokens that cutting a text in two can add, by splitting a word or a special token's spelling.
_TOKENS_PER_CUT = 32


@frozen
class Context:
    tokens: int
    cure: str  # how to get a longer one

    def room_after(self, ids: Sized, least: int = 1) -> int:
        """How many tokens are left. Nothing is ever cut to make room."""
        if not len(ids):
            raise ArgumentError("The prompt is empty. Give at least one token to continue from.")
        if len(ids) + least > self.tokens:
            raise self.overflow(f"{len(ids)} tokens")
        return self.tokens - len(ids)

    def check_text(self, text: str, tokenizer: Tokenizer) -> None:
        """Count a long text's tokens a piece at a time, and stop as soon as there are too many."""
        if len(text) <= max(_PIECE_CHARACTERS, self.tokens // 4):  # a character is four tokens at most
            return
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS].encode(errors="ignore").decode()
            at_least += max(0, len(tokenizer.encode_continuation(piece)) - _TOKENS_PER_CUT)
            if at_least > self.tokens:
                raise self.overflow(f"{len(text)} characters, and more than {at_least} tokens")

    def check_start_of_chat(self, messages: Sequence[Any], encode: Callable[[Sequence[Any]], list[int]]) -> None:
        """Of very many messages and calls, try the first few, then twice as many, and stop once they do not fit."""
        count = _FEW_ITEMS
        while _start(messages, 2 * count) is not None:
            try:
                tokens = len(encode(_start(messages, count) or ()))
            except UnstallError as error:
                if error.code == CONTEXT_LENGTH_EXCEEDED:
                    raise
                return  # the whole chat gives the same error, unless it came from cutting the chat short
            if tokens > self.tokens:
                raise self.overflow(f"more than {tokens} tokens")
            count *= 2

    def bounded_ids(self, ids: Iterable[Any]) -> Iterable[Any]:
        """The same ids, unless there are too many. An iterator is read no further than it takes to tell."""
        if isinstance(ids, Iterator):
            ids = list(islice(ids, self.tokens + 1))
            if len(ids) > self.tokens:
                raise self.overflow(f"more than {self.tokens} tokens")
        elif (count := length_hint(ids)) > self.tokens:
            raise self.overflow(f"{count} tokens")
        return ids

    def overflow(self, amount: str) -> ArgumentError:
        return ArgumentError(
            f"The prompt has {amount}, which leaves no room in the context of {self.tokens} tokens. "
            f"Shorten it{self.cure}.",
            code=CONTEXT_LENGTH_EXCEEDED,
        )


def _start(messages: Sequence[Any], count: int) -> list[Any] | None:
    """The first `count` messages and calls, if there are that many."""
    for index, message in enumerate(messages):
        fields = message if isinstance(message, Mapping) else {}
        calls = fields.get("tool_calls")
        calls = calls if isinstance(calls, list | tuple) else ()
        if len(calls) > count:
            return [*messages[:index], {**fields, "tool_calls": calls[:count]}]
        count -= max(1, len(calls))
        if count <= 0:
            # A template may keep the reasoning of a last message that is the assistant's, and drop it from others.
            return list(messages[: index + (2 if fields.get("role") == "assistant" else 1)])
    return None
