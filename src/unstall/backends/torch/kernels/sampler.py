# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The policy of `core.sampling` with no sort, and with each row's vocabulary shared among programs.

Top-k and top-p each keep the scores from some threshold up. It is found exactly, four bits at a time, by trying 16
thresholds at once on the scores' bit patterns.
"""

import triton
import triton.language as tl

from unstall.backends.torch.inputs import Setting
from unstall.backends.torch.kernels.attention import PAGE
from unstall.backends.torch.kernels.common import arrives_last, wait_for_inputs
from unstall.backends.traits.torch_tensors import SAMPLER_CHUNK, SAMPLER_LEVELS, SAMPLER_WAYS
from unstall.ir import sampling

CHUNK = tl.constexpr(SAMPLER_CHUNK)
WAYS = tl.constexpr(SAMPLER_WAYS)
LEVELS = tl.constexpr(SAMPLER_LEVELS)
NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
SETTINGS = tl.constexpr(len(Setting))
(
    TABLE,
    LENGTH,
    PROMPT_LENGTH,
    KEY_LOW,
    KEY_HIGH,
    TOP_K,
    TEMPERATURE,
    TOP_P,
    MIN_P,
    _,
    REPETITION,
    FREQUENCY,
    PRESENCE,
) = (tl.constexpr(int(column)) for column in Setting)


@triton.jit
def count_history(counts, settings, tables, history, vocabulary, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Leaves twice each token's count after the prompt, plus one if it is in the prompt."""
    draw = tl.program_id(0)
    own = settings + draw * SETTINGS
    table, length, prompt_length = tl.load(own + TABLE), tl.load(own + LENGTH), tl.load(own + PROMPT_LENGTH)
    wait_for_inputs(OVERLAP)
    for start in range(tl.program_id(1) * BLOCK, length, tl.num_programs(1) * BLOCK):
        position = start + tl.arange(0, BLOCK)
        inside = position < length
        slot = tl.load(tables + table + position // PAGE, inside, 0) * PAGE + position % PAGE
        count = counts + draw * vocabulary + tl.load(history + slot, inside, 0)
        tl.atomic_or(count, 1, inside & (position < prompt_length), sem="relaxed")
        tl.atomic_add(count, 2, inside & (position >= prompt_length), sem="relaxed")


@triton.jit
def score(scores, peaks, logits, offsets, counts, settings, vocabulary, OVERLAP: tl.constexpr):
    """Offsets, penalties and temperature. Notes each chunk's largest score, and clears `counts` for the next step."""
    own, at, inside = _place(settings, vocabulary)
    wait_for_inputs(OVERLAP)
    x = tl.load(logits + at, inside, float("-inf"))
    if offsets is not None:
        x += tl.load(offsets + at, inside, 0.0)
    x = tl.where(x == x, x, float("-inf"))
    if counts is not None:
        seen = tl.load(counts + at, inside, 0)
        tl.store(counts + at, 0, seen != 0)
        repetition = _real(own + REPETITION)
        x = tl.where(seen == 0, x, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition))
        x -= _real(own + FREQUENCY) * (seen >> 1) + tl.where(seen > 1, _real(own + PRESENCE), 0.0)
    temperature = _real(own + TEMPERATURE)
    x = tl.div_rn(x, tl.where(temperature > 0, temperature, 1.0))
    tl.store(scores + at, x, inside)
    tl.store(peaks + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(x))


@triton.jit(do_not_specialize=["level"])
def narrow(
    scores, peaks, sums, bounds, settings, vocabulary, level,
    BY_MASS: tl.constexpr, CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Fix four more bits of the threshold from the last level's sums, then sum for the next. Level 8 applies it."""
    own, at, inside = _place(settings, vocabulary)
    draw, chunks = tl.program_id(0), tl.num_programs(1)
    wanted = _real(own + TOP_P) if BY_MASS else tl.load(own + TOP_K).to(tl.float32)
    sums, bounds = sums + draw * chunks * (LEVELS * WAYS), bounds + draw * (LEVELS + 1)
    chunk, way = tl.arange(0, CHUNKS), tl.arange(0, WAYS)
    wait_for_inputs(OVERLAP)
    if (wanted >= 1) if BY_MASS else (wanted == 0):
        return
    x = tl.load(scores + at, inside, float("-inf"))
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    rank = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # as integers, in the order of the floats

    bound = tl.full((), -(2**31), tl.int32)
    if level > 0:
        earlier = sums + ((level - 1) * chunks + chunk[:, None]) * WAYS + way[None, :]
        held = tl.sum(tl.load(earlier, chunk[:, None] < chunks, 0.0), 0)
        if BY_MASS:
            wanted *= tl.sum(tl.load(sums + chunk * WAYS, chunk < chunks, 0.0))
        digit = tl.max(tl.where((held >= wanted) & (held > 0), way, 0))
        bound = tl.load(bounds + level - 1) + (digit << (32 - 4 * level))
    tl.store(bounds + level, bound, tl.program_id(1) == 0)
    if level == LEVELS:
        tl.store(scores + at, float("-inf"), inside & (rank < bound))
    else:
        weight = tl.exp(x - _peak(peaks, CHUNKS)) if BY_MASS else inside.to(tl.float32)
        above = rank[None, :] >= (bound + (way << (28 - 4 * level)))[:, None]
        tl.store(
            sums + (level * chunks + tl.program_id(1)) * WAYS + way, tl.sum(tl.where(above, weight[None, :], 0.0), 1)
        )


@triton.jit
def choose(
    drawn, scores, peaks, bests, tokens, counters, settings, vocabulary,
    NOISE: tl.constexpr, MIN_P_LEFT: tl.constexpr, CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Min-p, the noise, and the first largest score."""
    own, at, inside = _place(settings, vocabulary)
    draw, chunks = tl.program_id(0), tl.num_programs(1)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    wait_for_inputs(OVERLAP)
    x = tl.load(scores + at, inside, float("-inf"))
    if MIN_P_LEFT:
        unlikely = x < _peak(peaks, CHUNKS) + tl.log(_real(own + MIN_P))
        x = tl.where(unlikely, float("-inf"), x)
        tl.store(scores + at, x, inside & unlikely)
    if NOISE:
        low, high = tl.load(own + KEY_LOW), tl.load(own + KEY_HIGH)
        hashed = _mix(_mix((token ^ low).to(tl.uint32, bitcast=True)) + high.to(tl.uint32, bitcast=True))
        noise = -tl.log(-tl.log(((hashed >> 9).to(tl.float32) + 0.5) * (1 / 2**23)))
        x += tl.where(_real(own + TEMPERATURE) > 0, noise, 0.0)
    best, first = _first_largest(x, token, vocabulary)
    tl.store(bests + draw * chunks + tl.program_id(1), best)
    tl.store(tokens + draw * chunks + tl.program_id(1), first)
    if arrives_last(counters + draw, chunks):
        chunk = tl.arange(0, CHUNKS)
        best, first = _first_largest(
            tl.load(bests + draw * chunks + chunk, chunk < chunks, float("-inf"), cache_modifier=".cg"),
            tl.load(tokens + draw * chunks + chunk, chunk < chunks, 0, cache_modifier=".cg"),
            vocabulary,
        )
        tl.store(drawn + draw, tl.where(best == float("-inf"), NO_TOKEN, first))


@triton.jit
def _place(settings, vocabulary):
    """This program's settings, its chunk's place in a (draws, vocabulary) array, and which of the chunk exists."""
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    return settings + tl.program_id(0) * SETTINGS, tl.program_id(0) * vocabulary + token, token < vocabulary


@triton.jit
def _real(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _peak(peaks, CHUNKS: tl.constexpr):
    chunk, chunks = tl.arange(0, CHUNKS), tl.num_programs(1)
    return tl.max(tl.load(peaks + tl.program_id(0) * chunks + chunk, chunk < chunks, float("-inf")))


@triton.jit
def _first_largest(x, tokens, vocabulary):
    """Stays inside the vocabulary even if an overflow has made a NaN."""
    largest = tl.max(x)
    return largest, tl.min(tl.where(x == largest, tokens, vocabulary - 1))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
