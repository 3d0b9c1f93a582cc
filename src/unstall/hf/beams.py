"""Beam search, with transformers' scoring. Beams are steered sequences, and share the KV pages of their common past."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.generation import GenerateBeamDecoderOnlyOutput

from unstall.api.runtime import Runtime
from unstall.api.submission import Submission
from unstall.engine.sequence import Sequence
from unstall.hf.criteria import Criteria, Scores
from unstall.hf.job import GenerateCall
from unstall.hf.past import Past
from unstall.hf.processors import Processors
from unstall.hf.requests import steered_requests
from unstall.hf.rows import draw

# Added to the score of a beam that must lose to every live one. Unlike minus infinity, it can still be sampled from.
_OUT = np.float32(-1e9)


class _Hypothesis(NamedTuple):
    score: float
    ids: np.ndarray
    path: np.ndarray  # for each step, the row of that step's scores which it came from


@dataclass
class _Finished:
    """One prompt's best hypotheses, best first."""

    size: int
    best: list[_Hypothesis] = field(default_factory=list)
    hopeless: bool = False  # no running beam is expected to beat them

    @property
    def full(self) -> bool:
        return len(self.best) == self.size

    @property
    def bar(self) -> float:
        return self.best[-1].score if self.full else float(_OUT)

    def offer(self, hypothesis: _Hypothesis) -> None:
        if hypothesis.score > self.bar:
            self.best = sorted([*self.best, hypothesis], key=lambda one: -one.score)[: self.size]


def search_beams(
    runtime: Runtime, job: GenerateCall, processors: Processors, criteria: Criteria
) -> tuple[GenerateBeamDecoderOnlyOutput, Past]:
    settings, batch, size = job.settings, job.batch, job.settings.num_beams
    penalty = 1.0 if settings.length_penalty is None else settings.length_penalty
    eager = settings.early_stopping is True
    finished = [_Finished(size) for _ in range(batch.rows // size)]
    ids, paths = batch.ids, np.empty((batch.rows, 0), np.int32)
    # A prompt's beams start out alike, so only the first of them may be continued.
    totals = np.where(np.arange(batch.rows) % size, _OUT, np.float32(0))
    kept_logits: list[torch.Tensor] = []
    kept_scores: list[torch.Tensor] = []

    def scores_so_far() -> Scores:
        return tuple(kept_scores) if job.keeps_scores else None

    with runtime.submission(every_token=True) as submission:
        beams = _Beams(submission, job)
        for step in range(1, job.new_tokens + 1):
            logits = batch.stack(beams.read())
            scores = processors(batch.tensor(ids), logits.log_softmax(-1))
            kept_logits += [logits] * job.keeps_logits
            kept_scores += [scores] * job.keeps_scores

            # From here to the choice of survivors, each row is a candidate: a beam with one more token.
            totals, parents, tokens = _candidates(scores + batch.tensor(totals)[:, None], job)
            ids, paths = np.column_stack([ids[parents], tokens]), np.column_stack([paths[parents], parents])
            stops = np.isin(tokens, job.end_tokens) | (step == job.new_tokens)
            if criteria:
                stops |= criteria(ids, scores_so_far)
            each = len(tokens) // len(finished)
            closed = [prompt.hopeless or (eager and prompt.full) for prompt in finished]
            for index in stops.nonzero()[0].tolist():
                if index % each < size and not closed[index // each]:
                    score = float(totals[index] / step**penalty)
                    finished[index // each].offer(_Hypothesis(score, ids[index], paths[index]))

            totals = totals + stops * _OUT
            ranks = torch.from_numpy(totals).view(-1, each).topk(size).indices.numpy()
            survivors = (ranks + np.arange(len(finished))[:, None] * each).ravel()
            ids, paths, totals = ids[survivors], paths[survivors], totals[survivors]
            horizon = job.new_tokens if settings.early_stopping == "never" and penalty > 0 else step
            for prompt, leader in zip(finished, totals[::size], strict=True):
                prompt.hopeless |= not leader / horizon**penalty > prompt.bar
            if stops.all() or all(p.hopeless for p in finished) or (eager and all(p.full for p in finished)):
                break
            beams.advance(parents[survivors].tolist(), tokens[survivors].tolist())

    chosen = []
    for index, prompt in enumerate(finished):
        # Bans can leave fewer finished hypotheses than were asked for.
        spare = [_Hypothesis(float(_OUT), ids[row], paths[row]) for row in range(index * size, (index + 1) * size)]
        chosen += (prompt.best + spare)[: settings.num_return_sequences]
    # transformers takes a pad id of 0 for none, and fills with the end token.
    filler = job.pad or next(iter(job.end_tokens), job.pad or 0)
    output = GenerateBeamDecoderOnlyOutput(
        sequences=batch.tensor(_filled([one.ids for one in chosen], filler, np.int64)),
        sequences_scores=batch.tensor(np.array([one.score for one in chosen], np.float32)) if kept_scores else None,
        scores=scores_so_far(),
        logits=tuple(kept_logits) or None,
        beam_indices=batch.tensor(_filled([one.path for one in chosen], -1, np.int32)),
    )
    return output, job.past_of(ids)  # the running beams, as in transformers


def _candidates(totals: torch.Tensor, job: GenerateCall) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each prompt's best continuations, best first: their scores, the rows that they continue, and their tokens."""
    size = job.settings.num_beams
    totals = totals.reshape(-1, size * job.vocabulary)
    # Enough that a full set goes on even if every beam also ends in every way.
    count = min(size * max(2, 1 + len(job.end_tokens)), totals.shape[1])
    if job.settings.do_sample:
        picks = draw(totals, count)
        best, order = totals.gather(1, picks).sort(descending=True)
        picks = picks.gather(1, order)
    else:
        best, picks = totals.topk(count)
    beams, tokens = np.divmod(picks.cpu().numpy(), job.vocabulary)
    return best.cpu().numpy().ravel(), (beams + np.arange(len(beams))[:, None] * size).ravel(), tokens.ravel()


def _filled(rows: list[np.ndarray], filler: int, dtype: type) -> np.ndarray:
    matrix: np.ndarray = np.full((len(rows), max(map(len, rows))), filler, dtype)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return matrix


class _Beams:
    """The paused sequence behind each row. At the start, one serves all of a prompt's rows."""

    def __init__(self, submission: Submission, job: GenerateCall) -> None:
        self._submission = submission
        size, requests = job.settings.num_beams, steered_requests(job)
        firsts = submission.start(requests[::size])
        self._sequences = [firsts[row // size] for row in range(len(requests))]
        self._texts = [request.prompt for request in requests]

    def read(self) -> list[Any]:
        draws = {sequence: self._submission.next_draw(sequence) for sequence in dict.fromkeys(self._sequences)}
        return [draws[sequence].logits for sequence in self._sequences]

    def advance(self, parents: list[int], tokens: list[int]) -> None:
        """A parent's first child takes its place, and the others fork from it while it is still paused."""
        submission, old = self._submission, self._sequences
        self._texts = [[*self._texts[parent], token] for parent, token in zip(parents, tokens, strict=True)]
        self._sequences = []
        heirs: dict[Sequence, int] = {}
        for parent, text in zip((old[row] for row in parents), self._texts, strict=True):
            self._sequences.append(submission.fork(parent, parent.request, text) if parent in heirs else parent)
            heirs.setdefault(parent, text[-1])
        for sequence, token in heirs.items():
            submission.steer(sequence, token)
        submission.cancel(*(sequence for sequence in dict.fromkeys(old) if sequence not in heirs))
