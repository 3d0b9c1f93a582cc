"""Callers who feed a text a few tokens at a time, with only a claim on the prefix cache between their calls."""

from weakref import ref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.test_scheduler import assert_no_page_is_held, drawn, finish, start
from tests.support.fake_backend import FakeBackend, next_token
from unstall import UnstallWarning
from unstall.engine.loop import Loop
from unstall.engine.sequence import Claim, Request

DENSE, WINDOWED, HYBRID = {}, {"windows": {6: 30}}, {"slots": 12}
KINDS = [DENSE, WINDOWED, HYBRID, WINDOWED | HYBRID]
kinds = pytest.mark.parametrize("kind", KINDS, ids=["dense", "windowed", "hybrid", "both"])
EMPTY = [], Claim()


def feed(loop, *rows):
    """Each row is what a caller holds, its text and claim, and some more tokens. Returns what they hold then."""
    claims = [Claim() for _ in rows]
    requests = [
        Request(text + new, 1, score_prompt=True, score_from=len(text), claim=ref(claim), follows=ref(old))
        for ((text, old), new), claim in zip(rows, claims, strict=True)
    ]
    started = [start(loop, request) for request in requests]
    finish(loop)
    for request, (_, events) in zip(requests, started, strict=True):
        lengths = range(request.score_from + 1, len(request.prompt) + 1)
        assert drawn(events) == [next_token(request.prompt[:length]) for length in lengths]
    return [(request.prompt, claim) for request, claim in zip(requests, claims, strict=True)]


def cost(loop, *rows):
    before = loop.backend.tokens_computed
    feed(loop, *rows)
    return loop.backend.tokens_computed - before


@kinds
@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("retain", [0, 8, 1000])
def test_each_call_computes_only_its_new_tokens_however_little_is_retained_for_others(kind, runs_ahead, retain):
    loop = Loop(FakeBackend(runs_ahead=runs_ahead, **kind), retain)
    rows = feed(loop, (EMPTY, [1]), (EMPTY, [2, 3] * 3), (EMPTY, [4] * 20))
    for step in range(20):
        rows = feed(loop, *((row, [step] * (1 + step % 3 // 2)) for row in rows))
        assert loop.scheduler.cache.held_tokens == 0
    assert loop.backend.tokens_computed == sum(len(text) for text, _ in rows)
    assert_no_page_is_held(loop)


@kinds
def test_a_loop_pushes_out_neither_the_prefix_that_it_began_with_nor_another_prompt(kind):
    loop = Loop(FakeBackend(**kind), 40)
    other = Request([9] * 9, 1)
    start(loop, other)
    (prefix,) = feed(loop, (EMPTY, [1, 2, 3, 4, 5, 6]))
    row = prefix
    for step in range(30):
        (row,) = feed(loop, (row, [step]))
    assert cost(loop, (prefix, [7]), (prefix, [8])) == 2
    sequence, _ = start(loop, other)
    finish(loop)
    assert sequence.cached_tokens == 8


@pytest.mark.parametrize("kind", [DENSE, WINDOWED], ids=["dense", "windowed"])
def test_a_text_can_be_cut_anywhere(kind):
    loop = Loop(FakeBackend(**kind), 0)
    ((text, claim),) = feed(loop, (EMPTY, list(range(15))))
    for length in range(15, 0, -1):
        assert cost(loop, ((text[:length], claim), [20])) == 1


def test_a_hybrid_goes_back_to_where_the_last_call_began():
    loop = Loop(FakeBackend(**HYBRID), 0)
    (row,) = feed(loop, (EMPTY, list(range(9))))
    for _ in range(5):
        (row,) = feed(loop, (row, [1, 2, 3, 4]))
        before = loop.backend.tokens_computed
        (row,) = feed(loop, ((row[0][:-3], row[1]), [5]))
        assert loop.backend.tokens_computed - before == 2


@kinds
@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("ending", ["length", "stop", "steered"])
def test_a_generation_is_claimed_up_to_its_last_token(kind, runs_ahead, ending):
    loop = Loop(FakeBackend(runs_ahead=runs_ahead, **kind), 0)
    ends, claim = frozenset(range(12) if ending == "stop" else ()), Claim()
    request = Request([1, 2, 3, 4, 5], 6, end_tokens=ends, steered=ending == "steered", claim=ref(claim))
    sequence, events = start(loop, request)
    finish(loop)
    loop.scheduler.release(sequence)
    *text, last = request.prompt + drawn(events)
    assert cost(loop, ((text, claim), [last])) == 1


@kinds
def test_a_claim_gives_way_to_a_prompt_that_needs_every_page_and_is_computed_again(kind):
    loop = Loop(FakeBackend(pages=16, **kind), 1000)
    (row,) = feed(loop, (EMPTY, [1] * 41))
    feed(loop, (EMPTY, [2] * 64))
    with pytest.warns(UnstallWarning, match="computed again.*cache_tokens"):
        assert cost(loop, (row, [3])) == 42


def test_what_a_claim_kept_goes_once_it_has_lapsed():
    loop = Loop(FakeBackend(), 0)
    feed(loop, (EMPTY, [1] * 41))
    start(loop, Request([2], 1))
    finish(loop)
    assert not loop.scheduler.cache.managers[0].pool.remembered


moves = st.tuples(st.integers(0, 7), st.integers(0, 6), st.lists(st.integers(0, 2), min_size=1, max_size=7))


@pytest.mark.filterwarnings("ignore:The tokens of a cache", "ignore:Some sequences must wait")
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.lists(moves, min_size=1, max_size=3), st.integers(0, 7)), min_size=4, max_size=14),
    st.sampled_from([*KINDS, {"windows": {6: 8}}, {"slots": 2}, {"slots": 4, "windows": {5: 12, 11: 14}}]),
    st.sampled_from([11, 64]),
    st.sampled_from([0, 8, 1000]),
    st.booleans(),
)
def test_however_claims_are_cut_shared_and_dropped_each_call_gets_its_own_logits(script, kind, pages, retain, ahead):
    loop = Loop(FakeBackend(pages=pages, runs_ahead=ahead, **kind), retain)
    held = [EMPTY]
    for calls, luck in script:
        rows = []
        for index, cut, new in calls:
            text, claim = held[index % len(held)]
            rows.append(((text[: min(30, len(text) - max(0, cut - 3))], claim), new))
        if luck == 0:
            loop.restart()
        elif luck < 4:  # an ordinary prompt that begins alike, and may be cancelled
            ((text, old), new), claim = rows[0], Claim()
            sequence, _ = start(loop, Request(text + new, 5, claim=ref(claim) if luck > 1 else None, follows=ref(old)))
            loop.step()
            if luck == 3:
                loop.scheduler.release(sequence)
                held.append((sequence.tokens, claim))
        held = [*feed(loop, *rows), *held][: luck + 1]
    assert_no_page_is_held(loop)
