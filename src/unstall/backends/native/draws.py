"""A step's draws as the records of csrc/step.h, and their results back."""

import struct
from collections.abc import Sequence

import numpy as np

from unstall.ir.step import Draw, Drawn, Logprobs

_RECORD = struct.Struct("=Q4i7f7i")
_NOTHING = (-1, 0, -1, -1, 0, -1, -1)
_NO_RESULTS = np.empty(0, np.float32)


class Draws:
    def __init__(self, draws: Sequence[Draw], vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._operands = bytearray()
        self._result_words = 0
        self._places = [self._place(draw) for draw in draws]
        self.records = b"".join(map(self._record, draws, self._places))
        self.operands = bytes(self._operands)
        self.results = np.empty(self._result_words, np.float32) if self._result_words else _NO_RESULTS

    def drawn(self, tokens: list[int]) -> list[Drawn]:
        return list(map(self._drawn, tokens, self._places) if self._result_words else map(Drawn, tokens))

    def _record(self, draw: Draw, places: tuple[int, ...]) -> bytes:
        how = draw.sampling
        return _RECORD.pack(
            *(draw.key, draw.row, draw.sequence, draw.prompt_length, min(how.top_k, self._vocabulary)),
            *(how.temperature, how.top_p, how.min_p, how.typical_p),
            *(how.repetition_penalty, how.frequency_penalty, how.presence_penalty),
            *places,
        )

    def _place(self, draw: Draw) -> tuple[int, ...]:
        """Where the draw's bias and mask are among the operands, and where its results go."""
        bias_at, bias_count, mask_at, logprobs_at, top_count, logits_at, scores_at = _NOTHING
        if draw.bias is not None:
            bias_count = len(draw.bias.token_ids)
            bias_at = self._operand(draw.bias.token_ids, np.int32, bias_count)
            self._operand(draw.bias.values, np.float32, bias_count)
        if draw.mask is not None:
            mask_at = self._operand(draw.mask, np.uint32, -(-self._vocabulary // 32))
        if draw.logprobs is not None:
            top_count = min(draw.logprobs, self._vocabulary)
            logprobs_at = self._result(1 + 2 * top_count)
        if draw.keep_logits:
            logits_at = self._result(self._vocabulary)
        if draw.keep_scores:
            scores_at = self._result(self._vocabulary)
        return bias_at, bias_count, mask_at, logprobs_at, top_count, logits_at, scores_at

    def _operand(self, values: np.ndarray, dtype: type, count: int) -> int:
        if values.ndim != 1 or len(values) < count:
            raise ValueError("a draw's bias or mask is too short")
        at = len(self._operands) // 4
        self._operands += values[:count].astype(dtype, copy=False).tobytes()
        return at

    def _result(self, words: int) -> int:
        self._result_words += words
        return self._result_words - words

    def _drawn(self, token: int, places: tuple[int, ...]) -> Drawn:
        at, count, logits_at, scores_at = places[3:]
        logprobs = None
        if at >= 0:
            own, *values = self.results[at : at + 1 + count].tolist()
            tokens = self.results[at + 1 + count :][:count].view(np.int32).tolist()
            logprobs = Logprobs(own, dict(zip(tokens, values, strict=True)))
        return Drawn(token, logprobs, self._row(logits_at), self._row(scores_at))

    def _row(self, at: int) -> np.ndarray | None:
        return self.results[at : at + self._vocabulary] if at >= 0 else None
