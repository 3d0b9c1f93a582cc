"""Stores: what a program keeps of each sequence between steps.

An op names the stores that it uses in its fields. A back end allocates each store once, however many ops name it, the
planner counts it once, and the engine has a manager for each kind (engine/state/).
"""

from collections.abc import Iterable
from typing import Literal

from unstall.core.frozen import frozen

# Windows' pools are sized for sequences of this length, or of the context if that is shorter.
TYPICAL_TOKENS = 8192
_UNIT = 32  # tokens; a whole number of pages on every back end, so that the devices of a split agree
_MARGIN_TOKENS = 2 * _UNIT  # held beside a window: the page being written, and room to take drafts back
_STEP_TOKENS = 384  # beside the sequences' windows, for the chunk of a prompt that is being read


# As in `Buffer.dtype`: the back end chooses an operand's 16 bits.
#
# With "int8", each key, value and latent is codes from -127 to 127 times a float16 scale of its own. A key has a few
# large elements, which would leave the rest only a few codes. So keys and latents are first rotated by an orthonormal
# Hadamard matrix, as queries then are, which leaves their products as they were. A size that is not a power of two is
# rotated in runs that are, the longest first: 80 as 64 and 16.
StoreEncoding = Literal["float32", "operand", "int8"]
KvCache = Literal["auto", "int8"]  # as users choose it

_SCALE_BYTES = 4  # in "int8": for a head's key and value, or for a latent and its rotated key
_VALUE_BYTES: dict[StoreEncoding, int] = {"float32": 4, "operand": 2, "int8": 1}


def head_bytes(values: int, encoding: StoreEncoding) -> int:
    """For one token, with so many values in a head's key and value together."""
    return values * _VALUE_BYTES[encoding] + (_SCALE_BYTES if encoding == "int8" else 0)


class BaseStore:
    window: int | None = None  # no token reads more positions than this, its own included


@frozen
class History(BaseStore):
    """Each position's token, as an int32, for the sampler's penalties. It has no window, as they count all tokens."""


@frozen
class KeyValues(BaseStore):
    """Each position's keys and values."""

    layer: int  # that writes it
    kv_heads: int
    head_size: int
    encoding: StoreEncoding
    window: int | None = None


@frozen
class Latents(BaseStore):
    """Each position's latent, then its rotated key. All heads read their keys and values from this one row."""

    layer: int
    size: int
    encoding: StoreEncoding


@frozen
class SlotStore(BaseStore):
    """One float32 state for each slot, however long the sequence. All of a program's slot stores share slot numbers."""

    layer: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one slot's state."""
        raise NotImplementedError


@frozen
class RecentInputs(SlotStore):
    """A convolution's last inputs, oldest first."""

    count: int
    channels: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.channels


@frozen
class HeadStates(SlotStore):
    """A recurrence's matrix for each value head."""

    heads: int
    key_size: int
    value_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.key_size, self.value_size


Store = History | KeyValues | Latents | RecentInputs | HeadStates


def window_tokens(stores: Iterable[Store], cache_tokens: int, context: int) -> dict[int, int]:
    """The size of each window's pool, beside a KV cache of this many tokens. One that would save nothing is left out.

    A pool has a window for each typical sequence that the cache holds. It has at least two, so that the window at the
    end of a shared prompt can be remembered while a sequence runs on.
    """
    sequences = max(2, -(-cache_tokens // min(context, TYPICAL_TOKENS)))
    sizes = {}
    for window in sorted({store.window for store in stores if store.window}):
        each = -(-window // _UNIT) * _UNIT + _MARGIN_TOKENS
        tokens = sequences * each + _STEP_TOKENS
        if tokens < cache_tokens:
            sizes[window] = tokens
    return sizes
