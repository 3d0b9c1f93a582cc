"""A transformers tokenizer that leaves everything to SentencePiece, as the code that came with such files did."""

from itertools import groupby
from typing import Any

from transformers import SentencePieceBackend


class PieceTokenizer(SentencePieceBackend):
    def __init__(self, add_bos_token: bool = False, add_eos_token: bool = False, **keywords: Any) -> None:
        pattern = "_".join(["bos"] * add_bos_token + ["eos"] * add_eos_token) or "none"
        super().__init__(**{**keywords, "special_tokens_pattern": pattern, "legacy": True})

    def _convert_id_to_token(self, index: int) -> str:
        """A model may have more rows than the vocabulary has pieces."""
        return str(self.sp_model.IdToPiece(index)) if 0 <= index < self.vocab_size else ""

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """Keeps the spaces and line ends round the text, which code needs and the base class strips."""
        added = self.added_tokens_encoder
        runs = groupby(filter(None, tokens), added.__contains__)
        return "".join("".join(run) if whole else self.sp_model.DecodePieces(list(run)) for whole, run in runs)
