"""`Tokenizer`: one face for every kind of vocabulary."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from unstall.core.errors import ArgumentError
from unstall.text.chat import ChatTemplates


class Codec(Protocol):
    """One kind of vocabulary. It does not change once it is built."""

    size: int
    special_ids: frozenset[int]
    pads_with_space: bool  # encoding puts a space before the text, which decoding must take away

    def encode(self, text: str) -> list[int]:
        """With no BOS or EOS added."""

    def token_id(self, token: str) -> int | None: ...

    def token_bytes(self, token_id: int) -> bytes:
        """What the token stands for in the middle of a text."""


@dataclass(frozen=True)
class Framing:
    """The ids that go round a plain prompt."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class Tokenizer:
    """Safe to share between threads. `named` maps roles such as `bos_token` to their text."""

    def __init__(self, codec: Codec, framing: Framing, named: Mapping[str, str], templates: ChatTemplates) -> None:
        self.codec, self.framing, self.templates = codec, framing, templates
        self._bytes: dict[int, bytes] = {}  # filled on demand: a whole table would slow start-up
        self.named = named
        self.size = codec.size
        self.special_ids = codec.special_ids
        self.pads_with_space = codec.pads_with_space
        self.bos_id, self.eos_id = (
            codec.token_id(named[role]) if role in named else None for role in ("bos_token", "eos_token")
        )

    def encode(self, text: str) -> list[int]:
        """transformers' ids, except that a text which spells out its BOS does not get a second one."""
        ids, before = self._encode(text), self.framing.before
        return [*(() if tuple(ids[: len(before)]) == before else before), *ids, *self.framing.after]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> list[int]:
        """The template writes every special token itself, the BOS included."""
        return self._encode(self.templates.render(messages, {**self.named, **template_kwargs}))

    def decode(self, ids: Iterable[int]) -> str:
        content = b"".join(self.token_bytes(token) for token in map(int, ids) if token not in self.special_ids)
        return (content.removeprefix(b" ") if self.pads_with_space else content).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """A special token gives its text, and an id with no token gives nothing."""
        content = self._bytes.get(token_id)
        if content is None:
            if not 0 <= token_id < self.size:
                return b""
            content = self._bytes[token_id] = self.codec.token_bytes(int(token_id))
        return content

    def _encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise ArgumentError(f"Expected text, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(
                f"The text has a lone surrogate, {text[error.start]!a}, at character {error.start}, so it is not "
                "valid Unicode. Check the encoding that it was read with."
            ) from None
        return self.codec.encode(text)
