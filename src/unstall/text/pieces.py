"""Vocabularies that come only as a SentencePiece model."""

from collections.abc import Iterator, Mapping

import sentencepiece
import tokenizers

from unstall.text.markers import Markers
from unstall.text.pipeline import merges_of

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # kinds of piece
_BPE = 2


class PieceModel:
    """The library checks and runs the model, but does not tell these few facts, so they are read from its bytes."""

    def __init__(self, content: bytes) -> None:
        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.LoadFromSerializedProto(content)
        self.pieces: list[str] = self.processor.IdToPiece(list(range(len(self.processor))))
        fields = list(_fields(content))
        self.kinds = [dict(_fields(piece)).get(3) for number, piece in fields if number == 1]
        trainer, normaliser = (dict(_fields(dict(fields).get(number, b""))) for number in (2, 3))
        self.is_bpe = trainer.get(3) == bytes([_BPE])
        self.pads_with_space = normaliser.get(3) != b"\0"

    def named(self) -> dict[str, str]:
        model = self.processor
        ids = {"unk": model.unk_id(), "bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
        return {f"{role}_token": self.pieces[index] for role, index in ids.items() if index >= 0}

    def markers(self, user_defined: bool) -> dict[int, tokenizers.AddedToken]:
        """The pieces that text can spell out whole."""
        wanted = {bytes([kind]) for kind in (_UNKNOWN, _CONTROL, *[_USER_DEFINED] * user_defined)}
        return {
            index: tokenizers.AddedToken(self.pieces[index], normalized=False, special=kind != bytes([_USER_DEFINED]))
            for index, kind in enumerate(self.kinds)
            if kind in wanted
        }

    def as_pipeline(self) -> tokenizers.Tokenizer:
        """As transformers' Llama class reads it: any two pieces merge, in the order of the result's id."""
        ids = {piece: index for index, piece in enumerate(self.pieces)}
        merges = merges_of(self.pieces)
        unknown = self.pieces[self.processor.unk_id()]
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True))


class PieceCodec:
    """Splits the text at added tokens, and gives what lies between to SentencePiece itself."""

    def __init__(self, model: PieceModel, added: Mapping[int, tokenizers.AddedToken]) -> None:
        self._model, self._added = model, added
        self._ids = {token.content: index for index, token in added.items()}
        self._markers = Markers(self._ids)
        self.added_ids = frozenset(added)
        self.size = max(len(model.pieces), max(added) + 1)
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.pads_with_space = model.pads_with_space

    def encode(self, text: str) -> list[int]:
        parts = self._markers.split(text)
        markers = [self._ids[marker] for marker in parts[1::2]]
        ids = []
        for index, part in enumerate(parts[::2]):
            if index and self._added[markers[index - 1]].rstrip:
                part = part.lstrip()
            if index < len(markers) and self._added[markers[index]].lstrip:
                part = part.rstrip()
            ids += self.encode_plain(part) + markers[index : index + 1]
        return ids

    def encode_plain(self, text: str) -> list[int]:
        return self._model.processor.EncodeAsIds(text)

    def token_id(self, token: str) -> int | None:
        if token in self._ids:
            return self._ids[token]
        index = self._model.processor.PieceToId(token)
        return index if self._model.pieces[index] == token else None

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self._added:
            return self._added[token_id].content.encode()
        if token_id >= len(self._model.pieces):
            return b""
        piece = self._model.pieces[token_id]
        return bytes.fromhex(piece[3:5]) if self._model.processor.IsByte(token_id) else piece.replace("▁", " ").encode()


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the raw bytes of each field of a protocol buffer."""
    position = 0
    while position < len(message):
        tag, start = _varint(message, position)
        if tag & 7 == 0:
            position = _varint(message, start)[1]
        elif tag & 7 == 2:
            length, start = _varint(message, start)
            position = start + length
        else:
            position = start + (4 if tag & 7 == 5 else 8)
        yield tag >> 3, message[start:position]


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while message[position] & 0x80:
        value |= (message[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return value | message[position] << shift, position + 1
