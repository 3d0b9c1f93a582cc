"""What a model needs in memory, and how large a KV cache that leaves room for."""

from dataclasses import replace

from unstall.backends.native.host import available_memory
from unstall.backends.native.machine import instruction_set
from unstall.backends.native.packing import packed_size
from unstall.core.backend import BackendSettings
from unstall.core.errors import CapacityError, UnsupportedError
from unstall.core.sizes import format_bytes
from unstall.core.spec import MAX_HEAD_SIZE, ModelSpec
from unstall.lowering import lower
from unstall.placement.precision import native_precision

PAGE_SIZE = 32  # kPageSize in csrc/kernels.h
STEP_TOKENS = 256  # enough to hide the reading of the weights; more would only delay Ctrl-C and other sequences
STEP_DRAWS = 128
MAX_SIZE = 2**22  # of any dimension
MAX_PAGES = 2**24

_CACHE_SHARE = 0.5  # of the memory that the weights leave
_CONTEXT_SHARE = 0.9  # the same, if one full context takes more
_FULL_CONTEXTS = 64  # more would never be used
_LEAST_TOKENS = 256


def check_fit(spec: ModelSpec, settings: BackendSettings) -> None:
    instruction_set()  # a wrong UNSTALL_ISA should not wait for a download
    cache_pages(spec, settings)


def cache_pages(spec: ModelSpec, settings: BackendSettings) -> int:
    """Refuses a model that does not fit with the cache that was asked for, or else with a very small one."""
    available, needed = available_memory(), _fixed_bytes(spec, settings)
    page = _page_bytes(spec, settings)
    least = _pages_for(settings.cache_tokens or min(settings.context, _LEAST_TOKENS))
    if needed + least * page > available:
        raise CapacityError(
            f"This model needs {format_bytes(needed)} as {native_precision(settings).layers.name}, and "
            f"{format_bytes(least * page)} for a KV cache of {least * PAGE_SIZE:,} tokens, but only "
            f"{format_bytes(available)} of memory is available. {_cure(spec, settings, available, least)}"
        )
    if settings.cache_tokens:
        return min(least, MAX_PAGES)
    room, context = (available - needed) // page, _pages_for(settings.context)
    one, many = min(context, int(room * _CONTEXT_SHARE)), min(_FULL_CONTEXTS * context, int(room * _CACHE_SHARE))
    return min(max(least, one, many), MAX_PAGES)


def _cure(spec: ModelSpec, settings: BackendSettings, available: int, pages: int) -> str:
    room = (available - _fixed_bytes(spec, settings)) // _page_bytes(spec, settings)
    if room > 0 and settings.cache_tokens:
        return f"Lower cache_tokens to {room * PAGE_SIZE:,} or less, or leave it out."
    narrow = replace(settings, dtype="bfloat16")
    for keyword, other in (
        ("dtype='bfloat16'", narrow),
        ("quantize='int8'", replace(settings, quantize="int8")),
        ("quantize='int4'", replace(settings, quantize="int4")),
    ):
        needed = _fixed_bytes(spec, other) + pages * _page_bytes(spec, other)
        if needed <= available:
            return f"With {keyword} it would fit, in {format_bytes(needed)}."
    return f"Even with quantize='int4' it needs {format_bytes(needed)}. Free some memory, or choose a smaller model."


def _fixed_bytes(spec: ModelSpec, settings: BackendSettings) -> int:
    program = lower(spec, native_precision(settings))
    head_size = max((layer.attention.head_size for layer in spec.layers), default=0)
    if head_size > MAX_HEAD_SIZE:
        raise UnsupportedError(f"This model's head size is {head_size}. The CPU kernels take up to {MAX_HEAD_SIZE}.")
    size = max(max(weight.shape) for weight in program.weights)
    if size > MAX_SIZE:
        raise UnsupportedError(f"A weight has {size:,} rows or columns. The CPU kernels take up to {MAX_SIZE:,}.")
    buffers = sum(
        4 * buffer.width * (STEP_TOKENS if buffer.rows == "tokens" else STEP_DRAWS) for buffer in program.buffers
    )
    return sum(map(packed_size, program.weights)) + buffers


def _page_bytes(spec: ModelSpec, settings: BackendSettings) -> int:
    return max(1, PAGE_SIZE * spec.kv_values_per_token * (4 if settings.dtype == "float32" else 2))


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
