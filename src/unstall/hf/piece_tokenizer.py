"""A transformers tokenizer that leaves everything to SentencePiece, as the code that came with such files did."""

from itertools import groupby
from typing import Any

from unstall.hf.versions import sentencepiece_base, sentencepiece_keywords


class PieceTokenizer(sentencepiece_base()):  # type: ignore[misc]
    def __init__(self, add_bos_token: bool = False, add_eos_token: bool = False, **keywords: Any) -> None:
        super().__init__(**{**sentencepiece_keywords(add_bos_token, add_eos_token), **keywords, "legacy": True})

    def _convert_id_to_token(self, index: int) -> str:
        """A model may have more rows than the vocabulary has pieces."""
        return str(self.sp_model.IdToPiece(index)) if 0 <= index < self.vocab_size else ""

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """Keeps the spaces and line ends round the text, which code needs and the base class strips."""
        added = self.added_tokens_encoder
        runs = groupby(filter(None, tokens), added.__contains__)
        return "".join("".join(run) if whole else self.sp_model.DecodePieces(list(run)) for whole, run in runs)
