"""Drafts from a small model, which follows each sequence through a loop of its own."""

import math
from dataclasses import replace

from unstall.backends.protocol import Backend
from unstall.core.errors import warn
from unstall.engine.batch import Batch
from unstall.engine.draft_costs import MAX_DRAFTS
from unstall.engine.loop import Loop
from unstall.engine.sequence import Event, Sequence
from unstall.engine.speculation import Draft, Guess
from unstall.engine.state.boundaries import ControlTokens
from unstall.engine.state.manager import Manager
from unstall.ir.step import Drawn


def guess_of(drawn: Drawn) -> Guess:
    """For a small model's draw, with `logprobs=0`. Its best token is the target's more often than it believes."""
    assert drawn.logprobs is not None
    belief = min(math.exp(drawn.logprobs.logprob), 0.99)
    return Guess(drawn.token, 0.05 + 1.5 * belief / (1 - belief))


class ModelDrafter:
    depth: int | None = None

    def __init__(
        self, backend: Backend, context: int, vocabulary: int, retain_tokens: int, controls: ControlTokens | None = None
    ) -> None:
        """`vocabulary` counts the ids that both models have; either may pad its own with unused rows."""
        self._loop = Loop(backend, retain_tokens, controls=controls)
        self._context = context
        self._vocabulary = vocabulary
        self._followers: dict[Sequence, Sequence] = {}
        self._events: dict[Sequence, Event] = {}
        self._room: dict[Manager, int] = {}  # what this round of guesses has not yet promised

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        for leader in [leader for leader in self._followers if leader.ended]:
            self._drop(leader)
        self._events = {}
        self._room = {manager: manager.room_to_stay() for manager in self._loop.scheduler.cache.managers}
        followers = [self._follow(draft) if self._has_room(draft) else None for draft in drafts]
        while self._loop.step():
            pass
        return [self._read(self._events.get(follower)) if follower else None for follower in followers]

    def observe(self, batch: Batch, drawn: list[Drawn]) -> None:
        """A follower catches up only when it is asked to guess."""

    def restart(self) -> None:
        self._loop.restart()
        for follower in list(self._loop.scheduler.sequences):
            self._loop.scheduler.release(follower)
        self._followers = {}

    def release_memory(self) -> None:
        self.restart()
        self._loop.release_memory()

    def close(self) -> None:
        self._loop.close()

    def _drop(self, leader: Sequence) -> None:
        self._loop.scheduler.release(self._followers.pop(leader))

    def _has_room(self, draft: Draft) -> bool:
        """Followers that took pages from each other would read their whole texts again for every guess."""
        leader, guesses = draft.sequence, len(draft.tokens)
        follower, room = self._followers.get(leader), self._room
        length = min(len(leader.tokens) + MAX_DRAFTS, self._context)
        held = {manager: manager.held(follower) if follower else 0 for manager in room}
        growth = {manager: max(0, manager.needed_to_stay(length, guesses) - held[manager]) for manager in room}
        # A newcomer leaves the others a page each to grow into.
        spare = 0 if any(held.values()) else len(self._followers)
        if all(growth[manager] + spare <= max(0, room[manager]) for manager in room):
            self._room = {manager: room[manager] - growth[manager] for manager in room}
            return True
        if guesses:  # only this draft is shorter
            return False
        warn("The draft model's KV cache is full, so some sequences go without drafts. Load with more cache_tokens.")
        if follower:
            self._room = {manager: room[manager] + held[manager] for manager in room}
            self._drop(leader)
        return False

    def _follow(self, draft: Draft) -> Sequence | None:
        leader = draft.sequence
        tokens = leader.tokens + draft.tokens
        if len(tokens) > self._context:
            warn(
                f"Drafting stops at {self._context:,} tokens, the draft model's context. Use one with a longer context."
            )
            return None
        follower = self._followers.get(leader)
        # A follower differs from its leader only in guesses that did not hold, which are its last tokens.
        keep = max(0, min(len(follower.tokens), len(tokens)) - MAX_DRAFTS - 1) if follower else 0
        if max(tokens[keep:]) >= self._vocabulary or (follower and follower.ended):
            return None
        if follower is None:
            follower = self._followers[leader] = self._new_follower(leader, tokens)
            follower.first_guess = len(leader.tokens)
            self._loop.scheduler.add(follower)
            return follower
        while keep < min(len(follower.tokens), len(tokens)) and follower.tokens[keep] == tokens[keep]:
            keep += 1
        follower.first_guess = len(leader.tokens)
        self._loop.scheduler.steer(follower, tokens[keep:], keep)
        return follower

    def _new_follower(self, leader: Sequence, tokens: list[int]) -> Sequence:
        # The leader's sampling and key give both models the same noise, so that they often draw the same token.
        asked = leader.request
        bias = asked.bias if asked.bias and asked.bias.token_ids.max() < self._vocabulary else None
        request = replace(
            asked,
            end_tokens=frozenset(token for token in asked.end_tokens if token < self._vocabulary),
            bias=bias,
            rule=None,
            logprobs=0,
            keep_logits=False,
            keep_scores=False,
            score_prompt=False,
            claim=None,
            follows=None,
            steered=True,
            depths=(),
        )
        return Sequence(request, lambda event: self._events.update({event.sequence: event}), tokens)

    def _read(self, event: Event | None) -> Guess | None:
        if event and event.error:
            warn(f"The draft model failed, so this generation goes on without it: {event.error}")
        drawn = event and event.drawn
        if not drawn or not drawn.logprobs or drawn.token >= self._vocabulary:
            return None
        return guess_of(drawn)
