"""Recurrent state in the scheduler. The fake back end fails on a state that is stale, overwritten or written twice."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.test_scheduler import (
    alone,
    assert_no_page_is_held,
    drawn,
    eager,
    finish,
    modes,
    play,
    retained,
    scripts,
    start,
    steps,
)
from tests.support.fake_backend import FakeBackend, next_token
from unstall import UnstallWarning
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request
from unstall.engine.state.boundaries import ControlTokens

OPEN, CLOSE, THINK, NEWLINE, SYSTEM, USER, ASSISTANT = range(40, 47)
CHAT = ControlTokens(frozenset([CLOSE]), frozenset([OPEN, CLOSE, THINK]))
REPLY = [OPEN, ASSISTANT, NEWLINE, THINK, NEWLINE]
ahead = pytest.mark.parametrize("runs_ahead", [False, True])


def message(role, text):
    return [OPEN, role, NEWLINE, *text, CLOSE, NEWLINE]


def chat_loop(drafter=None, retain=10_000, **limits):
    backend = FakeBackend(**{"page_size": 16, "pages": 400, "step_tokens": 64, "slots": 12, **limits})
    return Loop(backend, retain, drafter and eager(drafter), CHAT)


def run(loop, prompt, new_tokens=6):
    sequence, events = start(loop, Request(prompt, new_tokens))
    finish(loop)
    assert drawn(events) == alone(sequence.request)
    return sequence


@pytest.mark.filterwarnings("ignore:The draft model's KV cache is full", "ignore:Some sequences must wait")
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    scripts,
    st.sampled_from([(8, {}), (11, {}), (64, {}), (64, {6: 8}), (64, {6: 24})]),
    st.sampled_from([2, 3, 5, 8, 40]),
    st.sampled_from([0, 2, 6, 40]),
    steps,
    modes,
    retained,
)
def test_whatever_happens_each_gets_its_own_tokens_and_no_slot_leaks(script, pools, slots, small, step, mode, retain):
    backend = FakeBackend(4, pools[0], *step, runs_ahead=mode == "ahead", windows=pools[1], slots=slots)
    controls = ControlTokens(frozenset([2]), frozenset([1]))
    play(script, backend, FakeBackend(3, 24, slots=small), mode, retain, controls)


@ahead
@pytest.mark.parametrize("windows", [{}, {8: 24}])
def test_a_next_turn_goes_on_from_the_old_replys_header_when_its_reasoning_is_dropped(windows, runs_ahead):
    loop, history, before = chat_loop(runs_ahead=runs_ahead, windows=windows), [], None
    for turn in range(12):
        history += message(USER, [turn] * 7)
        sequence = run(loop, history + REPLY, new_tokens=20)
        assert sequence.cached_tokens == (before - 2 if turn else 0)
        history, before = history + message(ASSISTANT, sequence.tokens[-3:]), len(history + REPLY)
    assert_no_page_is_held(loop)


@ahead
def test_a_next_turn_that_repeats_the_reply_goes_on_from_its_end(runs_ahead):
    loop = chat_loop(runs_ahead=runs_ahead)
    before = run(loop, message(USER, [1]) + REPLY)
    for turn in range(6):
        length, before = len(before.tokens), run(loop, before.tokens + message(USER, [turn]) + REPLY)
        assert before.cached_tokens == length - 1


@pytest.mark.parametrize("slots", [8, 12])
def test_other_chats_reuse_a_system_prompt_after_a_long_chat_and_all_at_once(slots):
    loop, system = chat_loop(slots=slots), message(SYSTEM, [5] * 30)
    history = list(system)
    for turn in range(10):
        history += message(USER, [turn] * 40)
        history += message(ASSISTANT, run(loop, history + REPLY).tokens[-3:])
    others = [start(loop, Request(system + message(USER, [20 + chat]) + REPLY, 3))[0] for chat in range(2)]
    finish(loop)
    assert [other.cached_tokens for other in others] == [len(system) - 1] * 2


@pytest.mark.parametrize("shared", [70, 90, 100])
def test_prompts_with_no_messages_are_reused_from_where_two_have_parted(shared):
    loop = chat_loop()
    cached = [run(loop, [3] * shared + [own] * 20).cached_tokens for own in range(4, 8)]
    assert cached == [0, 0, shared // 16 * 16, shared // 16 * 16]


def test_a_second_question_about_a_long_document_reuses_most_of_it():
    loop = chat_loop()
    first, second = (run(loop, message(USER, [3] * 600 + [question] * 20) + REPLY, 1) for question in (4, 5))
    assert second.cached_tokens == len(first.request.prompt) - 384


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_a_rejected_draft_is_rolled_back_with_nothing_computed_again_and_no_snapshot_lost(drafter):
    def sometimes_wrong(history, key):
        return next_token(history, key) if len(history) % 3 else 0

    small = FakeBackend(16, 400, 64, choose=sometimes_wrong, slots=12)
    loop = chat_loop(LookupDrafter() if drafter == "lookup" else ModelDrafter(small, 1000, 50, 10_000, CHAT), slots=8)
    system = message(SYSTEM, [5] * 30)
    sequence = run(loop, system + message(USER, [1]) + REPLY, new_tokens=150)
    rejected = sequence.drafted_tokens - sequence.accepted_tokens
    assert sequence.accepted_tokens > 10 and rejected > 10
    assert loop.backend.tokens_computed == len(sequence.tokens) - 1 + rejected
    if drafter == "model":
        assert sum(step.positions[0] <= len(sequence.request.prompt) - 1 for step in small.steps) == 1
        assert max(len(step.tokens) for step in small.steps[1:]) <= 3
    assert run(loop, system + message(USER, [2]) + REPLY).cached_tokens == len(system) - 1


@ahead
def test_a_preempted_sequence_starts_again_from_a_snapshot(runs_ahead):
    loop = chat_loop(runs_ahead=runs_ahead, page_size=4, pages=36)
    requests = [Request(message(USER, [own] * 30) + REPLY, 36) for own in (1, 2)]
    started = [start(loop, request) for request in requests]
    finish(loop)
    assert [drawn(events) for _, events in started] == list(map(alone, requests))
    positions = [int(step.positions[row]) for step in loop.backend.steps for row in step.starts[:-1]]
    assert positions.count(0) == 2 and 2 * 75 < loop.backend.tokens_computed <= 2 * 75 + 38


@ahead
def test_sequences_wait_for_slots_and_take_none_from_each_other(runs_ahead):
    loop = chat_loop(runs_ahead=runs_ahead, slots=11)
    requests = [Request([own] * (3 + 9 * own % 80), 5 + own % 7) for own in range(20)]
    for request in requests:
        start(loop, request)
    with pytest.warns(UnstallWarning, match="only 11 recurrent states.*state_slots") as caught:
        finish(loop)
    assert len(caught) == 1
    assert loop.backend.tokens_computed == sum(len(each.prompt) + each.max_new_tokens - 1 for each in requests)
    assert max(len(step.page_tables) for step in loop.backend.steps) == 4


@ahead
@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
def test_three_slots_for_each_sequence_are_enough(runs_ahead):
    loop = chat_loop(runs_ahead=runs_ahead, slots=18)
    started = [start(loop, Request(message(SYSTEM, [own]) + message(USER, [1]) + REPLY, 20)) for own in range(6)]
    finish(loop)
    assert all(drawn(events) == alone(sequence.request) for sequence, events in started)


@pytest.mark.parametrize(("retain", "touched"), [(0, 3), (10_000, 6 + 3)])
def test_only_as_many_slots_are_ever_touched_as_the_budget_of_snapshots_allows(retain, touched):
    backend = FakeBackend(16, 400, 64, slots=1000)
    backend.limits = replace(backend.limits, snapshots=6)
    loop = Loop(backend, retain, controls=CHAT)
    for own in range(30):
        run(loop, message(USER, [own]) + REPLY)
    assert len(backend.states) <= touched + bool(retain)


@pytest.mark.parametrize(
    ("prompt", "boundaries"),
    [
        ([1], []),
        ([OPEN, 1, 2, 3], [3]),  # a BOS opens no reply
        ([1] * 1000, [999, 616]),
        (message(USER, [1]) + REPLY, [9]),
        (message(USER, [1]) + REPLY[:3], [8, 6]),
        (message(SYSTEM, [1] * 5) + message(USER, [2]) + REPLY, [19, 9]),
        (message(SYSTEM, [1]) + message(USER, [2] * 70) + message(USER, [3]) + REPLY, [90, 5, 80]),
        ([OPEN, *[1] * 20, OPEN, *[2] * 40, OPEN, 3, THINK, 4], [64, 21]),  # no message is closed
    ],
)
def test_boundaries(prompt, boundaries):
    assert CHAT.boundaries(prompt) == boundaries
