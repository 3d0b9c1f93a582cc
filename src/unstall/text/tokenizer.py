"""`Tokenizer`: one face for every kind of vocabulary."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen
from unstall.text.chat import ChatTemplates
from unstall.text.messages import normalise_messages
from unstall.text.sanitising import Sanitiser, continuing


class Codec(Protocol):
    """One kind of vocabulary. It does not change once it is built."""

    size: int
    added_ids: frozenset[int]  # of the tokens that are found in a text whole, before it is split
    special_ids: frozenset[int]  # of those of them that are not shown
    pads_with_space: bool  # encoding puts a space before the text, which decoding must take away

    def encode(self, text: str) -> list[int]:
        """With no BOS or EOS added. A long text must not hold the GIL."""

    def encode_plain(self, text: str) -> list[int]:
        """As if there were no added tokens."""

    def token_id(self, token: str) -> int | None: ...

    def token_bytes(self, token_id: int) -> bytes:
        """What the token stands for in the middle of a text."""


@frozen
class Infilling:
    """Code Llama's: a prompt with a `gap` in it asks for what belongs there, with these ids before each part."""

    gap: str
    prefix: int
    suffix: int
    middle: int


@frozen
class Framing:
    """The ids that go round a plain prompt."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    infilling: Infilling | None = None


class Tokenizer:
    """Safe to share between threads. `named` maps roles such as `bos_token` to their text."""

    def __init__(self, codec: Codec, framing: Framing, named: Mapping[str, str], templates: ChatTemplates) -> None:
        self.codec, self.framing, self.templates = codec, framing, templates
        self._bytes: dict[int, bytes] = {}  # filled on demand: a whole table would slow start-up
        self.named = named
        self._sanitisers: dict[str, Sanitiser] = {}  # by template
        self.size = codec.size
        self.special_ids = codec.special_ids
        self.pads_with_space = codec.pads_with_space
        self.bos_id, self.eos_id = (
            codec.token_id(named[role]) if role in named else None for role in ("bos_token", "eos_token")
        )

    def encode(self, text: str) -> list[int]:
        """transformers' ids, except that a text which spells out its BOS does not get a second one."""
        ids, before = self._encode_round_gap(text), self.framing.before
        return [*(() if tuple(ids[: len(before)]) == before else before), *ids, *self.framing.after]

    def encode_bare(self, text: str) -> list[int]:
        """With no BOS or EOS added."""
        return self._encode(text)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> list[int]:
        """The template writes every special token itself, the BOS included."""
        if not template_kwargs.pop("sanitize_control_tokens", self.templates.sanitises):
            return self._encode(self.render_chat(messages, **template_kwargs))
        sanitiser = self._sanitiser(self.templates.source(template_kwargs.get("tools") is not None))
        prompt = self.render_chat(sanitiser.bracket(normalise_messages(messages)), **sanitiser.bracket(template_kwargs))
        return sanitiser.encode(prompt, self._encode, self.codec.encode_plain)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> str:
        return self.templates.render(messages, {**self.named, **template_kwargs})

    def encode_continuation(self, text: str) -> list[int]:
        """For text in the middle of a sequence: with no BOS, and no space put before it."""
        return continuing(self._encode, text) if self.pads_with_space else self._encode(text)

    def with_space(self, token_id: int) -> int | None:
        """The token for the same word after a space, if it is a word and there is one."""
        word = self.token_bytes(token_id).decode(errors="replace")
        spaced = self.encode_continuation(" " + word) if word.isalpha() else []
        return spaced[0] if len(spaced) == 1 else None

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

    def _sanitiser(self, source: str) -> Sanitiser:
        """Control tokens are the special ones, and the added ones that the checkpoint lists or its template writes."""
        from unstall.text.sandbox import literal_texts

        if source not in self._sanitisers:
            added = {token: self.token_bytes(token).decode(errors="replace") for token in self.codec.added_ids}
            listed = self.templates.control_tokens
            if listed is None:
                written = "\0".join(literal_texts(source))
                listed = tuple(text for text in added.values() if text in written and not text.isspace())
            control = {added[token] for token in self.special_ids} | set(listed).intersection(added.values())
            self._sanitisers[source] = Sanitiser(control)
        return self._sanitisers[source]

    def _encode_round_gap(self, text: str) -> list[int]:
        infilling = self.framing.infilling
        if infilling is None or not isinstance(text, str) or infilling.gap not in text:
            return self._encode(text)
        prefix, _, suffix = text.partition(infilling.gap)
        if infilling.gap in suffix:
            raise ArgumentError(f"The prompt has {infilling.gap} more than once. The model fills one gap at a time.")
        if not suffix:
            return self._encode(prefix)
        before, after = self._encode(" " + prefix), self._encode(suffix)
        return [infilling.prefix, *before, infilling.suffix, *after, infilling.middle]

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
