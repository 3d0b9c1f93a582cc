"""A back end with no arithmetic, whose draws depend on everything that the scheduler must get right."""

import numpy as np

from tests.support.reference import Done
from unstall.ir.step import NO_PAGE, NO_SLOT, Drawn, Limits, Logprobs
from unstall.placement.report import Placement


def next_token(history, key=0):
    """Mostly a function of the last token, so that drafts often hold, but now and then of the whole history."""
    digest = hash((key, *history))
    return digest // 8 % 12 if digest % 4 == 0 else (history[-1] * 5 + 1) % 12


def hidden_state(history, depth):
    return hash((depth, *history))


class FakeBackend:
    """Each position holds a token and a digest of all before it, so a stale, shared, freed or miscopied page is caught.

    `windows` gives the pages of each pool whose layers read only that many positions. Each of `slots` holds a
    recurrent state, which is all the tokens so far.
    """

    def __init__(
        self,
        page_size=4,
        pages=64,
        step_tokens=16,
        step_draws=8,
        runs_ahead=False,
        choose=next_token,
        windows=None,
        slots=0,
    ):
        self.limits = Limits(page_size, pages, step_tokens, step_draws, runs_ahead, windows or {}, slots, slots // 2)
        self.placement = Placement("native", (), page_size * pages, 0)
        self.choose = choose
        self.before_step = lambda step: None
        self.slots = {pool: {} for pool in self.limits.pools}
        self.states = {}
        self.steps = []
        self.previous = []
        self.closed = False

    @property
    def tokens_computed(self):
        return sum(len(step.tokens) for step in self.steps)

    def submit(self, step):
        assert not self.closed
        assert 0 < len(step.tokens) <= self.limits.step_tokens
        assert max(len(step.draws), len(step.page_tables)) <= self.limits.step_draws
        assert self.limits.runs_ahead or step.tokens.min() >= 0
        self.before_step(step)
        self.steps.append(step)
        size = self.limits.page_size
        for pool, pages in self.limits.pools.items():
            tables, copies = step.paging(pool)
            assert tables.shape == step.page_tables.shape and tables.max() < pages
            slots = self.slots[pool]
            for source, target in copies:
                slots.update({(target, slot): slots.get((source, slot)) for slot in range(size)})
        histories = {}
        read, written = {pool: set() for pool in self.slots}, {pool: {} for pool in self.slots}
        for sequence, (start, stop) in enumerate(zip(step.starts, step.starts[1:], strict=False)):
            tables = {pool: step.paging(pool).tables[sequence].tolist() for pool in self.slots}
            history = self._read(tables, step.positions[start], read)
            for row in range(start, stop):
                assert step.positions[row] == len(history)
                token = int(step.tokens[row]) if step.tokens[row] >= 0 else self.previous[~step.tokens[row]].token
                for pool, table in tables.items():
                    slot = table[len(history) // size], len(history) % size
                    assert slot[0] != NO_PAGE and slot not in written[pool], "a slot is missing, or written twice"
                    written[pool][slot] = token, hash(tuple(history))
                histories[row] = history = [*history, token]
        for pool, slots in written.items():
            assert read[pool].isdisjoint(slots), "one sequence writes a slot that another reads"
            self.slots[pool].update(slots)
        if self.limits.slots:
            self._carry_states(step, histories)
        self.previous = [self._draw(draw, histories[draw.row]) for draw in step.draws]
        return Done(self.previous + [self._tap(tap, histories) for tap in step.taps])

    def close(self):
        self.closed = True

    def _carry_states(self, step, histories):
        reads, writes = (slots.tolist() for slots in step.slots)
        assert (len(reads), len(writes)) == (len(step.page_tables), len(step.tokens))
        written = {slot: histories[row] for row, slot in enumerate(writes) if slot != NO_SLOT}
        assert len(written) == len(writes) - writes.count(NO_SLOT), "a state is written twice"
        assert written.keys().isdisjoint(reads), "a step that ran again would read what it wrote"
        assert all(0 <= slot < self.limits.slots for slot in written)
        for slot, start in zip(reads, step.starts, strict=False):
            assert ([] if slot == NO_SLOT else self.states[slot]) == histories[start][:-1], "a stale state is read"
        self.states |= written

    def _read(self, tables, length, read):
        """The tokens before a position, once each pool is seen to hold all of them that it will attend to."""
        size, history = self.limits.page_size, []
        for position in range(length):
            digest, tokens = hash(tuple(history)), set()
            for pool, table in tables.items():
                if pool is None or length - position < pool:
                    slot = table[position // size], position % size
                    assert slot[0] != NO_PAGE, "a page that was freed is read"
                    assert self.slots[pool][slot][1] == digest, "a page holds another text's state"
                    tokens.add(self.slots[pool][slot][0])
                    read[pool].add(slot)
            assert len(tokens) == 1, "two pools hold different tokens"
            history += tokens
        return history

    def _tap(self, tap, histories):
        return Drawn(
            -1, hidden=tuple([hidden_state(histories[row], depth) for row in tap.rows] for depth in tap.depths)
        )

    def _draw(self, draw, history):
        token = self.choose(history, draw.key)
        while draw.mask is not None and not draw.mask[0] >> token & 1:
            token = (token + 1) % 32
        logprobs = None if draw.logprobs is None else Logprobs(-0.1, {})
        return Drawn(token, logprobs, np.array([hash(tuple(history)) % 1000]) if draw.keep_logits else None)
