import sys
from collections import defaultdict
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_backend import FakeBackend, hidden_state, next_token
from unstall.core.errors import UnstallError
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request, Sequence
from unstall.engine.speculation import Speculation, _Calibration
from unstall.ir.sampling import NO_TOKEN, Sampling, derive_key

END = 7


class NoRepeats:
    def mask(self, tokens, drafts):
        tokens = tokens + drafts
        return np.array([0xFFF & ~(1 << tokens[-2 % len(tokens)])], np.uint32)


class Forcing:
    """Of every seven positions, the first four allow one token each."""

    def mask(self, tokens, drafts):
        tokens = tokens + drafts
        forced = (tokens[-1] + len(tokens)) % 12
        return np.array([1 << forced if len(tokens) % 7 < 4 else 0xFFF], np.uint32)


class Hopeful(_Calibration):
    def chance(self, odds):
        return max(super().chance(odds), 0.5)


class EagerSpeculation(Speculation):
    """Believes that drafts cost nothing and often hold, so that these tests do not depend on a clock."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._calibrations = defaultdict(Hopeful)

    def propose(self, *arguments):
        for pace in self._paces.values():
            pace.guess_cost.value = 0.0
        return super().propose(*arguments)

    def observe(self, batch, drawn, seconds):
        super().observe(batch, drawn, self._model_seconds + 1 + 0.01 * len(batch.step.tokens))


def eager(drafter):
    return EagerSpeculation(None, lookup=drafter) if isinstance(drafter, LookupDrafter) else EagerSpeculation(drafter)


def alone(request):
    tokens = list(request.prompt)
    while len(tokens) - len(request.prompt) < request.max_new_tokens:
        token = next_token(tokens, derive_key(request.key, len(tokens) - 1) if request.sampling.temperature else 0)
        while request.rule and not request.rule.mask(tokens, [])[0] >> token & 1:
            token = (token + 1) % 32
        tokens.append(token)
        if token in request.end_tokens:
            break
    return tokens[len(request.prompt) :]


def start(loop, request, parent=None, tokens=None):
    events = []
    sequence = Sequence(request, events.append, list(tokens or request.prompt), parent)
    loop.scheduler.add(sequence)
    return sequence, events


def finish(loop, limit=5000):
    for _ in range(limit):
        if not loop.step():
            return
    pytest.fail("the loop does not end")


def drawn(events):
    return [event.drawn.token for event in events]


def assert_no_page_is_held(loop):
    for manager in loop.scheduler.cache.managers:
        pool = manager.pool
        assert pool.available == pool.total and not (
            manager.holdings if hasattr(manager, "holdings") else manager.tables
        )
        assert sorted(pool.take() for _ in range(pool.total)) == list(range(pool.total))


endings = st.lists(st.integers(0, 2), min_size=1, max_size=8)
requests = st.builds(
    Request,
    prompt=st.builds(lambda shared, own: [3] * shared + own, st.integers(0, 12), endings),
    max_new_tokens=st.integers(1, 12),
    sampling=st.sampled_from([Sampling(), Sampling(temperature=1.0)]),
    key=st.integers(0, 3),
    end_tokens=st.sampled_from([frozenset(), frozenset([END])]),
    rule=st.sampled_from([None, None, NoRepeats(), Forcing()]),
    keep_logits=st.just(True),
    score_prompt=st.sampled_from([False, False, False, True]),
)


def tapping(request, first, generates):
    request = replace(request, depths=(0, 2), hidden_from=first % len(request.prompt))
    return request if generates else replace(request, max_new_tokens=0, score_prompt=False, rule=None)


actions = st.one_of(
    st.tuples(st.just("arrive"), requests),
    st.tuples(st.just("arrive"), requests),
    st.tuples(st.just("arrive"), st.builds(tapping, requests, st.sampled_from([0, -1, 5]), st.booleans())),
    st.tuples(st.sampled_from(["step", "step", "cancel", "fork", "restart"]), st.integers(0, 6)),
)


scripts = st.lists(actions, min_size=4, max_size=30)
modes = st.sampled_from(["plain", "ahead", "lookup", "model", "both"])
steps = st.sampled_from([(3, 2), (16, 8)])
retained = st.sampled_from([0, 8, 1000])


@pytest.mark.filterwarnings("ignore:The draft model's KV cache is full")
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(scripts, st.sampled_from([8, 11, 64]), steps, modes, retained)
def test_whatever_arrives_or_is_cancelled_each_gets_its_own_tokens_and_no_page_leaks(script, pages, step, mode, retain):
    play(script, FakeBackend(4, pages, *step, runs_ahead=mode == "ahead"), FakeBackend(3, 12), mode, retain)


@pytest.mark.filterwarnings("ignore:The draft model's KV cache is full")
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    scripts,
    st.sampled_from([15, 64]),
    st.sampled_from([{1: 6}, {6: 8}, {6: 24}, {5: 12, 11: 14}]),
    st.sampled_from([(5, 2), (32, 8)]),
    modes,
    retained,
    st.sampled_from([0, 8, 1000]),
)
def test_the_same_holds_when_windows_give_their_pages_back(script, pages, windows, step, mode, retain, kept):
    def lengthened(request):
        *shared, last = request.prompt
        return replace(
            request, prompt=[*sorted(shared * 2)[::-1], last], max_new_tokens=request.max_new_tokens * 3 // 2
        )

    script = [(action, lengthened(value) if action == "arrive" else value) for action, value in script]
    backend = FakeBackend(4, pages, *step, runs_ahead=mode == "ahead", windows=windows)
    sizes = dict.fromkeys(["_START_TOKENS", "_QUESTION_TOKENS", "_LEAST_END_TOKENS"], kept)
    with patch.multiple("unstall.engine.state.window", **sizes):
        play(script, backend, FakeBackend(3, 40, windows={4: 20}), mode, retain)


def play(script, backend, small, mode, retain, controls=None):
    context = min(60, small.limits.pages * small.limits.page_size)
    model = ModelDrafter(small, context, 12, retain, controls) if mode in ("model", "both") else None
    lookup = LookupDrafter(remembers=retain > 0) if mode in ("lookup", "both") else None
    loop = Loop(backend, retain, EagerSpeculation(model, lookup=lookup) if model or lookup else None, controls)
    started, cancelled = [], set()
    for action, value in script:
        other = started[value % len(started)][0] if started and action != "arrive" else None
        if action == "arrive":
            started.append(start(loop, value))
        elif action == "step":
            for _ in range(value):
                loop.step()
        elif action == "restart":
            loop.restart()
        elif action == "fork" and other:
            started.append(start(loop, other.request, parent=other))
        elif action == "cancel" and other and not other.ended:
            cancelled.add(other)
            loop.scheduler.release(other)
    finish(loop)
    for sequence, events in started:
        request = sequence.request
        scored = len(request.prompt) - 1 if request.score_prompt else 0
        expected = alone(request)
        if sequence not in cancelled:
            assert events[-1].finish_reason == ("stop" if request.end_tokens & {*expected[-1:]} else "length")
            for index, depth in enumerate(request.depths):
                lengths = range(request.hidden_from + 1, len(request.prompt) + 1)
                states = [state for event in events if event.drawn.hidden for state in event.drawn.hidden[index]]
                assert states == [hidden_state(request.prompt[:length], depth) for length in lengths]
        events = [event for event in events if not event.drawn.hidden]
        assert drawn(events[scored:]) == (expected[: len(events[scored:])] if sequence in cancelled else expected)
        for length, event in enumerate(events[:scored], 1):
            assert event.drawn.logits == hash(tuple(request.prompt[:length])) % 1000
    assert_no_page_is_held(loop)


@pytest.mark.parametrize(
    ("pages", "windows", "slots"),
    [(11, {}, 0), (64, {}, 0), (63, {6: 8}, 0), (64, {6: 30}, 0), (63, {}, 2), (64, {}, 8)],
)
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_beams_fork_at_any_position_even_when_they_cannot_all_hold_pages(pages, windows, slots, runs_ahead):
    loop = Loop(FakeBackend(pages=pages, runs_ahead=runs_ahead, windows=windows, slots=slots), retain_tokens=100)
    request = Request([1, 2, 3] * 9, 12, steered=True)
    beams = [start(loop, request)]
    for _ in range(12):
        finish(loop)
        assert [events[-1].drawn.token for _, events in beams] == [next_token(beam.tokens) for beam, _ in beams]
        kept = beams[-1][0]
        children = [start(loop, request, kept, [*kept.tokens, token]) for token in (4, 5)]
        for beam, _ in beams[:-1]:
            loop.scheduler.release(beam)
        loop.scheduler.steer(kept, [6])
        beams = [beams[-1], *children]
    if pages == 64:
        assert loop.backend.tokens_computed == 27 + 3 * 11
    for beam, _ in beams:
        loop.scheduler.release(beam)
    assert_no_page_is_held(loop)


@pytest.mark.parametrize("length", [7, 8, 9])
def test_the_prefix_cache_reuses_whole_equal_pages_and_counts_them_truthfully(length):
    loop = Loop(FakeBackend(), retain_tokens=100)
    prefix = list(range(length))
    whole = length // 4 * 4
    cases = [
        ([*prefix, 1, 1], 0),
        ([*prefix, 2, 2], whole),
        (prefix, (length - 1) // 4 * 4),
        ([9, *prefix[1:], 1, 1], 0),
    ]
    for prompt, cached in cases:
        before = loop.backend.tokens_computed
        sequence, events = start(loop, Request(prompt, 1))
        finish(loop)
        assert drawn(events) == alone(sequence.request)
        assert sequence.cached_tokens == cached == len(prompt) - (loop.backend.tokens_computed - before)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("callers", [1, 3])
def test_a_next_turn_goes_on_from_the_last_position_that_was_computed(callers, runs_ahead):
    loop = Loop(FakeBackend(runs_ahead=runs_ahead), retain_tokens=100)
    before, _ = start(loop, Request(list(range(5)), 2))
    finish(loop)
    for _ in range(8):
        turns = [
            start(loop, Request([*before.tokens, caller], 3 + len(before.tokens) % 2)) for caller in range(callers)
        ]
        finish(loop)
        assert turns[0][0].cached_tokens == len(before.tokens) - 1
        assert all(drawn(events) == alone(sequence.request) for sequence, events in turns)
        before = turns[-1][0]
    assert_no_page_is_held(loop)


def test_remembered_pages_are_bounded_so_only_low_page_ids_are_ever_touched():
    loop = Loop(FakeBackend(pages=10_000), retain_tokens=16)
    for first in range(50):
        start(loop, Request([first] * 12, 4))
        finish(loop)
    assert max(step.page_tables.max() for step in loop.backend.steps) < 8


def test_several_completions_of_one_prompt_compute_it_once_without_the_prefix_cache():
    loop = Loop(FakeBackend(), retain_tokens=0)
    first, _ = start(loop, Request(list(range(11)), 3))
    for _ in range(3):
        start(loop, first.request, parent=first)
    finish(loop)
    assert loop.backend.tokens_computed == 10 + 4 * 3


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(("new_tokens", "copies"), [(1, 4), (1, 40), (2, 40), (9, 40)])
@pytest.mark.parametrize("slots", [0, 8])
def test_equal_prompts_are_computed_once_however_soon_the_first_ends(slots, new_tokens, copies, runs_ahead):
    loop = Loop(FakeBackend(runs_ahead=runs_ahead, slots=slots), retain_tokens=0)
    first, _ = start(loop, Request(list(range(41)), new_tokens))
    others = [start(loop, first.request, parent=first) for _ in range(copies - 1)]
    finish(loop)
    assert all(drawn(events) == alone(first.request) for _, events in others)
    assert loop.backend.tokens_computed == 40 + copies * new_tokens
    assert_no_page_is_held(loop)


def test_equal_prompts_are_computed_once_when_the_first_is_cancelled_half_way():
    loop = Loop(FakeBackend(), retain_tokens=0)
    first, _ = start(loop, Request(list(range(41)), 1))
    for _ in range(5):
        start(loop, first.request, parent=first)
    loop.step()
    loop.scheduler.release(first)
    finish(loop)
    assert loop.backend.tokens_computed == 40 + 5


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(("new_tokens", "steps"), [(1, 1), (3, 1), (5, 1), (6, 2), (21, 9)])
def test_a_run_of_forced_tokens_takes_one_step_and_each_is_reported_as_if_drawn(new_tokens, steps, runs_ahead):
    loop = Loop(FakeBackend(runs_ahead=runs_ahead), retain_tokens=0)
    sequence, events = start(loop, Request([1] * 7, new_tokens, rule=Forcing(), logprobs=0, keep_logits=True))
    finish(loop)
    assert drawn(events) == alone(sequence.request)
    for length, event in enumerate(events, 7):
        assert event.drawn.logprobs and event.drawn.logits == hash(tuple(sequence.tokens[:length])) % 1000
    assert (loop.steps, loop.backend.tokens_computed) == (steps, 6 + new_tokens)
    assert (sequence.drafted_tokens, sequence.accepted_tokens) == (0, 0)


def test_a_stream_flows_and_a_short_prompt_passes_while_a_long_prompt_is_read():
    loop = Loop(FakeBackend(pages=200), retain_tokens=0)
    _, stream = start(loop, Request([1], 100))
    loop.step()
    _, long = start(loop, Request([2] * 200, 1))
    _, short = start(loop, Request([3] * 3, 1))
    for _ in range(10):
        loop.step()
    assert (len(stream), len(short), len(long)) == (11, 1, 0)


def test_the_next_step_is_submitted_before_the_last_token_is_read():
    loop = Loop(FakeBackend(runs_ahead=True), retain_tokens=0)
    start(loop, Request([1, 2], 5))
    finish(loop)
    assert [step.tokens.tolist() for step in loop.backend.steps] == [[1, 2], [-1], [-1], [-1], [-1]]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_step_that_fails_ends_only_the_sequence_that_fails_alone(runs_ahead):
    loop = Loop(FakeBackend(runs_ahead=runs_ahead), retain_tokens=100)

    def run_out_of_memory(step):
        if 30 in step.tokens:
            raise MemoryError

    loop.backend.before_step = run_out_of_memory
    good = [start(loop, Request([token], 9)) for token in (1, 2)]
    loop.step()
    _, bad = start(loop, Request([30], 9))
    good.append(start(loop, Request([3], 9)))
    finish(loop)
    assert [type(event.error) for event in bad] == [MemoryError]
    assert all(drawn(events) == alone(sequence.request) for sequence, events in good)
    assert_no_page_is_held(loop)


def test_a_broken_rule_and_an_empty_distribution_each_end_only_their_own_sequence():
    class Broken:
        def mask(self, tokens, drafts):
            raise KeyError

    loop = Loop(FakeBackend(choose=lambda history, key: NO_TOKEN if history[0] == 30 else next_token(history)), 0)
    ruled, empty, (good, events) = (
        start(loop, request) for request in (Request([1], 4, rule=Broken()), Request([30], 4), Request([1], 4))
    )
    finish(loop)
    assert isinstance(ruled[1][-1].error, KeyError)
    assert isinstance(empty[1][-1].error, UnstallError)
    assert drawn(events) == alone(good.request)


def test_a_rule_that_breaks_under_speculation_does_not_fail_the_next_request():
    class BreaksLater:
        def mask(self, tokens, drafts):
            return [None, None][len(tokens + drafts)]

    loop = Loop(FakeBackend(), 0, Speculation(None, lookup=LookupDrafter()))
    _, broken = start(loop, Request([1], 9, rule=BreaksLater()))
    finish(loop)
    sequence, events = start(loop, Request([1, 2, 3], 4))
    finish(loop)
    assert isinstance(broken[-1].error, IndexError)
    assert drawn(events) == alone(sequence.request)


@pytest.mark.parametrize("pages", [6, 8, 10])
def test_a_sequence_that_loses_its_pages_with_a_draw_in_flight_does_not_draw_it_twice(pages):
    """Twins compute equal pages side by side, so the younger can start again at once from the older one's."""
    loop = Loop(FakeBackend(pages=pages, runs_ahead=True), retain_tokens=100)
    twins = [start(loop, Request([1, 2], 22)) for _ in range(2)]
    finish(loop)
    assert [drawn(events) for _, events in twins] == [alone(Request([1, 2], 22))] * 2


def test_the_work_of_a_step_does_not_grow_with_the_queue_when_the_cache_is_full():
    def lines_run(waiting):
        loop = Loop(FakeBackend(pages=8), retain_tokens=0)
        for _ in range(waiting):
            start(loop, Request([1] * 9, 20))
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(10):
                loop.step()
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(2000) < 2 * lines_run(20)


def test_a_paused_sequence_keeps_its_pages_when_taking_them_would_not_make_room():
    loop = Loop(FakeBackend(pages=8), retain_tokens=0)
    start(loop, Request([1] * 13, 10))
    paused, _ = start(loop, Request([2] * 3, 5, steered=True))
    start(loop, Request([3] * 30, 1))
    for _ in range(3):
        loop.step()
    assert paused.stored == 3
