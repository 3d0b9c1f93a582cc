"""One step's segment of each sequence, and the `Step` that this makes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unstall.engine.sequence import Request, Rule, Sequence
from unstall.engine.state.cache import Cache
from unstall.ir.sampling import Sampling, derive_key
from unstall.ir.step import Bias, Draw, Step, Tap

_GREEDY = Sampling()

# What a sequence's rule allows after these drafts. If the rule fails, the sequence has ended on return.
MaskAfter = Callable[[Sequence, list[int]], np.ndarray | None]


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

    @property
    def tapped(self) -> range:
        """The prompt positions whose hidden states are reported."""
        wanted = self.sequence.untapped
        return range(max(self.start, wanted.start), min(self.stop, wanted.stop))

    @property
    def guessed(self) -> list[bool]:
        """For each draft, whether it is a guess. The rule forces the others."""
        if not self.masks:
            return [True] * len(self.drafts)
        return [only_token(mask) is None for mask in self.masks[: len(self.drafts)]]

    def mask_after(self, rule: Rule, drafts: list[int]) -> np.ndarray | None:
        """Each mask is worked out once, so `drafts` may only grow from call to call, by a token at most."""
        if len(drafts) == len(self.masks):
            self.masks.append(rule.mask(self.sequence.tokens, drafts))
        return self.masks[len(drafts)]

    def apply_rule(self, rule: Rule, spare_rows: int) -> None:
        """Complete the draws' masks, as far as the drafts are allowed. Add what is forced, if it rests on no guess."""
        sequence, proposed, self.drafts = self.sequence, self.drafts, []
        mask = self.mask_after(rule, [])
        for token in proposed:
            if not allows(mask, token):
                break
            self.drafts.append(token)
            mask = self.mask_after(rule, self.drafts)
        if sequence.request.steered or any(self.guessed):
            return
        # The last draw gives a token too, so a sequence's last token needs no row.
        most = min(len(proposed) + spare_rows, sequence.tokens_left - 1)
        while len(self.drafts) < most:
            forced = only_token(mask)
            if forced is None or forced in sequence.request.end_tokens:
                return
            self.drafts.append(forced)
            mask = self.mask_after(rule, self.drafts)


def allows(mask: np.ndarray | None, token: int) -> bool:
    word, bit = divmod(token, 32)
    return mask is None or bool(int(mask[word]) >> bit & 1)


def only_token(mask: np.ndarray | None) -> int | None:
    if mask is None or np.count_nonzero(mask) != 1:
        return None
    word = int(mask.argmax())
    bits = int(mask[word])
    return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None


class BatchEntry(NamedTuple):
    segment: Segment
    scored: range  # among the step's draws: the prompt rows
    drawn: range  # and those for the next token and for each draft's successor


class Batch(NamedTuple):
    step: Step
    entries: list[BatchEntry]
    tapped: list[Segment]  # for each of the step's taps, but for a drafter's

    def tapping_all(self, depth: int) -> "Batch":
        """With a last tap, of every row."""
        taps = (*self.step.taps, Tap(range(len(self.step.tokens)), (depth,)))
        return self._replace(step=self.step._replace(taps=taps))


def make_batch(segments: list[Segment], cache: Cache) -> Batch:
    """Lay the segments end to end, and mark their positions as stored."""
    tokens: list[int] = []
    positions: list[int] = []
    starts = [0]
    draws: list[Draw] = []
    taps: list[Tap] = []
    entries, tapped = [], []
    for index, segment in enumerate(segments):
        sequence = segment.sequence
        first_row, first_draw = len(tokens) - segment.start, len(draws)
        tokens += sequence.tokens[segment.start : segment.stop] or [~sequence.last_draw]
        tokens += segment.drafts
        sequence.stored = segment.stop + len(segment.drafts)
        positions += range(segment.start, sequence.stored)
        starts.append(len(tokens))
        draws += [_score(sequence.request, first_row + position, index, position) for position in segment.scored]
        sequence.last_draw = len(draws)
        if sequence.request.depths and (wanted := segment.tapped):
            taps.append(Tap(range(first_row + wanted.start, first_row + wanted.stop), sequence.request.depths))
            tapped.append(segment)
        if segment.stop >= len(sequence.tokens) and sequence.request.max_new_tokens:
            for offset, position in enumerate(range(segment.stop - 1, sequence.stored)):
                mask = segment.masks[offset] if segment.masks else None
                draws.append(draw_for(sequence.request, first_row + position, index, position, mask))
        entries.append(
            BatchEntry(segment, range(first_draw, sequence.last_draw), range(sequence.last_draw, len(draws)))
        )
    arrays = np.array(tokens, np.int32), np.array(positions, np.int32), np.array(starts, np.int32)
    state = cache.describe([segment.sequence for segment in segments])
    return Batch(Step(*arrays, draws=tuple(draws), taps=tuple(taps), **state), entries, tapped)


def draw_for(request: Request, row: int, sequence: int, position: int, mask: np.ndarray | None) -> Draw:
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
