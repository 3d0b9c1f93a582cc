"""Bans that depend on the text so far: what they forbid, and what a mask costs."""

import random
import tracemalloc

import pytest

from unstall.hf.bans import Bans


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_repeats_are_banned_whatever_drafts_are_taken_back(size):
    rng, padding, tokens = random.Random(size), [0, 0], [1, 2]
    bans = Bans(padding + tokens, len(tokens), 32, {}, size, [])
    for _ in range(200):
        drafts = rng.choices(range(3), k=rng.randrange(5))
        text, mask = padding + tokens + drafts, bans.mask(tokens, drafts)
        start = text[len(text) - size + 1 :]
        repeats = {text[end] for end in range(size - 1, len(text)) if text[end - size + 1 : end] == start}
        assert {token for token in range(32) if mask is not None and not mask[0] >> token & 1} == repeats
        tokens += rng.choices(range(3), k=rng.randrange(3))


def test_a_mask_copies_nothing_as_long_as_the_text():
    tokens = [1, 2, 3] * 30_000
    bans = Bans(tokens[:3], 3, 32, {(1, 2): [5]}, 3, [7])
    bans.mask(tokens, [])
    tracemalloc.start()
    try:
        assert bans.mask(tokens, [1, 2])[0] == 0xFFFFFFFF - 2**3 - 2**5
        assert tracemalloc.get_traced_memory()[1] < len(tokens) // 4
    finally:
        tracemalloc.stop()
