"""Log-probabilities in OpenAI's two layouts. They are iterators, which `json_parts` writes a token at a time."""

import codecs
from collections.abc import Iterator
from itertools import chain
from typing import Any

from unstall.core.results import TokenLogprobs
from unstall.text import Tokenizer

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
_FLOOR = -9999.0


def chat_logprobs(tokenizer: Tokenizer, entries: list[TokenLogprobs]) -> dict[str, Any]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        data = None if token in tokenizer.special_ids else list(tokenizer.token_bytes(token))
        return {"token": token_label(tokenizer, token), "logprob": _finite(logprob), "bytes": data}

    content = (
        describe(entry.token_id, entry.logprob) | {"top_logprobs": [describe(*pair) for pair in entry.top_items()]}
        for entry in entries
    )
    return {"content": content, "refusal": None}


class TextLogprobs:
    """For one choice of /v1/completions, whose offsets count characters from the start of that choice's text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of(self, entries: list[TokenLogprobs]) -> dict[str, Iterator[Any]]:
        return self._columns(entries, self._offsets(entries))

    def with_prompt(
        self, text: str, first_token: int, prompt_entries: list[TokenLogprobs], entries: list[TokenLogprobs]
    ) -> dict[str, Iterator[Any]]:
        """Nothing comes before the first token, so it has no log-probability."""
        prompt = chain([first_token], (entry.token_id for entry in prompt_entries))
        offsets = chain(self._prompt_offsets(text, prompt), self._offsets(entries))
        columns = self._columns(prompt_entries + entries, offsets)
        first_row = {"tokens": token_label(self._tokenizer, first_token), "token_logprobs": None, "top_logprobs": None}
        return columns | {name: chain([value], columns[name]) for name, value in first_row.items()}

    def _columns(self, entries: list[TokenLogprobs], offsets: Iterator[int]) -> dict[str, Iterator[Any]]:
        return {
            "tokens": (token_label(self._tokenizer, entry.token_id) for entry in entries),
            "token_logprobs": (_finite(entry.logprob) for entry in entries),
            "top_logprobs": map(self._top, entries),
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top_items(), (entry.token_id, entry.logprob)):  # OpenAI lists the chosen one too
            top.setdefault(token_label(self._tokenizer, token), _finite(logprob))
        return top

    def _prompt_offsets(self, text: str, tokens: Iterator[int]) -> Iterator[int]:
        for token in tokens:
            yield self._offset
            piece = self._decoder.decode(self._tokenizer.token_bytes(token))
            # The tokenizer may have added a start token or a leading space, which are not in the text.
            found = [form for form in (piece, piece.removeprefix(" ")) if text.startswith(form, self._offset)]
            missing = "" if token in self._tokenizer.special_ids else piece
            self._offset = min(self._offset + len(found[0] if found else missing), len(text))
        self._offset = len(text)

    def _offsets(self, entries: list[TokenLogprobs]) -> Iterator[int]:
        for entry in entries:
            yield self._offset
            if entry.token_id not in self._tokenizer.special_ids:
                self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(entry.token_id)))


def token_label(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR
