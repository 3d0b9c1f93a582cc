"""How large a KV cache the weights leave room for, and the plan for a model that one device holds."""

from collections.abc import Sequence
from dataclasses import replace

from unstall.core.backend import BackendSettings
from unstall.core.errors import UnsupportedError
from unstall.core.program import Program
from unstall.core.spec import MAX_HEAD_SIZE, ModelSpec
from unstall.lowering import lower
from unstall.placement.footprint import NATIVE_LIMITS, TORCH_LIMITS, round_up, token_bytes
from unstall.placement.hardware import Device
from unstall.placement.plan import Share
from unstall.placement.precision import precision_for

MAX_SIZE = 2**22  # of any dimension, on the native back end
MAX_PAGES = 2**24
LEAST_TOKENS = 256

# Of the memory that the weights leave. The rest stays with the user's program and any second model.
_CACHE_SHARES = {"native": 0.5, "torch": 0.4}
_CONTEXT_SHARE = 0.9  # the same, if one full context takes more
_ROOMY = 4 * 2**30  # a card with this much to spare takes longer steps


def bare_share(program: Program, device: Device, settings: BackendSettings) -> Share:
    """With no KV cache yet."""
    if device.kernels == "native":
        return Share(device, program, settings, NATIVE_LIMITS)
    return Share(device, program, settings, replace(TORCH_LIMITS, runs_ahead=device.is_card))


def whole_share(spec: ModelSpec, device: Device, settings: BackendSettings) -> Share:
    program = lower(spec, precision_for(device, settings))
    if device.kernels == "native":
        check_native(program)
    return bare_share(program, device, settings)


def least_tokens(settings: BackendSettings) -> int:
    return settings.cache_tokens or min(settings.context, LEAST_TOKENS)


def room_for(share: Share) -> int:
    """The tokens that fit beside the weights, in whole pages. Negative if the weights themselves do not fit."""
    each = token_bytes(share.program.ops, share.device, share.settings) * share.limits.page_size
    left = share.device.memory - share.footprint.total + share.limits.pages * each
    return (left // each if each else MAX_PAGES if left >= 0 else -1) * share.limits.page_size


def with_caches(shares: Sequence[Share], least: int) -> tuple[Share, ...] | None:
    """Shares of one model hold the same tokens. None if there is no room for `least`."""
    settings, page = shares[0].settings, max(share.limits.page_size for share in shares)
    tokens = least = round_up(least, page)
    rooms = [room_for(share) // page * page for share in shares]
    if min(rooms) < least:
        return None
    if settings.cache_tokens is None:
        # One whole context comes before the bounded share, and more than a full batch of them would never be used.
        context = round_up(settings.context, page)
        most = context * min(64 if share.device.kernels == "native" else share.limits.step_draws for share in shares)
        bounded = min(room * _CACHE_SHARES[share.device.kernels] for room, share in zip(rooms, shares, strict=True))
        tokens = max(least, int(max(min(context, min(rooms) * _CONTEXT_SHARE), min(most, bounded))) // page * page)
    return tuple(
        replace(share, limits=replace(share.limits, pages=min(tokens // share.limits.page_size, MAX_PAGES)))
        for share in shares
    )


def with_long_steps(shares: Sequence[Share], least: int) -> Sequence[Share]:
    """If all are on cards that have room to spare."""
    longer = [replace(share, limits=replace(share.limits, step_tokens=2048, step_draws=256)) for share in shares]

    def is_roomy(share: Share) -> bool:
        cache = least * token_bytes(share.program.ops, share.device, share.settings)
        return share.device.is_card and share.device.memory - share.footprint.total - cache > _ROOMY

    return longer if all(map(is_roomy, (*shares, *longer))) else shares


def fit_whole(spec: ModelSpec, device: Device, settings: BackendSettings) -> Share | None:
    least = least_tokens(settings)
    fitted = with_caches(with_long_steps([whole_share(spec, device, settings)], least), least)
    return fitted[0] if fitted else None


def check_native(program: Program) -> None:
    head_size = max((layer.attention.head_size for layer in program.spec.layers), default=0)
    if head_size > MAX_HEAD_SIZE:
        raise UnsupportedError(f"This model's head size is {head_size}. The CPU kernels take up to {MAX_HEAD_SIZE}.")
    size = max(max(weight.shape) for weight in program.weights)
    if size > MAX_SIZE:
        raise UnsupportedError(f"A weight has {size:,} rows or columns. The CPU kernels take up to {MAX_SIZE:,}.")
