"""One step's share of each sequence, and the `Step` that this makes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unstall.engine.sequence import Request, Sequence
from unstall.ir.sampling import Sampling, derive_key
from unstall.ir.step import Bias, Draw, Step

_GREEDY = Sampling()


@dataclass(slots=True)
class Segment:
    """Positions `start` to `stop` of a sequence, and then its drafts."""

    sequence: Sequence
    start: int
    stop: int
    drafts: list[int] = field(default_factory=list)
    masks: list[np.ndarray | None] = field(default_factory=list)  # for each draw, when there is a rule

    @property
    def scored(self) -> range:
        """The prompt positions whose logits are reported."""
        request = self.sequence.request
        if not request.score_prompt:
            return range(0)
        return range(max(self.start, self.sequence.scored), min(self.stop, len(request.prompt) - 1))

    def apply_rule(self) -> None:
        """Work out each draw's mask, and drop the drafts from the first one that is forbidden."""
        rule, tokens = self.sequence.request.rule, self.sequence.tokens
        if rule is None or self.stop < len(tokens):
            return
        self.masks = [rule.mask(tokens)]
        for index, draft in enumerate(self.drafts):
            mask = self.masks[-1]
            if mask is not None and not mask[draft // 32] >> draft % 32 & 1:
                del self.drafts[index:]
                break
            self.masks.append(rule.mask(tokens + self.drafts[: index + 1]))


class BatchEntry(NamedTuple):
    segment: Segment
    scored: range  # among the step's draws: the prompt rows
    drawn: range  # and those for the next token and for each draft's successor


class Batch(NamedTuple):
    step: Step
    entries: list[BatchEntry]


def make_batch(segments: list[Segment], copies: tuple[tuple[int, int], ...]) -> Batch:
    """Lay the shares end to end, and mark their positions as stored."""
    tokens: list[int] = []
    positions: list[int] = []
    starts = [0]
    draws: list[Draw] = []
    entries = []
    tables = np.zeros((len(segments), max(len(segment.sequence.pages) for segment in segments)), np.int32)
    for index, segment in enumerate(segments):
        sequence = segment.sequence
        first_row, first_draw = len(tokens) - segment.start, len(draws)
        tokens += sequence.tokens[segment.start : segment.stop] or [~sequence.last_draw]
        tokens += segment.drafts
        sequence.stored = segment.stop + len(segment.drafts)
        positions += range(segment.start, sequence.stored)
        starts.append(len(tokens))
        tables[index, : len(sequence.pages)] = sequence.pages
        draws += [_score(sequence.request, first_row + position, index, position) for position in segment.scored]
        sequence.last_draw = len(draws)
        if segment.stop >= len(sequence.tokens):
            for offset, position in enumerate(range(segment.stop - 1, sequence.stored)):
                mask = segment.masks[offset] if segment.masks else None
                draws.append(_draw(sequence.request, first_row + position, index, position, mask))
        entries.append(
            BatchEntry(segment, range(first_draw, sequence.last_draw), range(sequence.last_draw, len(draws)))
        )
    arrays = np.array(tokens, np.int32), np.array(positions, np.int32), np.array(starts, np.int32)
    return Batch(Step(*arrays, tables, tuple(draws), copies), entries)


def _draw(request: Request, row: int, sequence: int, position: int, mask: np.ndarray | None) -> Draw:
    prompt_length = len(request.prompt)
    too_early_to_end = position + 1 - prompt_length < request.min_new_tokens and request.end_tokens
    return Draw(
        row,
        sequence,
        request.sampling,
        derive_key(request.key, position) if request.sampling.temperature else 0,
        prompt_length,
        _banning(request.end_tokens, request.bias) if too_early_to_end else request.bias,
        mask,
        request.logprobs,
        request.keep_logits,
        request.keep_scores,
    )


def _score(request: Request, row: int, sequence: int, position: int) -> Draw:
    """A bias that nothing outweighs draws the prompt's own next token, so that its log-probability is reported."""
    bias = None
    if request.logprobs is not None:
        bias = Bias(np.array([request.prompt[position + 1]], np.int32), np.array([1e30], np.float32))
    return Draw(row, sequence, _GREEDY, bias=bias, logprobs=request.logprobs, keep_logits=request.keep_logits)


def _banning(tokens: frozenset[int], bias: Bias | None) -> Bias:
    values = dict(zip(bias.token_ids.tolist(), bias.values.tolist(), strict=True)) if bias else {}
    values |= dict.fromkeys(tokens, -np.inf)
    return Bias(np.array(list(values), np.int32), np.array(list(values.values()), np.float32))
