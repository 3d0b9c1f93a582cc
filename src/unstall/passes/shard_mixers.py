"""Each rank's share of a mixer: some of its heads, or of a convolution's channels."""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from unstall.ir.operands import Dimension
from unstall.ir.spec import Alibi, Attention, DeltaNet, LatentAttention, Mamba2, Mixer, Recurrence, ShortConvolution


class Held(NamedTuple):
    """Of the rows or columns that one dimension has, those on this rank."""

    runs: list[range]
    total: int


class Share(NamedTuple):
    mixer: Mixer | None
    held: dict[Dimension, Held]


def mixer_obstacle(mixer: Mixer | None, ranks: int) -> str | None:
    match mixer:
        case None:
            return None
        case Attention():
            if mixer.wide_norm:
                return "its queries and keys are normalised over all heads together, and no rank would have them all"
            return _uneven(ranks, mixer.heads, "attention heads") or _uneven_keys(ranks, mixer.kv_heads, "KV heads")
        case LatentAttention():
            return _uneven(ranks, mixer.heads, "attention heads")
        case ShortConvolution():
            return _uneven(ranks, mixer.channels, "convolved channels")
        case Mamba2() if mixer.norm_groups % ranks:
            return f"its Mamba-2 layers normalise more heads together than each of {ranks} ranks would have"
        case DeltaNet() | Mamba2():
            values = _uneven(ranks, mixer.value_heads, "recurrent heads")
            return values or _uneven_keys(ranks, mixer.key_heads, "recurrent key heads")


def share_of(mixer: Mixer | None, rank: int, ranks: int) -> Share:
    """Of a mixer that has no obstacle."""
    match mixer:
        case None:
            return Share(None, {})
        case Attention():
            return _attention(mixer, rank, ranks)
        case LatentAttention():
            return _latent_attention(mixer, rank, ranks)
        case ShortConvolution():
            mine = _even_share(mixer.channels, rank, ranks)
            return Share(replace(mixer, channels=len(mine)), {"channels": Held([mine], mixer.channels)})
        case DeltaNet() | Mamba2():
            return _recurrence(mixer, rank, ranks)


def _attention(attention: Attention, rank: int, ranks: int) -> Share:
    heads, kv_heads = _even_share(attention.heads, rank, ranks), _even_share(attention.kv_heads, rank, ranks)
    position, size = attention.position, attention.head_size
    if isinstance(position, Alibi):
        position = Alibi(position.slopes[heads.start : heads.stop])
    held: dict[Dimension, Held] = {
        "query_heads": _held([heads], attention.heads, size),
        "kv_heads": _held([kv_heads], attention.kv_heads, size),
        "head_gates": _held([heads], attention.heads, 1),
    }
    return Share(replace(attention, heads=len(heads), kv_heads=len(kv_heads), position=position), held)


def _latent_attention(attention: LatentAttention, rank: int, ranks: int) -> Share:
    """All heads read the same latents, so every rank computes and stores them whole."""
    heads = _even_share(attention.heads, rank, ranks)
    held: dict[Dimension, Held] = {
        "query_heads": _held([heads], attention.heads, attention.query_size),
        "latent_heads": _held([heads], attention.heads, attention.rank),
        "values": _held([heads], attention.heads, attention.value_size),
    }
    return Share(replace(attention, heads=len(heads)), held)


def _recurrence(rule: Recurrence, rank: int, ranks: int) -> Share:
    keys, mine = _even_share(rule.key_heads, rank, ranks), _even_share(rule.value_heads, rank, ranks)
    values = [mine]
    if isinstance(rule, DeltaNet) and rule.tiled:  # the readers of one key head lie far apart
        by_key = sorted(range(rule.value_heads), key=lambda head: head % rule.key_heads)
        values = _runs(sorted(by_key[mine.start : mine.stop]))
    held: dict[Dimension, Held] = {
        "keys": _held([keys], rule.key_heads, rule.key_size),
        "values": _held(values, rule.value_heads, rule.value_size),
        "value_heads": _held(values, rule.value_heads, 1),
    }
    own = replace(rule, key_heads=len(keys), value_heads=len(mine))
    return Share(replace(own, norm_groups=own.norm_groups // ranks) if isinstance(own, Mamba2) else own, held)


def _uneven(ranks: int, count: int, things: str) -> str | None:
    return f"its {count} {things} do not divide among {ranks} ranks" if count % ranks else None


def _uneven_keys(ranks: int, count: int, things: str) -> str | None:
    return _uneven(ranks, count, things) if ranks % count else None


def _even_share(count: int, rank: int, ranks: int) -> range:
    """Where there are fewer heads than ranks, several ranks hold the same one."""
    first = rank * count // ranks
    return range(first, first + max(1, count // ranks))


def _held(runs: list[range], heads: int, size: int) -> Held:
    return Held([range(run.start * size, run.stop * size) for run in runs], heads * size)


def _runs(numbers: list[int]) -> list[range]:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return [range(run[0], run[-1] + 1) for run in runs]
