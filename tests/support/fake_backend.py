"""A back end with no arithmetic, whose draws depend on everything that the scheduler must get right."""

import numpy as np

from tests.support.reference import Done
from unstall.ir.step import Drawn, Limits, Logprobs
from unstall.placement.report import Placement


def next_token(history, key=0):
    """Mostly a function of the last token, so that drafts often hold, but now and then of the whole history."""
    digest = hash((key, *history))
    return digest // 8 % 12 if digest % 4 == 0 else (history[-1] * 5 + 1) % 12


class FakeBackend:
    """Each slot holds a token and a digest of all before it, so a stale, shared or miscopied page is caught."""

    def __init__(self, page_size=4, pages=64, step_tokens=16, step_draws=8, runs_ahead=False, choose=next_token):
        self.limits = Limits(page_size, pages, step_tokens, step_draws, runs_ahead)
        self.placement = Placement("native", (), page_size * pages, 0)
        self.choose = choose
        self.before_step = lambda step: None
        self.slots = {}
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
        assert step.page_tables.max() < self.limits.pages
        assert self.limits.runs_ahead or step.tokens.min() >= 0
        self.before_step(step)
        self.steps.append(step)
        size = self.limits.page_size
        for source, target in step.copies:
            self.slots.update({(target, slot): self.slots.get((source, slot)) for slot in range(size)})
        histories, written = {}, {}
        for table, start, stop in zip(step.page_tables.tolist(), step.starts, step.starts[1:], strict=False):
            history = []
            for position in range(step.positions[start]):
                token, digest = self.slots[table[position // size], position % size]
                assert digest == hash(tuple(history)), "a page holds another text's state"
                history.append(token)
            for row in range(start, stop):
                assert step.positions[row] == len(history)
                token = int(step.tokens[row]) if step.tokens[row] >= 0 else self.previous[~step.tokens[row]].token
                slot = table[len(history) // size], len(history) % size
                assert slot not in written, "two sequences write one slot"
                written[slot] = token, hash(tuple(history))
                histories[row] = history = [*history, token]
        self.slots.update(written)
        self.previous = [self._draw(draw, histories[draw.row]) for draw in step.draws]
        return Done(self.previous)

    def close(self):
        self.closed = True

    def _draw(self, draw, history):
        token = self.choose(history, draw.key)
        while draw.mask is not None and not draw.mask[0] >> token & 1:
            token = (token + 1) % 32
        logprobs = None if draw.logprobs is None else Logprobs(-0.1, {})
        return Drawn(token, logprobs, np.array([hash(tuple(history)) % 1000]) if draw.keep_logits else None)
