"""What lookup guesses, and what it keeps."""

import gc
import random
import weakref

import numpy as np
import pytest

from tests.engine.test_scheduler import Forcing, alone, drawn, eager, finish, start
from tests.support.fake_backend import FakeBackend
from unstall.api.forcing import only
from unstall.engine import lookup
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.sequence import Request, Sequence
from unstall.engine.speculation import Draft

REPLY = random.Random(0).sample(range(100, 1000), k=100)


def guessed(drafter, sequence, count=1):
    draft = Draft(sequence)
    while len(draft.tokens) < count and (guess := drafter.guess([draft])[0]):
        draft.tokens.append(guess.token)
    return draft.tokens


def of(tokens):
    return Sequence(Request(list(tokens), 100), lambda event: None, list(tokens))


def reciting(drafter):
    """Its reply depends only on the prompt's first token, which leaves no other trace."""
    backend = FakeBackend(16, 32, 64, 32, choose=lambda history, key: REPLY[len(history)] + 1000 * history[0])
    return Loop(backend, 0, eager(drafter))


def reply(loop, first, second=0, tokens=40, **options):
    sequence, _ = start(loop, Request([first, second], tokens, **options))
    finish(loop)
    return sequence


def test_a_longer_match_beats_later_ones():
    assert guessed(LookupDrafter(), of([1, 2, 3, 4, 50, 51, 9, 4, 60, 8, 4, 60, 1, 2, 3, 4]), 2) == [50, 51]


def test_matches_of_one_length_vote():
    assert guessed(LookupDrafter(), of([7, 1, 50, 8, 1, 50, 9, 1, 60, 6, 1])) == [50]


def test_a_new_token_gets_no_guess():
    assert guessed(LookupDrafter(), of([1, 2, 3])) == []


def test_a_copy_resumes_after_a_token_was_replaced():
    drafter, sequence = LookupDrafter(), of(REPLY[:30] + REPLY[:12])
    assert guessed(drafter, sequence, 3) == REPLY[12:15]
    sequence.tokens += [REPLY[12], 5]
    assert guessed(drafter, sequence, 3) == REPLY[14:17]


@pytest.mark.parametrize("token", [0, 0xD800, 0xFFFF, 262_143])
def test_any_id_can_be_guessed(token):
    assert guessed(LookupDrafter(), of([1, 2, token, 1, 2])) == [token]


@pytest.mark.parametrize("remembers", [True, False])
def test_an_earlier_reply_is_drafted_from_only_if_replies_are_remembered(remembers):
    loop = reciting(LookupDrafter(remembers))
    first, second = reply(loop, 1, 2), reply(loop, 1, 3)
    assert second.tokens[2:] == first.tokens[2:] and first.drafted_tokens == 0
    assert second.accepted_tokens > 25 if remembers else second.drafted_tokens == 0


def test_a_cancelled_reply_is_remembered_and_releasing_memory_forgets_it():
    loop = reciting(LookupDrafter(remembers=True))
    cancelled, _ = start(loop, Request([1, 2], 90))
    while cancelled.new_tokens < 40:
        loop.step()
    loop.scheduler.release(cancelled)
    assert reply(loop, 1).accepted_tokens > 25
    loop.speculation.release_memory()
    assert reply(loop, 1).drafted_tokens == 0


def test_the_oldest_replies_are_forgotten_but_not_for_one_that_comes_again(monkeypatch):
    monkeypatch.setattr(lookup, "REMEMBERED", 100)
    loop = reciting(LookupDrafter(remembers=True))
    for first in (1, 2, 2, 2, 2):
        reply(loop, first)
    assert reply(loop, 1).accepted_tokens > 25
    for first in (3, 4, 5):
        reply(loop, first)
    assert reply(loop, 1).drafted_tokens == 0


def test_only_the_latest_tokens_of_a_long_text_are_searched(monkeypatch):
    monkeypatch.setattr(lookup, "REACH", 50)
    assert guessed(LookupDrafter(), of(REPLY + REPLY[:5])) == []
    assert guessed(LookupDrafter(), of(REPLY + REPLY[70:75])) == [REPLY[75]]


def test_an_end_token_gets_no_row():
    loop = reciting(LookupDrafter(remembers=True))
    *_, again = (reply(loop, 1, end_tokens=frozenset([REPLY[30] + 1000])) for _ in range(2))
    assert again.drafted_tokens == again.accepted_tokens > 20


def test_a_finished_sequence_is_let_go():
    loop = reciting(LookupDrafter(remembers=True))
    sequence = weakref.ref(reply(loop, 1))
    gc.collect()
    assert sequence() is None


def test_a_guess_that_the_rule_forbids_gives_way_to_a_shorter_match():
    sequence = of([3, 60, *[1, 2, 3, 50] * 5, 1, 2, 3])
    assert guessed(LookupDrafter(), sequence) == [50]
    assert LookupDrafter().guess([Draft(sequence, mask=~only(50, 64))])[0].token == 60


@pytest.mark.parametrize(("quoted", "token"), [([20], 30), ([20, 30], 40)])
def test_a_quoted_word_is_found_though_it_had_a_space_before_it(quoted, token):
    draft = Draft(of([21, 30, 40, 30, 41, 30, 41, 5, *quoted]), mask=np.full(2, 0xFFFFFFFF, np.uint32))
    assert LookupDrafter(spaced={20: 21}.get).guess([draft])[0].token == token


def test_guesses_go_on_after_tokens_that_the_rule_forces_and_each_mask_is_made_once():
    class Counted(Forcing):
        def mask(self, tokens, drafts):
            asked.append((loop.steps, len(drafts)))
            return super().mask(tokens, drafts)

    loop, asked = Loop(FakeBackend(16, 32, 64, 32), 0, eager(LookupDrafter(remembers=True))), []
    for _ in range(2):
        before = loop.steps
        sequence, events = start(loop, Request([1] * 7, 70, rule=Counted()))
        finish(loop)
    assert drawn(events) == alone(Request([1] * 7, 70, rule=Forcing())) and len(asked) == len(set(asked))
    # Thirty tokens are free, in ten runs. A step for each run would be the best without guesses after forced tokens.
    assert loop.steps - before < 10 and 20 < sequence.accepted_tokens <= sequence.drafted_tokens <= 30


def test_a_rule_that_breaks_while_a_draft_grows_ends_only_its_own_sequence():
    class BreaksOnDrafts:
        def mask(self, tokens, drafts):
            return [None][len(drafts)]

    backend = FakeBackend(16, 32, 64, 32, choose=lambda history, key: len(history) % 3)
    loop = Loop(backend, 0, eager(LookupDrafter()))
    _, broken = start(loop, Request([0, 1, 2] * 4, 30, rule=BreaksOnDrafts()))
    _, good = start(loop, Request([0, 1, 2] * 4, 30))
    finish(loop)
    assert [type(event.error) for event in broken if event.error] == [IndexError]
    assert drawn(good) == [0, 1, 2] * 10
