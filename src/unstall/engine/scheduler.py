"""Decides what each step runs, and applies what it drew. It touches no tensor and knows no thread.

Sequences are served oldest first. One that needs pages takes them from paused sequences, then from younger ones,
which later recompute what they lost. So the oldest always advances, and none fails or starves for want of room.
Only where others have taken the memory that the cache grows into can a sequence be too long even alone.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from unstall.core.errors import CapacityError, DrawError, UnstallError, warn
from unstall.core.results import FinishReason
from unstall.engine.batch import Batch, MaskAfter, Segment, make_batch
from unstall.engine.sequence import Event, Sequence
from unstall.engine.state.boundaries import ControlTokens
from unstall.engine.state.cache import Cache, Grow
from unstall.ir.sampling import NO_TOKEN
from unstall.ir.step import Drawn, Limits

# Given the sequences that are decoding and the rows to spare, returns drafts that each one's rule allows.
Propose = Callable[[list[Sequence], int, MaskAfter], list[list[int]]]


class Scheduler:
    def __init__(self, limits: Limits, retain_tokens: int, controls: ControlTokens, grow: Grow | None = None) -> None:
        self._limits = limits
        self._retain_tokens = retain_tokens
        self._controls = controls
        self._grow = grow
        self.cache = Cache(limits, retain_tokens, controls, grow)
        self.sequences: dict[Sequence, int] = {}  # oldest first, and numbered so
        self._numbers = itertools.count()
        self._suspects: dict[Sequence, None] = {}  # were in a step that failed, and now run alone
        self._children: dict[Sequence, list[Sequence]] = {}  # by parent: those that wait to share its pages
        # Set while a change to a sequence's tokens, events or rule is half made. Computing again cannot mend those.
        self._changing: Sequence | None = None
        self._warned_of_slots = self._warned_of_memory = False
        self._blocked: Sequence | None = None  # was first in line for the last batch, and got no room

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence] = next(self._numbers)
        if sequence.parent and not self._inherit(sequence):
            self._children.setdefault(sequence.parent, []).append(sequence)

    def release(self, sequence: Sequence) -> None:
        sequence.ended = True
        self._hand_down(sequence)
        if sequence.request.claim:
            self.cache.keep_claimed(sequence)
        self.cache.release(sequence)
        self.sequences.pop(sequence, None)
        self._suspects.pop(sequence, None)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        if not sequence.ended:
            sequence.listener(Event(sequence, None, time.perf_counter(), error=error))
            self.release(sequence)

    def steer(self, sequence: Sequence, tokens: list[int], keep: int | None = None) -> None:
        """Continue a paused sequence with these tokens, after its first `keep` or else all of them."""
        keep = len(sequence.tokens) if keep is None else keep
        sequence.tokens[keep:] = tokens
        self.cache.rewind(sequence, min(keep, len(sequence.tokens) - 1))
        sequence.paused = False

    def restart(self, suspects: list[Sequence]) -> None:
        """Forget every page, after a step that may have left them or our counts half changed."""
        self.cache = Cache(self._limits, self._retain_tokens, self._controls, self._grow)
        for sequence in self.sequences:  # ended ones too, whose release was cut short and may come again
            sequence.prefixes, sequence.stored = [], 0
        self.sequences = {sequence: number for sequence, number in self.sequences.items() if not sequence.ended}
        self._suspects = {sequence: None for sequence in (*self._suspects, *suspects) if not sequence.ended}
        self._children = {parent: children for parent, children in self._children.items() if not parent.ended}
        if self._changing:
            self.fail(self._changing, UnstallError("Another caller's thread was interrupted. Try again."))
            self._changing = None

    def batch(self, propose: Propose | None = None) -> Batch | None:
        """The next step. One earlier batch may still await its `commit`, unless there is a drafter to `propose`."""
        chosen = list(self._choose())
        decoding = [sequence for sequence in chosen if len(sequence.tokens) - sequence.stored <= 1]
        segments = [Segment(sequence, sequence.stored, sequence.stored + 1) for sequence in decoding]
        if len(decoding) < len(chosen):
            reading = [sequence for sequence in chosen if len(sequence.tokens) - sequence.stored > 1]
            segments += self._chunk_prompts(reading, len(decoding))
        elif propose and segments:
            self._add_guesses(segments, propose)
        self._apply_rules(segments)
        running = [segment for segment in segments if not segment.sequence.ended]
        for segment in running:
            if segment.drafts:
                self._reserve_drafts(segment)
        if running:
            return make_batch(running, self.cache)
        return self.batch(propose) if segments else None

    def commit(self, batch: Batch, drawn: list[Drawn]) -> None:
        now = time.perf_counter()
        for segment, hidden in zip(batch.tapped, drawn[len(batch.step.draws) :], strict=False):
            if not segment.sequence.ended:
                self._report_hidden(segment, hidden, now)
        for segment, scored, draws in batch.entries:
            sequence = segment.sequence
            if sequence.ended:
                continue
            self._changing = sequence
            for index in scored:
                sequence.listener(Event(sequence, drawn[index], now))
                sequence.scored += 1
            if draws:
                self._suspects.pop(sequence, None)
                self._advance(segment, drawn[draws.start : draws.stop], now)
            else:
                self.cache.advance(sequence, segment.stop)
            self._changing = None

    def unblock(self) -> bool:
        """With no step in flight and none to run: give all memory to the first in line, or else refuse it.

        False if no sequence is waiting for memory.
        """
        sequence, self._blocked = self._blocked, None
        if sequence is None or sequence.ended or not self.cache.lacks_memory(sequence, length := _wanted(sequence)):
            return False
        for other in self.cache.holders:
            if other is not sequence:
                self.cache.preempt(other)
        self.cache.ask_again()
        if not self.cache.reserve(sequence, length):
            self.fail(sequence, CapacityError(_NO_MEMORY.format(tokens=length)))
        return True

    def is_suspect(self, sequence: Sequence) -> bool:
        return sequence in self._suspects

    def _choose(self) -> Iterator[Sequence]:
        """The sequences that can run now, with room reserved for their known tokens."""
        room = 1 if self._suspects else min(self._limits.step_draws, self._limits.step_tokens)
        count, self._blocked = 0, None
        evicted: set[Sequence] = set()
        for sequence in self._suspects or self.sequences:
            if not self._can_run(sequence):
                continue
            if sequence in evicted:  # it may have a draw in flight, and would make that draw again
                return
            if len(sequence.tokens) - sequence.stored > 1:
                self.cache.advance(sequence, sequence.stored)  # its last chunk may still be in flight
                saved = self.cache.reuse_prefix(sequence)
                if not sequence.new_tokens:
                    sequence.cached_tokens = min(sequence.cached_tokens + saved, sequence.stored)
            if not self._make_room(sequence, count, evicted):
                self._blocked = None if count else sequence
                return
            yield sequence
            count += 1
            if count == room:
                return

    def _can_run(self, sequence: Sequence) -> bool:
        request = sequence.request
        if sequence.paused or not self._inherit(sequence):
            return False
        if sequence.stored < len(sequence.tokens):
            return True
        # Its next token is still on the device, so only a step that needs nothing from the host can follow at once.
        return sequence.tokens_left > 1 and request.rule is None and not request.steered

    def _inherit(self, sequence: Sequence) -> bool:
        """Share the parent's pages, once it has computed them. False until then."""
        parent = sequence.parent
        if parent is None:
            return True
        if parent.stored < sequence.reusable and not (parent.ended or parent.paused):
            return False
        self.cache.fork(sequence, parent)
        sequence.parent = None
        return True

    def _hand_down(self, parent: Sequence) -> None:
        """Give a parent's pages to the children that still wait, before it lets go of any.

        Only the first of equal children takes them, and becomes the others' parent. So a long queue holds no pages.
        """
        waiting = [child for child in self._children.pop(parent, ()) if child.parent is parent and not child.ended]
        if not waiting:
            return
        heir, *others = waiting
        self._inherit(heir)
        for child in others:
            if heir.parent is None and child.tokens == heir.tokens:
                child.parent = heir
                self._children.setdefault(heir, []).append(child)
            else:
                self._inherit(child)

    def _make_room(self, sequence: Sequence, older: int, evicted: set[Sequence]) -> bool:
        length = _wanted(sequence)
        if length <= self.cache.reserved.get(sequence, 0):
            return True
        # A newcomer leaves each older sequence a page to grow into, or it would be the next to lose its own.
        spare = 0 if self.cache.has_begun(sequence) else older
        if self.cache.reserve(sequence, length, spare):
            return True
        if not self._warned_of_slots and self.cache.lacks_slots(sequence, length, spare):
            self._warned_of_slots = True
            warn(_FEW_SLOTS.format(slots=self._limits.slots))
        if older and not self._warned_of_memory and self.cache.lacks_memory(sequence, length, spare):
            self._warned_of_memory = True
            warn(_LITTLE_MEMORY)
        victims = self._victims(sequence)
        if not self.cache.might_reserve(sequence, length, spare, victims):
            return False
        for victim in victims:
            self.cache.preempt(victim)
            evicted.add(victim)
            if self.cache.reserve(sequence, length, spare):
                return True
        return False

    def _victims(self, sequence: Sequence) -> list[Sequence]:
        """Paused ones go first, whatever their age: their caller may be waiting for this very sequence."""
        numbers = self.sequences
        own = -1 if self._suspects else numbers[sequence]
        others = [other for other in self.cache.holders if other is not sequence]
        victims = [other for other in others if other.paused or numbers[other] > own]
        return sorted(victims, key=lambda other: (other.paused, numbers[other]), reverse=True)

    def _chunk_prompts(self, reading: list[Sequence], decoding: int) -> list[Segment]:
        limits = self._limits
        # Streams that are flowing wait for the whole step, so beside them prompts go in smaller chunks.
        tokens = min(limits.step_tokens - decoding, max(1, limits.step_tokens // 2) if decoding else limits.step_tokens)
        draws = limits.step_draws - decoding
        # Short prompts pass a long one, but take half the step at most so that it still advances.
        short, spare = [], tokens // 2
        for sequence in reading[1:]:
            if (unread := len(sequence.tokens) - sequence.stored) <= spare and not sequence.request.score_prompt:
                short.append(sequence)
                spare -= unread
        segments = []
        begun = set()
        for sequence in dict.fromkeys((*short, *reading)):
            # Of prompts that go on alike, one computes the page, and the others find it in the cache a step later.
            if len(reading) > 1 and (page := self.cache.next_page(sequence)) is not None:
                if page in begun and not sequence.stored % limits.page_size:
                    continue
                begun.add(page)
            count = min(min(len(sequence.tokens), self.cache.reach(sequence)) - sequence.stored, tokens)
            if sequence.request.score_prompt:
                count = min(count, draws)
            if count <= 0 or draws <= 0:
                break
            segments.append(Segment(sequence, sequence.stored, sequence.stored + count))
            tokens -= count
            draws -= count if sequence.request.score_prompt else 1
        return segments

    def _add_guesses(self, segments: list[Segment], propose: Propose) -> None:
        spare = min(self._limits.step_draws, self._limits.step_tokens) - len(segments)
        by_sequence = {segment.sequence: segment for segment in segments}

        def mask_after(sequence: Sequence, drafts: list[int]) -> np.ndarray | None:
            if sequence.request.rule:
                with self._asking_rule(sequence):
                    return by_sequence[sequence].mask_after(sequence.request.rule, drafts)
            return None

        for segment, drafts in zip(segments, propose(list(by_sequence), spare, mask_after), strict=True):
            segment.drafts = drafts

    def _apply_rules(self, segments: list[Segment]) -> None:
        spare = None
        for segment in segments:
            sequence = segment.sequence
            rule = sequence.request.rule
            if rule is None or sequence.ended or segment.stop < len(sequence.tokens):
                continue
            if spare is None:
                spare = self._spare_rows(segments)
            proposed = len(segment.drafts)
            with self._asking_rule(sequence):
                segment.apply_rule(rule, spare)
            spare -= len(segment.drafts) - proposed

    @contextmanager
    def _asking_rule(self, sequence: Sequence) -> Iterator[None]:
        self._changing = sequence
        try:
            yield
        except Exception as error:
            self.fail(sequence, error)
        self._changing = None

    def _spare_rows(self, segments: list[Segment]) -> int:
        """How many more tokens, each with a draw, the step can take."""
        tokens = sum(segment.stop - segment.start + len(segment.drafts) for segment in segments)
        draws = sum(len(segment.scored) + 1 + len(segment.drafts) for segment in segments)
        return max(0, min(self._limits.step_tokens - tokens, self._limits.step_draws - draws))

    def _reserve_drafts(self, segment: Segment) -> None:
        """Drafts are never worth another sequence's pages."""
        del segment.drafts[self.cache.reach(segment.sequence) - segment.stop :]
        if not self.cache.reserve(segment.sequence, segment.stop + len(segment.drafts)):
            segment.drafts = []

    def _report_hidden(self, segment: Segment, hidden: Drawn, now: float) -> None:
        sequence = self._changing = segment.sequence
        sequence.tapped += len(segment.tapped)
        ends = not (sequence.untapped or sequence.request.max_new_tokens)
        sequence.listener(Event(sequence, hidden, now, "length" if ends else None))
        if ends:
            self.cache.advance(sequence, segment.stop)
            self.release(sequence)
        self._changing = None

    def _advance(self, segment: Segment, draws: list[Drawn], now: float) -> None:
        """Take the first draw, and one more for each draft that equals the draw before it."""
        sequence, guessed = segment.sequence, segment.guessed
        sequence.drafted_tokens += sum(guessed)
        if sequence in self._children:
            self._hand_down(sequence)
        reason = None
        for accepted, drawn in enumerate(draws):
            if drawn.token == NO_TOKEN:
                self.fail(sequence, DrawError(_NOTHING_TO_DRAW))
                return
            if sequence.request.steered:
                sequence.paused = True
            else:
                sequence.tokens.append(drawn.token)
                if accepted and guessed[accepted - 1]:
                    sequence.accepted_tokens += 1
                reason = _finish_reason(sequence)
            sequence.listener(Event(sequence, drawn, now, reason))
            if reason or segment.drafts[accepted : accepted + 1] != [drawn.token]:
                break
        if segment.drafts:
            self.cache.rewind(sequence, segment.stop + accepted)
        self.cache.advance(sequence, segment.stop + accepted)
        if reason:
            self.cache.remember_end(sequence, segment.stop + accepted)
            self.release(sequence)


def _wanted(sequence: Sequence) -> int:
    """The length that it needs room for. Its last token may still be on the device."""
    return max(len(sequence.tokens), sequence.stored + 1)


def _finish_reason(sequence: Sequence) -> FinishReason | None:
    if sequence.tokens[-1] in sequence.request.end_tokens:
        return "stop"
    return None if sequence.tokens_left > 0 else "length"


_FEW_SLOTS = (
    "Some sequences must wait their turn, as the model has room for only {slots:,} recurrent states. To run more at "
    "once, load it with state_slots (--state-slots) of three for each sequence."
)
_LITTLE_MEMORY = (
    "Some sequences must wait their turn, as the GPU has no memory free for the KV cache to grow into. To run more at "
    "once, free some of your own tensors."
)
_NO_MEMORY = (
    "The GPU has too little memory free for a sequence of {tokens:,} tokens, even alone: other tensors or programs "
    "have taken what the KV cache would grow into. Free some, or shorten the prompt or max_new_tokens."
)
_NOTHING_TO_DRAW = (
    "No token could be drawn: the options ban every one, or the model's logits are not numbers. If nothing is banned, "
    "the weights are damaged or float16 overflowed; try dtype='bfloat16' or 'float32'."
)
