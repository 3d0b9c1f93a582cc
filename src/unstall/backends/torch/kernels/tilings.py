"""How each kernel's work is cut up. Fixed rules and no autotuning, which would stall and could not be captured."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may have


class ProductTiling(NamedTuple):
    rows: int
    outputs: int
    columns: int
    slices: int
    splits: int
    warps: int
    stages: int
    ahead: int = 0  # bytes of each row of weights to fetch while the kernel before is still running


class AttentionTiling(NamedTuple):
    pairs: int  # of a token and a query head
    keys: int
    splits: int
    least_keys: int  # in a split
    warps: int
    stages: int


def tile_product(
    card: Card, rows: int, outputs: int, columns: int, bits: int, gated: bool, itemsize: int
) -> ProductTiling:
    if itemsize == 4 or card.capability < 80:  # no tensor cores
        return ProductTiling(min(32, next_power_of_2(rows)), 32, 128 if bits == 4 else 64, 1, 1, 4, 2)
    if rows <= 16:
        return ProductTiling(next_power_of_2(rows), 16, {16: 512, 8: 1024, 4: 1024}[bits], 4, 1, 4, 3, 1024)
    return ProductTiling(min(128, next_power_of_2(rows)), 64, 128, 1, 1, 4, 3)


def prefers_cublas(card: Card, rows: int) -> bool:
    """For 16-bit weights."""
    return rows > 64 or card.capability < 80


def tile_attention(card: Card, tiles: int, pairs: int, kv_heads: int, head_size: int, itemsize: int) -> AttentionTiling:
    row_bytes = next_power_of_2(head_size) * itemsize
    if card.capability < 80 or itemsize == 4:
        block, keys, warps, stages = 16, 16 if row_bytes > 256 else 32, 4, 1
    elif pairs < 128:
        block, keys, warps, stages = min(16, next_power_of_2(pairs)), 64 if row_bytes <= 256 else 32, 4, 3
    else:
        block, keys, warps, stages = 64, 64 if row_bytes <= 256 else 32, 4, 3
    programs = tiles * cdiv(pairs, block) * kv_heads
    splits = min(32, next_power_of_2(cdiv(2 * card.processors, programs + 1))) if block <= 16 else 1
    return AttentionTiling(block, keys, splits, 2 * keys, warps, stages)
