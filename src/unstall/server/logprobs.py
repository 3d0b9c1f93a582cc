"""Log-probabilities in OpenAI's two layouts."""

import codecs
from typing import Any

from unstall.core.results import TokenLogprobs
from unstall.text import Tokenizer

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
_FLOOR = -9999.0


def chat_logprobs(tokenizer: Tokenizer, entries: list[TokenLogprobs]) -> dict[str, Any]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        data = None if token in tokenizer.special_ids else list(tokenizer.token_bytes(token))
        return {"token": _label(tokenizer, token), "logprob": _finite(logprob), "bytes": data}

    content = [
        describe(entry.token_id, entry.logprob) | {"top_logprobs": [describe(*pair) for pair in entry.top.items()]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """For one choice of /v1/completions, whose offsets count characters from the start of that choice's text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add_prompt(self, text: str, first_token: int, entries: list[TokenLogprobs]) -> None:
        """Nothing comes before the first token, so it has no log-probability."""
        for token, entry in ((first_token, None), *((entry.token_id, entry) for entry in entries)):
            self._add_row(token, entry)
            piece = self._decoder.decode(self._tokenizer.token_bytes(token))
            # The tokenizer may have added a start token or a leading space, which are not in the text.
            found = [form for form in (piece, piece.removeprefix(" ")) if text.startswith(form, self._offset)]
            missing = "" if token in self._tokenizer.special_ids else piece
            self._offset = min(self._offset + len(found[0] if found else missing), len(text))
        self._offset = len(text)

    def add(self, entries: list[TokenLogprobs]) -> None:
        for entry in entries:
            self._add_row(entry.token_id, entry)
            if entry.token_id not in self._tokenizer.special_ids:
                self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(entry.token_id)))

    def take(self) -> dict[str, Any]:
        """What has been added since the last time."""
        rows, self._rows = self._rows, []
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[index] for row in rows] for index, name in enumerate(columns)}

    def _add_row(self, token: int, entry: TokenLogprobs | None) -> None:
        top: dict[str, float] = {}
        if entry:
            for other, logprob in (*entry.top.items(), (token, entry.logprob)):  # OpenAI always lists the chosen one
                top.setdefault(_label(self._tokenizer, other), _finite(logprob))
        logprob_or_none = _finite(entry.logprob) if entry else None
        self._rows.append((_label(self._tokenizer, token), logprob_or_none, top or None, self._offset))


def _label(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR
