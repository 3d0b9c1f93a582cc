"""What a generation returns."""

import struct
from collections.abc import Iterable
from dataclasses import field
from itertools import starmap
from typing import Any, Literal

from unstall.core.frozen import frozen
from unstall.core.tool_call import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]

_TOP_ENTRY = struct.Struct("if")  # a token id and its log-probability, which back ends work out in float32


@frozen
class Timings:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were reused and not computed
    new_tokens: int
    first_token_seconds: float  # time spent queued included
    total_seconds: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def prefill_tokens_per_second(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.first_token_seconds if self.first_token_seconds else 0.0

    @property
    def decode_tokens_per_second(self) -> float:
        """Over the tokens after the first, which the prefill yields."""
        seconds = self.total_seconds - self.first_token_seconds
        return (self.new_tokens - 1) / seconds if seconds > 0 else 0.0

    def __str__(self) -> str:
        cached = f" ({self.cached_tokens} cached)" if self.cached_tokens else ""
        drafts = f"; {self.accepted_tokens} of {self.drafted_tokens} drafts accepted" if self.drafted_tokens else ""
        rate = f" at {self.decode_tokens_per_second:,.1f}/s" if self.new_tokens > 1 else ""
        return (
            f"{self.prompt_tokens} prompt tokens{cached} at {self.prefill_tokens_per_second:,.0f}/s; "
            f"{self.new_tokens} new{rate}{drafts}"
        )


@frozen
class TokenLogprobs:
    """Log-probabilities under the model's own distribution, before any bias, penalty or temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # by token id, likeliest first

    @classmethod
    def packed(cls, token_id: int, logprob: float, top: dict[int, float]) -> "TokenLogprobs":
        """Holds `top` as bytes until it is first read, in a tenth of a dict's memory."""
        entry = object.__new__(cls)
        object.__setattr__(entry, "token_id", token_id)
        object.__setattr__(entry, "logprob", logprob)
        object.__setattr__(entry, "_packed_top", b"".join(starmap(_TOP_ENTRY.pack, top.items())))
        return entry

    def top_items(self) -> Iterable[tuple[int, float]]:
        """`top.items()`, without making a dict to keep."""
        held = vars(self)
        return held["top"].items() if "top" in held else _TOP_ENTRY.iter_unpack(held["_packed_top"])


class _UnpackedWhenRead:
    """Stands in for `top` in an entry that has none of its own yet."""

    def __get__(self, entry: TokenLogprobs | None, owner: type) -> Any:
        return self if entry is None else vars(entry).setdefault("top", dict(entry.top_items()))


# Not in the class's body, where `dataclass` would take it for a default.
TokenLogprobs.top = _UnpackedWhenRead()  # type: ignore[assignment]


@frozen
class Completion:
    text: str  # without the end token or the stop string
    token_ids: list[int]  # the new ones, up to and including the one that ended the text
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs] | None
    timings: Timings
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None  # None unless there is some, and it was split from the text
    parsed: Any = None  # an instance of the pydantic model given as `json_schema`, if the JSON is whole
    message: dict[str, Any] = field(default_factory=dict)  # the assistant's turn, to append to a chat


@frozen
class Chunk:
    """A piece of a stream. Text may trail its tokens, while it could still be part of a character or a stop string."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None  # on the last chunk only, as are the timings
    timings: Timings | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each comes once, and whole
