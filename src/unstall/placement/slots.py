"""How many recurrent states a model has room for. It follows from the whole spec, so that all its devices agree."""

from dataclasses import replace
from functools import lru_cache
from math import prod

from unstall.ir.encodings import FLOAT32, Precision
from unstall.ir.ops import stores_of
from unstall.ir.spec import Attention, LatentAttention, ModelSpec
from unstall.ir.step import Limits
from unstall.ir.stores import KeyValues, Latents, SlotStore
from unstall.passes.lower import lower_layers
from unstall.placement.settings import BackendSettings

_LEAST_SLOTS = 8  # for one sequence, two drafts and four snapshots
_MOST_SLOTS = 1024  # three for each sequence of the largest step, and more
_MOST_TOKENS_A_SLOT = 2048  # for a model with little attention or none
# A CPU's slots take memory only once they are written, and idle ones are not worth more than this.
_HOST_SNAPSHOT_BYTES, _LEAST_HOST_SNAPSHOTS = 2**29, 16


def with_slots(limits: Limits, spec: ModelSpec, settings: BackendSettings, tokens: int, is_host: bool) -> Limits:
    """Beyond the least, slots get as much memory as a KV cache of this many tokens. Snapshots may keep half of them."""
    if all(isinstance(layer.mixer, Attention | LatentAttention | None) for layer in spec.layers):
        return limits
    slot_bytes, token_bytes = _sizes(spec)
    if settings.kv_cache == "int8":
        token_bytes //= 2
    earned = max(tokens * token_bytes // slot_bytes, tokens // _MOST_TOKENS_A_SLOT)
    slots = settings.state_slots or min(_LEAST_SLOTS + earned, _MOST_SLOTS)
    snapshots = slots // 2
    if is_host and not settings.state_slots:
        snapshots = min(snapshots, max(_LEAST_HOST_SNAPSHOTS, _HOST_SNAPSHOT_BYTES // slot_bytes))
    return replace(limits, slots=slots, snapshots=snapshots)


@lru_cache(maxsize=8)  # the planner asks many times
def _sizes(spec: ModelSpec) -> tuple[int, int]:
    """The bytes of one state, and of one token's keys and values in 16 bits."""
    stores = stores_of(op for layer in lower_layers(spec, Precision(FLOAT32, FLOAT32, FLOAT32)) for op in layer)
    state = sum(4 * prod(store.shape) for store in stores if isinstance(store, SlotStore))
    full = [store for store in stores if isinstance(store, KeyValues) and not store.window]
    latents = sum(2 * store.size for store in stores if isinstance(store, Latents))
    return state, latents + sum(4 * store.kv_heads * store.head_size for store in full)
