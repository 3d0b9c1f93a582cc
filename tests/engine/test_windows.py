"""Sliding-window layers give their pages back, and prompts are still reused."""

import random

import pytest

from tests.engine.test_scheduler import EagerSpeculation, alone, assert_no_page_is_held, drawn, finish, start
from tests.support.fake_backend import FakeBackend
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request
from unstall.ir.step import NO_PAGE, Drawn
from unstall.ir.stores import KeyValues, window_tokens

WINDOW, CONTEXT, PAGE = 1024, 16384, 32  # Gemma 3's window


class CountingBackend(FakeBackend):
    """Checks no slot, which at these lengths would take minutes."""

    def submit(self, step):
        self.steps.append(step)
        self.previous = [Drawn(int(step.positions[draw.row]) % 7) for draw in step.draws]
        return self

    def result(self):
        return self.previous


def gemma(cache_tokens=CONTEXT, retain=CONTEXT):
    tokens = window_tokens([KeyValues(0, 1, 1, "operand", WINDOW)], cache_tokens, CONTEXT)[WINDOW]
    return Loop(CountingBackend(PAGE, cache_tokens // PAGE, 256, 128, windows={WINDOW: tokens // PAGE}), retain)


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def run(loop, prompt, new_tokens=1):
    before = loop.backend.tokens_computed
    sequence, _ = start(loop, Request(prompt, new_tokens))
    finish(loop, limit=20_000)
    assert sequence.new_tokens == new_tokens
    assert loop.backend.tokens_computed - before == len(sequence.tokens) - 1 - sequence.cached_tokens
    return sequence


def whole_pages(length):
    return length // PAGE * PAGE


@pytest.mark.parametrize(("prompt", "new_tokens"), [(CONTEXT - 200, 200), (200, CONTEXT - 200)])
def test_a_whole_context_touches_under_30_percent_of_the_bytes_even_in_a_large_cache(prompt, new_tokens):
    loop = gemma(64 * CONTEXT)
    run(loop, text(prompt, 0), new_tokens)
    touched = (max(step.windows[WINDOW].tables.max() for step in loop.backend.steps) + 1) * PAGE
    assert (CONTEXT + 5 * touched) / (6 * CONTEXT) <= 0.3  # five layers in six have the window
    assert_no_page_is_held(loop)


@pytest.mark.parametrize("cache_tokens", [CONTEXT, 64 * CONTEXT])
@pytest.mark.parametrize(("system", "reply"), [(300, 3000), (3000, 1), (3000, 3000)])
def test_a_system_prompt_is_reused_however_far_the_first_reply_ran(cache_tokens, system, reply):
    loop, shared = gemma(cache_tokens), text(system, 0)
    run(loop, shared + text(200, 1), reply)
    for seed in (2, 3):
        assert run(loop, shared + text(200, seed), 500).cached_tokens == whole_pages(system)


def test_a_short_system_prompt_before_a_long_document_is_reused_where_there_is_room():
    loop, shared = gemma(64 * CONTEXT), text(700, 0)
    assert [run(loop, shared + text(6000, seed)).cached_tokens for seed in (1, 2)] == [0, whole_pages(700)]


@pytest.mark.parametrize("cache_tokens", [CONTEXT, 64 * CONTEXT])
def test_any_shared_prompt_is_reused_once_two_prompts_have_parted_at_its_end(cache_tokens):
    loop, shared = gemma(cache_tokens), text(3000, 0)
    cached = [run(loop, shared + text(5000, seed), 10).cached_tokens for seed in range(1, 6)]
    assert cached[2:] == [whole_pages(3000)] * 3


@pytest.mark.parametrize("cache_tokens", [CONTEXT, 64 * CONTEXT])
@pytest.mark.parametrize("reply", [20, 1500])
@pytest.mark.parametrize("keeps_reply", [True, False])
def test_each_turn_of_a_chat_reuses_the_last_even_if_the_template_rewrites_the_reply(cache_tokens, reply, keeps_reply):
    loop, prompt, common = gemma(cache_tokens), text(900, 0), 0
    for turn in range(1, 5):
        sequence = run(loop, prompt, reply)
        assert sequence.cached_tokens == whole_pages(common)
        common = len(sequence.tokens) - 1 if keeps_reply else len(prompt) - 3
        prompt = sequence.tokens[:common] + text(600, turn)


def test_prompts_that_arrive_together_compute_a_long_system_prompt_once():
    loop, shared = gemma(64 * CONTEXT), text(8000, 0)
    for seed in range(1, 5):
        start(loop, Request(shared + text(32, seed), 1))
    finish(loop)
    assert loop.backend.tokens_computed < 8000 + 4 * 256


def test_more_sequences_than_windows_take_turns_and_recompute_little():
    loop = gemma(retain=0)
    started = [start(loop, Request(text(1500, seed), 300)) for seed in range(6)]
    finish(loop)
    assert all(len(events) == 300 for _, events in started)
    assert loop.backend.tokens_computed == 6 * 1799


def small(**limits):
    return FakeBackend(4, 64, windows={6: 20}, **limits)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_fork_shares_the_window_unless_that_has_gone_and_then_it_recomputes(runs_ahead):
    loop = Loop(small(runs_ahead=runs_ahead), retain_tokens=0)
    parent, _ = start(loop, Request(text(30, 0), 60))
    while parent.new_tokens < 40:
        loop.step()
    near, far = (start(loop, parent.request, parent, parent.tokens[:length]) for length in (66, 31))
    assert (near[0].stored, far[0].stored) == (65, 0)
    finish(loop)
    assert near[0].tokens == far[0].tokens == parent.tokens == parent.request.prompt + alone(parent.request)
    assert_no_page_is_held(loop)


def test_equal_prompts_longer_than_the_window_are_computed_once_even_by_those_that_queue():
    loop = Loop(FakeBackend(4, 200, 16, 2, windows={6: 60}), retain_tokens=0)
    first, _ = start(loop, Request(text(41, 0), 40))
    others = [start(loop, first.request, parent=first) for _ in range(5)]
    finish(loop)
    assert all(drawn(events) == alone(first.request) for _, events in others)
    assert loop.backend.tokens_computed == 40 + 6 * 40


def test_a_sequence_that_is_steered_back_past_its_window_recomputes():
    loop = Loop(small(), retain_tokens=0)
    sequence, events = start(loop, Request(text(60, 0), 9, steered=True))
    for keep, computed in ((45, 1), (20, 21)):
        finish(loop)
        before = loop.backend.tokens_computed
        loop.scheduler.steer(sequence, [5], keep)
        finish(loop)
        assert loop.backend.tokens_computed - before == computed
        assert drawn(events[-1:]) == alone(Request(sequence.tokens, 1))


def test_a_draft_model_with_a_window_takes_its_guesses_back_without_reading_the_text_again():
    drafts = small()
    loop = Loop(small(), 0, EagerSpeculation(ModelDrafter(drafts, 256, 12, 0)))
    drafts.choose = lambda history, key: (history[-1] * 5 + 1) % 12
    sequence, events = start(loop, Request([1] * 40, 100))
    finish(loop)
    assert drawn(events) == alone(sequence.request)
    assert 0 < sequence.accepted_tokens < sequence.drafted_tokens
    assert sum(step.positions[0] == 0 for step in drafts.steps) == 1


def test_the_fake_back_end_notices_a_page_that_is_freed_too_soon(monkeypatch):
    def one_page_late(self, full_pages):
        return self._first_read(full_pages * 4) + 1

    monkeypatch.setattr("unstall.engine.state.window.WindowPages._first_held", one_page_late)
    loop = Loop(small(), retain_tokens=0)
    _, events = start(loop, Request([1], 30))
    finish(loop)
    assert "freed" in str(events[-1].error)


def test_a_step_names_only_the_pages_that_are_held():
    loop = Loop(small(), retain_tokens=0)
    run(loop, [1], 100)
    assert (loop.backend.steps[-1].windows[6].tables != NO_PAGE).sum() == 7  # 5 + 16 tokens, and the page being written


def test_a_pool_that_cannot_hold_one_window_is_refused():
    with pytest.raises(ValueError, match="needs more than"):
        Loop(FakeBackend(windows={6: 7}), retain_tokens=0)


@pytest.mark.parametrize("page_size", [16, 32])
@pytest.mark.parametrize("window", [1, 7, 32, 33, 1024, 4096])
def test_planned_pools_hold_two_sequences_and_a_step(page_size, window):
    tokens = window_tokens([KeyValues(0, 1, 1, "operand", window)], CONTEXT, CONTEXT)[window]
    backend = FakeBackend(page_size, CONTEXT // page_size, 256, 8, windows={window: tokens // page_size})
    manager = Loop(backend, 0).scheduler.cache.managers[1]
    assert manager.room_to_stay() >= 2 * manager.needed_to_stay(CONTEXT, 0)
