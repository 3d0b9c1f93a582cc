"""Calibration: a model reads a short built-in text, and each matrix's codes are fitted to the inputs that it met.

A few inputs of each matrix are far larger than the rest, and an error in their columns costs far more. A column's
*importance* is the mean square of its input, as in llama.cpp's importance matrix. `calibrate` is the one driver, and
it runs while weights are packed, before the back end that will use them exists. A back end supplies only a `Trial`.
"""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from unstall.core.errors import ArgumentError, warn
from unstall.ir.encodings import INT4
from unstall.ir.operands import Matrix
from unstall.ir.program import Program
from unstall.ir.sampling import derive_key
from unstall.ir.spec import ModelSpec
from unstall.text import Tokenizer

Sequences = tuple[tuple[int, ...], ...]  # of token ids
Importance = Mapping[str, np.ndarray]  # by a matrix's name: float32, with a value for each column
Measurements = Generator[tuple[tuple[Matrix, ...], np.ndarray], None, None]

MAX_LENGTH = 256  # of a sequence; any KV cache that a model is allowed to load with holds this many
MAX_TOKENS = 640  # in all, as a small vocabulary spells the text in far more


class Trial(Protocol):
    """A program's weights on their way to a device, and a way to run them there."""

    def run(self, sequences: Sequences) -> Measurements:
        """For each matmul in turn: the matrices that meet its input, and the sum of squares of each of its columns.

        By the end every weight is packed. One that was not fitted has codes for which every column counts alike.
        """

    def fit(self, matrix: Matrix, importance: np.ndarray) -> None:
        """Pack a matrix that `run` has just yielded."""


def calibrate(trial: Trial, sequences: Sequences) -> dict[str, np.ndarray]:
    """Leaves the trial's weights packed, and returns the importance that they were fitted to.

    First tokens count too. Their activations are huge in a few columns, and every later token attends to them.
    """
    tokens = sum(map(len, sequences))
    importance = {}
    with closing(trial.run(sequences)) as measurements:
        for matrices, squares in measurements:
            means = squares / tokens
            if not means.max() < float(np.finfo(np.float32).max):  # true of a NaN too
                warn(
                    f"The inputs of {matrices[0].name} overflowed during calibration, so int4 is less exact from "
                    "there on. If the model's output is poor, check its weights with dtype='float32'."
                )
                break
            for matrix in matrices:
                importance[matrix.name] = means.astype(np.float32)
                trial.fit(matrix, importance[matrix.name])
        for _ in measurements:  # after an overflow, the rest have still to be packed
            pass
    return importance


def needs_calibration(programs: Iterable[Program]) -> bool:
    """Eight bits gain nothing from it, and a file that is narrow already keeps its own codes."""
    weights = (weight for program in programs for weight in program.weights)
    return any(isinstance(weight, Matrix) and weight.encoding == INT4 for weight in weights)


def calibration_ids(spec: ModelSpec, tokenizer: Tokenizer | None) -> Sequences:
    """Sequences that fit the model's context and vocabulary. They are the same on every call."""
    passages = [[token for token in ids if token < spec.vocabulary] for ids in _encoded(tokenizer)]
    if not any(passages):
        # The largest activations come in the same columns whatever the text, so scattered ids still find them.
        passages = [[derive_key(key, index) % spec.vocabulary for index in range(128)] for key in range(3)]
    length, share = min(spec.context, MAX_LENGTH), MAX_TOKENS // len(passages)
    return tuple(
        tuple(ids[:share][start : start + length]) for ids in passages for start in range(0, len(ids[:share]), length)
    )


def _encoded(tokenizer: Tokenizer | None) -> list[list[int]]:
    if tokenizer is None:
        return []
    # No chat template is used: some write today's date, and the codes would then change from day to day.
    passages = []
    for text in Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split("\n---\n"):
        with suppress(ArgumentError):  # a vocabulary that cannot spell it
            passages.append(tokenizer.encode(text))
    return passages
