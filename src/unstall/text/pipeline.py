"""Vocabularies that the `tokenizers` library runs.

transformers 5 takes only the vocabulary from tokenizer.json when the checkpoint names one of its own classes, and
supplies the class's rules for splitting text. For SentencePiece's vocabularies the same rules are applied here, as old
files' own put a space after each special token. A byte-level file keeps its rule, which its model was trained with.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from unstall.core.errors import ArgumentError
from unstall.text.tokenizer import Framing

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_PIECE = 512  # that SentencePiece can learn
_MOST_MERGES = 2**21  # four times Gemma's
_QWEN_WORDS = {
    style: rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for style, letters in (("qwen2", r"\p{L}"), ("qwen3_5", r"\p{L}\p{M}"))
}
# Byte-level vocabularies spell a printable byte as itself, and the others in order from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FROM_LATIN_1 = {byte: letter for letter, byte in _TO_LATIN_1.items()}
# Only the library's calls for batches release the GIL. They also start its thread pool, which short texts are spared.
_LONG_TEXT = 2048


class PipelineCodec:
    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        pipeline.no_padding()
        pipeline.no_truncation()  # a prompt is never cut without notice
        self.pipeline, self._decoder = pipeline, pipeline.decoder
        self._added = pipeline.get_added_tokens_decoder()
        self._byte_level = _mentions(self._decoder, "ByteLevel")
        self._byte_pieces = _mentions(self._decoder, "ByteFallback")
        self.size = max(pipeline.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)
        self.added_ids = frozenset(self._added)
        self.special_ids = frozenset(index for index, token in self._added.items() if token.special)
        self.pads_with_space = any(self._following(piece) == " " + self._join([piece]) for piece in ("▁a", "a"))

    def encode(self, text: str) -> list[int]:
        try:
            if len(text) >= _LONG_TEXT:
                return self.pipeline.encode_batch_fast([text], add_special_tokens=False)[0].ids
            return self.pipeline.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library has no class of its own
            raise ArgumentError(f"The tokenizer cannot encode this text: {error}") from error

    def encode_plain(self, text: str) -> list[int]:
        normalizer, splitter = self.pipeline.normalizer, self.pipeline.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [token.id for word in words for token in self.pipeline.model.tokenize(word)]

    def token_id(self, token: str) -> int | None:
        return self.pipeline.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        added = self._added.get(token_id)
        piece = added.content if added else self.pipeline.id_to_token(token_id) or ""
        if not piece or (added and (added.special or self._byte_level)):
            return piece.encode()
        if self._byte_level:
            try:
                return piece.translate(_TO_LATIN_1).encode("latin-1")
            except UnicodeEncodeError:
                return piece.encode()
        if self._byte_pieces and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self._following(piece).encode()

    def framing(self) -> Framing:
        """What the file's post-processor adds, found by showing it one token."""
        probe = tokenizers.Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).encode("a")
        framed = self.pipeline.post_process(probe)
        middle = framed.special_tokens_mask.index(0)
        return Framing(tuple(framed.ids[:middle]), tuple(framed.ids[middle + 1 :]))

    def _join(self, pieces: list[str]) -> str:
        return " ".join(pieces) if self._decoder is None else self._decoder.decode(pieces)

    def _following(self, piece: str) -> str:
        """A decoder treats a text's first piece differently, so another goes before this one."""
        return self._join(["a", piece])[1:]


def merges_of(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """SentencePiece keeps no list of merges: any two pieces that make a third merge, in the order of `pieces`."""
    known = set(pieces)
    merges = (
        (piece[:cut], piece[cut:])
        for piece in pieces
        if len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    )
    if len(listed := list(islice(merges, _MOST_MERGES + 1))) > _MOST_MERGES:
        raise ValueError(f"its pieces make over {_MOST_MERGES:,} merges")
    return listed


def spelled_as_bytes(content: bytes) -> str:
    return content.decode("latin-1").translate(_FROM_LATIN_1)


def is_byte_level(pipeline: tokenizers.Tokenizer) -> bool:
    return _mentions(pipeline.decoder, "ByteLevel") or _mentions(pipeline.pre_tokenizer, "ByteLevel")


def adjust_byte_level_rules(pipeline: tokenizers.Tokenizer, style: str, settings: Mapping[str, Any]) -> None:
    """For a tokenizer.json, whose own rule for splitting stands."""
    if not _mentions(pipeline.pre_tokenizer, "ByteLevel"):
        apply_byte_level_rules(pipeline, style, settings)
    elif isinstance(pipeline.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        pipeline.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
    if style == "gptneox":
        pipeline.post_processor = None
    pipeline.decoder = decoders.ByteLevel()


def apply_byte_level_rules(pipeline: tokenizers.Tokenizer, style: str, settings: Mapping[str, Any]) -> None:
    """For files that have no rule of their own."""
    prefix_space = bool(settings.get("add_prefix_space"))
    pipeline.normalizer = None if style == "gpt2" else normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=style not in _QWEN_WORDS)
    if style in _QWEN_WORDS:
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS[style]), "isolated")
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, pipeline.pre_tokenizer])
    pipeline.decoder = decoders.ByteLevel()


def apply_metaspace_rules(pipeline: tokenizers.Tokenizer, style: str, settings: Mapping[str, Any]) -> None:
    prefix_space = style != "gemma" and settings.get("add_prefix_space") is not False
    after_special_tokens = style == "llama" and settings.get("legacy")
    scheme = "never" if not prefix_space else "always" if after_special_tokens else "first"
    pipeline.normalizer = None
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pipeline.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix_space else steps)
    pipeline.model.byte_fallback = True


def _mentions(component: Any, kind: str) -> bool:
    return component is not None and f'"{kind}"'.encode() in component.__getstate__()
