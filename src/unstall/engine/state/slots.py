"""Recurrent state, which takes one slot however long the sequence is.

A step reads one slot and writes another, so a sequence that runs holds two. A slot that has been written never
changes: forks and later prompts share it with no copy. Each draft has a slot too, to go back to if the next one fails.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unstall.engine.sequence import Sequence
from unstall.engine.state.pool import PagePool
from unstall.ir.step import NO_SLOT, Slots

_RUNNING = 2


@dataclass(slots=True)
class Holding:
    """One sequence's slots."""

    states: dict[int, int] = field(default_factory=dict)  # by position, ascending. The last is at `stored`
    blank: list[int] = field(default_factory=list)  # for the next steps to write
    marks: list[int] = field(default_factory=list)  # positions whose state is wanted for a snapshot


class SlotStates:
    def __init__(self, total: int, snapshots: int) -> None:
        if total < _RUNNING:
            raise ValueError(f"A sequence needs {_RUNNING} slots, and there are {total}.")
        self.pool = PagePool(total, snapshots)
        self.holdings: dict[Sequence, Holding] = defaultdict(Holding)

    @property
    def available(self) -> int:
        return self.pool.available

    def held(self, sequence: Sequence) -> int:
        return len(self._slots_of(sequence))

    def freed_by(self, victims: list[Sequence], sequence: Sequence) -> int:
        counts = Counter(slot for victim in victims for slot in self._slots_of(victim))
        if len({*counts, *self._slots_of(sequence)}) == self.pool.total - self.available:
            return len(counts)  # it has no other to wait for, so it may even take back a state that it shares
        return sum(count == self.pool.holders(slot) for slot, count in counts.items())

    def has_begun(self, sequence: Sequence) -> bool:
        """Not so for one that has only been given a state to start from."""
        return self.held(sequence) >= _RUNNING

    def room_to_stay(self) -> int:
        return self.pool.unused + self.pool.promised

    def needed_to_stay(self, length: int, guesses: int) -> int:
        return _RUNNING + guesses

    def reach(self, sequence: Sequence) -> int:
        # No draft is worth a snapshot, which may save a whole prompt.
        return _known_length(sequence) + self.pool.unused

    def shortfall(self, sequence: Sequence, length: int) -> int:
        holding = self.holdings[sequence]
        needed = _RUNNING + max(0, length - _known_length(sequence))
        return max(0, needed - len(holding.blank) - self._own_states(holding)) - self.pool.available

    def reserve(self, sequence: Sequence, length: int) -> int:
        holding = self.holdings[sequence]
        states, drafts = holding.states, max(0, length - _known_length(sequence))
        if len(states) > 1:  # its last step may still be in flight
            for position in [at for at in states if at < _settled(sequence, sequence.stored)]:
                if not _is_wanted(sequence, holding, position):
                    self.pool.release([states.pop(position)])
        while len(holding.blank) < max(1 + drafts, _RUNNING - self._own_states(holding)):
            if self.pool.available:
                holding.blank.append(self.pool.take())
            else:
                self.pool.release([states.pop(next(iter(states)))])
        return sequence.stored  # every step takes a slot

    def describe(self, sequences: list[Sequence], fields: dict[str, Any]) -> None:
        reads, writes = [], []
        for sequence in sequences:
            holding = self.holdings[sequence]
            start = next(reversed(holding.states), 0)
            reads.append(holding.states.get(start, NO_SLOT))
            writes += self._writes(sequence, holding, start)
        fields["slots"] = Slots(np.array(reads, np.int32), np.array(writes, np.int32))

    def let_go(self, sequence: Sequence, final: int) -> None:
        """Of the states before this position, but keep enough slots to run on with."""
        holding = self.holdings[sequence]
        first = _settled(sequence, final)
        self.pool.release([holding.states.pop(at) for at in list(holding.states) if at < first])
        for _ in range(min(_RUNNING - len(holding.blank) - self._own_states(holding), self.pool.available)):
            holding.blank.append(self.pool.take())

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        return sequence in self.holdings and position in self.holdings[sequence].states

    def rewind(self, sequence: Sequence, position: int) -> None:
        states = self.holdings[sequence].states
        self.pool.release([states.pop(at) for at in list(states) if at > position])

    def fork(self, child: Sequence, parent: Sequence, position: int) -> None:
        self.adopt(child, position, self.holdings[parent].states[position])

    def adopt(self, sequence: Sequence, position: int, slot: int) -> None:
        holding = self.holdings[sequence]
        old, holding.states = holding.states, {position: self.pool.share(slot)}
        self.pool.release(list(old.values()))

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._slots_of(sequence))
        self.holdings.pop(sequence, None)

    def _writes(self, sequence: Sequence, holding: Holding, start: int) -> list[int]:
        stop = sequence.stored
        writes = [NO_SLOT] * (stop - start)
        first_needed = max(start + 1, min(stop, len(sequence.tokens)))  # the last token's, and then each draft's
        slots = {position: holding.blank.pop() for position in range(first_needed, stop + 1)}
        if first_needed > start + 1:
            for position in (_fork_position(sequence), *holding.marks):
                if start < position < first_needed and position not in slots and self.pool.available:
                    slots[position] = self.pool.take()
        for position in sorted(slots):
            writes[position - start - 1] = holding.states[position] = slots[position]
        return writes

    def _own_states(self, holding: Holding) -> int:
        return sum([not self.pool.is_shared(slot) for slot in holding.states.values()])

    def _slots_of(self, sequence: Sequence) -> list[int]:
        holding = self.holdings.get(sequence)
        return [*holding.states.values(), *holding.blank] if holding else []


def _known_length(sequence: Sequence) -> int:
    """What the next step takes it to with no drafts. Its last token may still be on the device."""
    return max(len(sequence.tokens), sequence.stored + 1)


def _fork_position(sequence: Sequence) -> int:
    """Where equal prompts part: each needs the logits of the last token."""
    return len(sequence.request.prompt) - 1


def _is_wanted(sequence: Sequence, holding: Holding, position: int) -> bool:
    return position in holding.marks or position == _fork_position(sequence)


def _settled(sequence: Sequence, final: int) -> int:
    """The first position that it may yet be taken back to."""
    return final if sequence.first_guess is None else min(final, sequence.first_guess)
