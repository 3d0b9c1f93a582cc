"""Calibration: a model reads a short built-in text, and each matrix's codes are fitted to the inputs that it met.

A few inputs of each matrix are far larger than the rest, and an error in their columns costs far more. A column's
*importance* is the mean square of its input, as in llama.cpp's importance matrix. `calibrate` is the one driver, and
it runs while weights are packed, before the back end that will use them exists. A back end supplies only a `Trial`.
"""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from unstall.core.errors import ArgumentError, warn
from unstall.ir.encodings import INT4
from unstall.ir.operands import Matrix
from unstall.ir.program import Program
from unstall.ir.sampling import derive_key
from unstall.ir.spec import ModelSpec
from unstall.text import Tokenizer

Sequences = tuple[tuple[int, ...], ...]  # of token ids
Importance = Mapping[str, np.ndarray]  # by a matrix's name: float32, with a value for each column of each expert

MAX_LENGTH = 256  # of a sequence; any KV cache that a model is allowed to load with holds this many
MAX_TOKENS = 640  # in all, as a small vocabulary spells the text in far more
PRIOR_TOKENS = 16  # an expert's own inputs and its layer's count equally once it has met so many


class Measurement(NamedTuple):
    matrices: tuple[Matrix, ...]  # that meet the same input
    squares: np.ndarray  # the sum for each column. Experts have a row each
    visits: np.ndarray | None = None  # the tokens that each expert met
    own_columns: bool = False  # they are each expert's neurons, which have nothing to do with another's


Measurements = Generator[Measurement, None, None]


class Trial(Protocol):
    """A program's weights on their way to a device, and a way to run them there."""

    def run(self, sequences: Sequences) -> Measurements:
        """The input of each matmul in turn.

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
        for matrices, squares, visits, own_columns in measurements:
            means = squares / tokens if visits is None else expert_means(squares, visits, own_columns)
            if not means.max() < float(np.finfo(np.float32).max):  # true of a NaN too
                warn(
                    f"The inputs of {matrices[0].name} overflowed during calibration, so int4 is less exact from "
                    "there on. If the model's output is poor, check its weights with dtype='float32'."
                )
                break
            means = means.astype(np.float32)
            for matrix in matrices:
                importance[matrix.name] = means
                trial.fit(matrix, means)
        for _ in measurements:  # after an overflow, the rest have still to be packed
            pass
    return importance


def expert_means(squares: np.ndarray, visits: np.ndarray, own_columns: bool) -> np.ndarray:
    """Shrunk towards the layer's. Codes fitted to a few tokens would neglect the columns that those left small."""
    if not visits.any():  # a rank holds only some experts
        return np.ones_like(squares)
    if own_columns:  # then only their size carries over. The median leaves out an expert with huge activations
        prior = np.median(squares.mean(1)[visits > 0] / visits[visits > 0])
    else:
        prior = squares.sum(0) / visits.sum()
    return (squares + PRIOR_TOKENS * prior) / (visits[:, None] + PRIOR_TOKENS)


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
