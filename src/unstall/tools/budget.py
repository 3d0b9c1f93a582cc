"""`max_reasoning_tokens`: when the reasoning must be closed, and with which tokens."""

from collections.abc import Callable, Sequence

from unstall.text.tokenizer import Tokenizer
from unstall.tools.parser import ReplyParser

_LONGEST_OPENER = 64  # in tokens, with the white space before it


class ReasoningBudget:
    """For one sequence. Tokens that it has been shown may be taken back, as a draft's are."""

    def __init__(
        self, limit: int, closer: Sequence[int], tokenizer: Tokenizer, new_parser: Callable[[], ReplyParser]
    ) -> None:
        self._limit, self._closer, self._tokenizer, self._new_parser = limit, list(closer), tokenizer, new_parser
        self._parser = new_parser()
        self._read: list[int] = []

    def due(self, new_tokens: Sequence[int]) -> list[int]:
        """The tokens that must follow these of the reply: none, while the model is free."""
        # Reasoning opens a turn, so only this stretch of the reply can reach the limit.
        if not self._closer or not 0 <= len(new_tokens) - self._limit <= _LONGEST_OPENER + len(self._closer):
            return []
        if list(new_tokens[: len(self._read)]) != self._read:
            self._parser, self._read = self._new_parser(), []
        while not self._is_spent() and len(self._read) < len(new_tokens):
            self._read.append(new_tokens[len(self._read)])
            self._parser.push(self._read[-1])
        return self._closer[len(new_tokens) - len(self._read) :] if self._is_spent() else []

    def _is_spent(self) -> bool:
        """A character that has been begun is finished first."""
        if not self._parser.in_reasoning or self._parser.reasoning_tokens < self._limit:
            return False
        end = b"".join(map(self._tokenizer.token_bytes, self._read[-4:]))
        return not end.decode(errors="replace").endswith("\ufffd") or "\ufffd".encode() == end[-3:]
