"""Rotary frequencies with their context scaling, ALiBi slopes, and sliding windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unstall.families.config import MAX_CONTEXT, ORIGINAL_CONTEXT, Config, is_number
from unstall.ir.spec import Alibi, Attention, ModelSpec, Rotary


def alibi(heads: int, bias_max: float = 8.0, scale: float = 1.0) -> Alibi:
    count = 1 << (heads - 1).bit_length()
    slopes = [scale * 2 ** (-bias_max * (i + 1) / count) for i in range(count)]
    return Alibi(tuple(slopes if count == heads else (slopes[1::2] + slopes[::2])[:heads]))


def windows(config: Config, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's window. `slides` is the family's rule for configs that list no `layer_types`."""
    listed = config.layer_types("sliding_attention", "full_attention")
    sliding = [kind == "sliding_attention" for kind in listed] if listed else map(slides, range(config.layer_count()))
    window = config.optional_count("sliding_window")
    return [window if each else None for each in sliding]


def rotary(config: Config, head_size: int, share: float | None = None) -> tuple[Rotary, int]:
    """The rotation and the context it allows, from a config in the style of transformers 4 or 5.

    `share` is the family's default `partial_rotary_factor`; None for a family that always turns the whole head.
    """
    context = config.count("max_position_embeddings", most=MAX_CONTEXT)
    return scaled_rotary(rope_section(config), head_size, context, share)


def rope_section(config: Config) -> Config:
    """The settings of the rotation, wherever the config has them."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        rope.refuse(nested[0])
    if config.get(ORIGINAL_CONTEXT):
        rope = rope.with_values({ORIGINAL_CONTEXT: config.get(ORIGINAL_CONTEXT)})
    return rope.with_defaults(
        rope_theta=config.get("rope_theta"), partial_rotary_factor=config.get("partial_rotary_factor")
    )


def near_and_far_rotary(
    config: Config, head_size: int, context: int, near_theta: Any, far_theta: Any
) -> tuple[Rotary, Rotary, int]:
    """The rotations of the windowed layers and of the others, which `rope_scaling` is for, and the context they allow.

    The bases stand in where `rope_parameters` has none.
    """
    ropes = config.section("rope_parameters")
    if set(ropes.values) - {"sliding_attention", "full_attention"}:
        config.reject("rope_parameters", "keyed by sliding_attention and full_attention")
    near = ropes.section("sliding_attention").with_defaults(rope_theta=near_theta)
    far = ropes.section("full_attention").with_defaults(rope_theta=far_theta)
    far = far.with_values(config.section("rope_scaling").values)
    return scaled_rotary(near, head_size, context)[0], *scaled_rotary(far, head_size, context)


def with_positions(spec: ModelSpec, positions: Sequence[Rotary | Alibi | None]) -> ModelSpec:
    """One for each layer, all of which are attention."""
    layers = []
    for layer, position in zip(spec.layers, positions, strict=True):
        assert isinstance(layer.mixer, Attention)
        layers.append(replace(layer, mixer=replace(layer.mixer, position=position)))
    return replace(spec, layers=tuple(layers))


def scaled_rotary(rope: Config, head_size: int, context: int, share: float | None = None) -> tuple[Rotary, int]:
    fraction = rope.number("partial_rotary_factor", share or 1.0)
    if share is None and fraction != 1:
        rope.refuse("partial_rotary_factor")
    size = int(head_size * fraction)
    if size % 2 or not 0 < size <= head_size:
        rope.reject("partial_rotary_factor", f"a share of the head size, {head_size}, that comes to an even number")
    if (theta := rope.number("rope_theta", 10000.0)) <= 1:
        rope.reject("rope_theta", "greater than 1")
    frequencies = _frequencies(theta, size)
    scaling = rope.choice("rope_type" if rope.get("rope_type") else "type", "default", _SCALINGS)
    frequencies, scale, context = scaling(rope, frequencies, context)
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), scale), context


def proportional_rotary(rope: Config, head_size: int) -> Rotary:
    """The frequencies and pairs are those of the whole head, but only the first of them turn."""
    share, theta = rope.number("partial_rotary_factor", 1.0), rope.number("rope_theta", 10000.0)
    if share > 1:
        rope.reject("partial_rotary_factor", "at most 1")
    if theta <= 1:
        rope.reject("rope_theta", "greater than 1")
    frequencies = _frequencies(theta, head_size) / rope.number("factor", 1.0)
    frequencies[int(share * head_size // 2) :] = 0
    return Rotary(tuple(frequencies.tolist()))


def _frequencies(theta: float, size: int) -> np.ndarray:
    """In float32 like transformers, because a position in the thousands magnifies the last bit."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    with np.errstate(over="ignore"):
        return 1 / (theta ** exponents.astype(float)).astype(np.float32)


_Scaled = tuple[np.ndarray, float, int]  # frequencies, scale, context


def _unscaled(rope: Config, frequencies: np.ndarray, context: int) -> _Scaled:
    return frequencies, 1.0, context


def _stretched(rope: Config, context: int, reach: float) -> int:
    """Configs differ on whether their context counts the scaling, so the longer reading holds only on request."""
    return max(context, min(rope.wanted_context or 0, int(reach), MAX_CONTEXT))


def _linear(rope: Config, frequencies: np.ndarray, context: int) -> _Scaled:
    factor = rope.number("factor")
    return frequencies / factor, 1.0, _stretched(rope, context, context * factor)


def _dynamic(rope: Config, frequencies: np.ndarray, context: int) -> _Scaled:
    """Past its context, transformers raises the base with each new token. Here it is raised once, for the longest."""
    if (rope.wanted_context or 0) <= context:
        return frequencies, 1.0, context
    factor, size = rope.number("factor", 1.0), 2 * len(frequencies)
    longest = _stretched(rope, context, context * factor)
    if longest == context or size == 2:  # a single frequency is 1, whatever the base
        return frequencies, 1.0, longest
    growth = (factor * longest / context - (factor - 1)) ** (size / (size - 2))
    _note_scaled_for_all(rope, "dynamic RoPE scaling", context, "shorter sequences")
    return _frequencies(rope.number("rope_theta", 10000.0) * growth, size), 1.0, longest


def _note_scaled_for_all(rope: Config, scaling: str, unscaled_context: int, affected: str) -> None:
    rope.notes.append(
        f"With context={rope.wanted_context}, {rope.name} applies {scaling} to every sequence, while transformers "
        f"goes by each one's length. So {affected} get other logits. "
        f"For the same logits, load it with a context of up to {unscaled_context}."
    )


def _llama3(rope: Config, frequencies: np.ndarray, context: int) -> _Scaled:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.count(ORIGINAL_CONTEXT, context, MAX_CONTEXT) * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return (1 - kept) * frequencies / rope.number("factor") + kept * frequencies, 1.0, context


def yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(rope: Config, frequencies: np.ndarray, context: int) -> _Scaled:
    original = rope.count(ORIGINAL_CONTEXT, context, MAX_CONTEXT)
    factor, pairs = rope.number("factor", context / original), len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(rope.number("rope_theta", 10000.0))

    low = pair_that_turns(rope.optional_number("beta_fast") or 32)
    high = pair_that_turns(rope.optional_number("beta_slow") or 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)
    above, below = rope.optional_number("mscale"), rope.optional_number("mscale_all_dim")
    usual = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else yarn_gain(factor, 1)
    scale = rope.number("attention_factor", usual)
    return frequencies * (slowed / factor + (1 - slowed)), scale, _stretched(rope, context, original * factor)


def _longrope(rope: Config, frequencies: np.ndarray, context: int) -> _Scaled:
    """transformers changes factors in mid-generation, which spoils its cached keys. Here the choice is made once."""
    rope.refuse_if_set("short_mscale", "long_mscale")
    original = rope.count(ORIGINAL_CONTEXT, context, MAX_CONTEXT, least=2)
    is_long = (rope.wanted_context or 0) > original
    key = "long_factor" if is_long else "short_factor"
    factors = rope.get(key)
    if not isinstance(factors, list) or len(factors) != len(frequencies) or not all(map(_is_positive, factors)):
        rope.reject(key, f"a list of {len(frequencies)} positive numbers")
    if is_long and context > original and factors != rope.get("short_factor"):
        _note_scaled_for_all(rope, "LongRoPE's long factors", original, f"sequences of up to {original} tokens")
    stretch = max(rope.number("factor", context / original), 1)
    scale = rope.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original)))
    return frequencies / np.array(factors, np.float32), scale, context if is_long else min(original, context)


def _is_positive(value: float) -> bool:
    return is_number(value) and value > 0


_SCALINGS = {
    "default": _unscaled,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
