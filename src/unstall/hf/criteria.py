"""The stopping criteria that the engine does not apply by itself: time, stop strings and the caller's."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria

from unstall.core.errors import ArgumentError
from unstall.hf.job import GenerateCall
from unstall.hf.rejections import checked_by_transformers

Scores = tuple[torch.Tensor, ...] | None


class Criteria:
    def __init__(self, job: GenerateCall, custom: list[Any], tokenizer: Any) -> None:
        settings = job.settings
        self._batch = job.batch
        self._custom = [one for one in custom if type(one) not in (MaxLengthCriteria, EosTokenCriteria)]
        self._built_in = []
        replaced = {type(criterion) for criterion in custom}
        if settings.max_time is not None and MaxTimeCriteria not in replaced:
            self._built_in.append(MaxTimeCriteria(settings.max_time))
        if settings.stop_strings is not None and StopStringCriteria not in replaced:
            if not hasattr(tokenizer, "added_tokens_decoder"):
                raise ArgumentError("stop_strings needs the model's tokenizer. Pass tokenizer= to generate.")
            with checked_by_transformers():
                strings = (settings.stop_strings,) if isinstance(settings.stop_strings, str) else settings.stop_strings
                self._built_in.append(_stop_strings(tokenizer, len(tokenizer.added_tokens_decoder), tuple(strings)))

    def __bool__(self) -> bool:
        return bool(self._built_in or self._custom)

    def __call__(self, ids: np.ndarray, scores: Callable[[], Scores]) -> np.ndarray:
        """Which rows stop here. The built-in criteria stay on the host, so that they never make a GPU wait."""
        verdicts = [criterion(torch.from_numpy(ids), None) for criterion in self._built_in]
        if self._custom:
            arguments = self._batch.tensor(ids), scores()
            verdicts += [criterion(*arguments) for criterion in self._custom]
        stopped = np.zeros(len(ids), bool)
        for verdict in verdicts:  # a tensor with a value for each row, or one bool for all
            stopped |= np.asarray(verdict.cpu() if isinstance(verdict, torch.Tensor) else verdict, bool).reshape(-1)
        return stopped


@lru_cache(maxsize=16)
def _stop_strings(tokenizer: Any, added_tokens: int, strings: tuple[str, ...]) -> Any:
    """Building one sorts the whole vocabulary, which takes as long as dozens of a small model's tokens."""
    return StopStringCriteria(tokenizer, strings)
