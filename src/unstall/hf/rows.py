"""Greedy decoding and sampling: each row is a sequence in the engine, and their draws are read a column at a time."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.generation import GenerateDecoderOnlyOutput

from unstall.api.runtime import Runtime
from unstall.api.submission import Submission
from unstall.engine.sequence import Request
from unstall.hf.criteria import Criteria, Scores
from unstall.hf.job import GenerateCall
from unstall.hf.past import Past
from unstall.hf.processors import Processors
from unstall.hf.rejections import rejection
from unstall.hf.requests import make_requests, steered_requests
from unstall.ir.step import Drawn


def generate_rows(
    runtime: Runtime, job: GenerateCall, processors: Processors | None, criteria: Criteria, streamer: Any
) -> tuple[GenerateDecoderOnlyOutput, Past]:
    """With `processors`, they choose each token here. Without, the engine does, and runs ahead of this loop."""
    batch, ends = job.batch, set(job.end_tokens)
    ids = np.empty((batch.rows, batch.width + job.new_tokens), np.int64)
    ids[:, : batch.width] = batch.ids
    logits, scores = _Kept(job, job.keeps_logits), _Kept(job, job.keeps_scores, job.settings.renormalize_logits)
    # transformers goes on feeding padding to a finished row, which shows only in its scores and logits.
    shows_finished = processors is not None or ((job.keeps_scores or job.keeps_logits) and batch.rows > 1)
    finished: set[int] = set()
    padded: set[int] = finished if ends else set()  # with no end token, a stopped row goes on until all have stopped
    with runtime.submission(every_token=shows_finished or bool(criteria) or streamer is not None) as submission:
        rows = RowDecoder(submission, steered_requests(job) if processors else make_requests(job))
        for length in range(batch.width + 1, ids.shape[1] + 1):
            draws = rows.read()
            logits.add_rows([drawn.logits for drawn in draws.values()])
            if processors:
                given = batch.stack([drawn.logits for drawn in draws.values()]).clone()  # they may edit it in place
                processed = processors(batch.tensor(ids[:, : length - 1]), given)
                scores.add_tensor(processed)
                chosen = dict(enumerate(_choose(processed, job)))
            else:
                scores.add_rows([drawn.scores for drawn in draws.values()])
                chosen = {row: drawn.token for row, drawn in draws.items()}
            column: list[Any] = [job.pad if row in padded else chosen[row] for row in range(batch.rows)]
            ids[:, length - 1] = column
            stopped = {row for row, token in enumerate(column) if token in ends}
            if criteria:
                stopped.update(criteria(ids[:, :length], scores.tensors).nonzero()[0].tolist())
            stopped -= finished
            finished |= stopped
            if streamer is not None:
                streamer.put(torch.from_numpy(ids[:, length - 1].copy()))
            if len(finished) == batch.rows or length == ids.shape[1]:
                break
            rows.steer([token if token < job.vocabulary else 0 for token in column])
            for row in stopped & padded:
                if shows_finished:
                    rows.take_over(row, ids[row, batch.width : length].tolist())
                else:
                    rows.drop(row)
    sequences = batch.tensor(ids[:, :length])
    output = GenerateDecoderOnlyOutput(sequences=sequences, scores=scores.tensors(), logits=logits.tensors())
    return output, job.past_of(ids[:, :length])


class RowDecoder:
    """The sequence of each row that is still running."""

    def __init__(self, submission: Submission, requests: list[Request]) -> None:
        self._submission = submission
        self._sequences = dict(enumerate(submission.start(requests)))

    def read(self) -> dict[int, Drawn]:
        """The next draw of each row, in the order of the rows."""
        return {row: self._submission.next_draw(sequence) for row, sequence in self._sequences.items()}

    def steer(self, column: list[int]) -> None:
        for row, sequence in self._sequences.items():
            if sequence.request.steered:
                self._submission.steer(sequence, column[row])

    def take_over(self, row: int, new_tokens: list[int]) -> None:
        """From these tokens on, the row follows `steer`."""
        old = self._sequences[row]
        if not old.request.steered:
            steered = replace(old.request, steered=True)
            self._sequences[row] = self._submission.fork(old, steered, old.request.prompt + new_tokens)
            self._submission.cancel(old)

    def drop(self, row: int) -> None:
        self._submission.cancel(self._sequences.pop(row))


class _Kept:
    """A (rows, vocabulary) tensor for each step. The engine's rows become tensors only once they are asked for."""

    def __init__(self, job: GenerateCall, wanted: bool, normalise: bool = False) -> None:
        self._batch = job.batch
        self._wanted = wanted
        self._normalise = normalise
        self._tensors: list[torch.Tensor] = []
        self._rows: deque[list[Any]] = deque()

    def add_rows(self, rows: list[Any]) -> None:
        if self._wanted:
            self._rows.append(rows)

    def add_tensor(self, tensor: torch.Tensor) -> None:
        if self._wanted:
            self._tensors.append(tensor)

    def tensors(self) -> Scores:
        while self._rows:
            tensor = self._batch.stack(self._rows.popleft())
            self._tensors.append(tensor.log_softmax(-1) if self._normalise else tensor)
        return tuple(self._tensors) if self._wanted else None


def _choose(scores: torch.Tensor, job: GenerateCall) -> list[int]:
    if not job.settings.do_sample:
        return scores.argmax(-1).tolist()
    return draw(scores, 1)[:, 0].tolist()


def draw(scores: torch.Tensor, count: int) -> torch.Tensor:
    """From torch's own generator, as transformers draws."""
    probabilities = scores.softmax(-1)
    if probabilities.isnan().any():  # on a GPU, multinomial would trip an assertion that no process recovers from
        raise rejection(RuntimeError, "No token could be drawn: the logits processors left a row with no finite score.")
    return torch.multinomial(probabilities, count)
