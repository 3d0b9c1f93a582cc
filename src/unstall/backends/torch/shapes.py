"""The shapes that steps are padded to. There are few enough to go through them all at load."""

from collections.abc import Iterator
from enum import Flag, auto
from typing import NamedTuple

import numpy as np

from unstall.core.sizes import divide_up, round_up
from unstall.ir.step import Limits

_TOKEN_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
MOST_GRAPHED_TOKENS = _TOKEN_BUCKETS[-1]  # a longer step keeps the GPU busy for longer than it takes to launch
_LONG_BUCKET = 128  # longer ones are padded to a multiple of this, as the matmuls' blocks of rows would be anyway
_SHORT_TILE, _LONG_TILE = 8, 128
_MOST_IN_SHORT_TILES = 16  # of one sequence's tokens


class Stage(Flag):
    """The parts of the sampler that some draw of a step needs."""

    NONE = 0
    OFFSETS = auto()
    PENALTIES = auto()
    NOISE = auto()
    TOP_K = auto()
    TOP_P = auto()
    TYPICAL = auto()


class Shape(NamedTuple):
    """Steps of one shape run the same launches on the same addresses, so they share a graph."""

    tokens: int
    tiles: int  # a tile is a run of one sequence's new tokens, which attend together
    tile_tokens: int  # the most in a tile; 1 when every sequence has one new token
    draws: int
    stages: Stage
    pages: int  # no sequence has more; 0 for ops that read lengths on the device
    sequences: int = 0  # the step has no more; 0 for a program with no slot stores
    runs: int = 0  # the same for `SlotInputs.runs`, which only the plain ops need


def shape_of(counts: np.ndarray, draws: int, limits: Limits, has_slots: bool) -> Shape:
    """Of a step whose sequences have these many new tokens."""
    tokens, longest = bucket(int(counts.sum()), limits), int(counts.max())
    tile_tokens = 1 if longest == 1 else _SHORT_TILE if longest <= _MOST_IN_SHORT_TILES else _LONG_TILE
    tiles = tokens if longest == 1 else power_of_two(int((-(-counts // tile_tokens)).sum()))
    return _shape(tokens, tiles, tile_tokens, bucket(draws, limits), has_slots)


def every_shape(limits: Limits, has_slots: bool) -> Iterator[Shape]:
    """Each that `shape_of` can give, by ascending tokens, with as many draws as it can have."""
    fewest, sequences = 1, limits.step_draws
    while fewest <= limits.step_tokens:
        tokens = bucket(fewest, limits)
        draws = bucket(min(tokens, sequences), limits)
        if fewest <= sequences:
            yield _shape(tokens, tokens, 1, draws, has_slots)
        for tile_tokens, longest in ((_SHORT_TILE, 2), (_LONG_TILE, _MOST_IN_SHORT_TILES + 1)):
            # The most tiles: one sequence is just long enough for such tiles, and as many others have one token.
            most = min(tokens - longest + 1, sequences + (tokens - sequences) // tile_tokens)
            tiles = power_of_two(divide_up(fewest, tile_tokens))
            while most > 0 and tiles <= power_of_two(most):
                yield _shape(tokens, tiles, tile_tokens, draws, has_slots)
                tiles *= 2
        fewest = tokens + 1


def every_stages() -> Iterator[Stage]:
    filters = Stage.TOP_K | Stage.TOP_P | Stage.TYPICAL
    for stages in map(Stage, range((~Stage.NONE).value + 1)):
        if Stage.NOISE in stages or not stages & filters:
            yield stages


def bucket(count: int, limits: Limits) -> int:
    if count > MOST_GRAPHED_TOKENS:
        return min(round_up(count, _LONG_BUCKET), limits.step_tokens)
    return next(size for size in (0, *_TOKEN_BUCKETS) if size >= count)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _shape(tokens: int, tiles: int, tile_tokens: int, draws: int, has_slots: bool) -> Shape:
    sequences = min(tiles, tokens) if has_slots else 0  # not their own count, which would need more graphs
    return Shape(tokens, tiles, tile_tokens, draws, Stage.NONE, 0, sequences)
