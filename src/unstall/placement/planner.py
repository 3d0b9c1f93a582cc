"""The planner: a pure function from a model and a description of the hardware to a `Plan`."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from unstall.core.backend import BackendSettings
from unstall.core.sizes import format_bytes
from unstall.core.spec import ModelSpec
from unstall.placement import costs
from unstall.placement.footprint import NATIVE_LIMITS, round_up, token_bytes, weights_bytes
from unstall.placement.hardware import Device, Hardware
from unstall.placement.neurons import Counts, activity, rank_neurons
from unstall.placement.plan import Plan
from unstall.placement.precision import precision_for
from unstall.placement.search import Candidate, Search
from unstall.placement.sharding import Shard, obstacle
from unstall.placement.sizing import (
    bare_share,
    check_native,
    fit_whole,
    least_tokens,
    whole_share,
    with_caches,
    with_long_steps,
)
from unstall.placement.splitting import CPU, split

# In a split every byte of KV cache pushes weights off the card, so unless asked for more it gets this many tokens, or
# this share of the weights' bytes.
_SPLIT_TOKENS, _SPLIT_SHARE = 1024, 1 / 8
_NCCL_BYTES = 2**29  # an estimate, until the ranks have started and can measure it


def find_plan(
    spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int = 1, counts: Counts | None = None
) -> Plan | None:
    """None if the model fits nowhere. `counts` says how often each neuron of each layer fires."""
    if ranks > 1:
        return _plan_ranks(spec, settings, hardware, ranks, counts)
    cards = sorted(hardware.cards, key=lambda card: -card.bandwidth)
    for card in cards:
        if card.bandwidth == cards[0].bandwidth and (plan := _plan_whole(spec, settings, card, counts)):
            return plan
    on_cpu = _plan_whole(spec, settings, hardware.cpu, counts)
    if not cards or not spec.layers:
        return on_cpu
    devices, tokens = [hardware.cpu, *cards], _split_tokens(spec, settings, cards[0])
    search = Search(spec, settings, devices, tokens, counts)
    plans = [_plan_whole(spec, settings, card, counts) for card in cards if card.bandwidth < cards[0].bandwidth]
    plans.append(_plan_split(spec, settings, devices, tokens, _evened(search, search.best(), devices), counts))
    if on_cpu:
        least, card = search.least_card_bytes(), cards[0]
        why = (
            f"one layer needs {format_bytes(least)} there, working space included, and it may use "
            f"{format_bytes(card.memory)}. Raise vram_budget, free some of its memory, or set quantize"
            if least > card.memory
            else "the layers that fit there would save less time than the hand-overs cost"
        )
        plans.append(replace(on_cpu, notes=(f"The model runs on the CPU and not on {card.label}: {why}.",)))
    return min(filter(None, plans), key=lambda plan: plan.seconds, default=None)


def _plan_whole(spec: ModelSpec, settings: BackendSettings, device: Device, counts: Counts | None) -> Plan | None:
    share = fit_whole(spec, device, settings)
    active: dict[str, float] = {}
    for index, chances in enumerate(rank_neurons(counts)[1] if counts else ()):
        active |= activity(index, chances)
    return Plan("whole", (replace(share, active=active),), added_seconds=costs.step_seconds(device)) if share else None


def _split_tokens(spec: ModelSpec, settings: BackendSettings, card: Device) -> int:
    ops = whole_share(spec, card, settings).program.ops
    cheap = max(_SPLIT_TOKENS, int(_SPLIT_SHARE * weights_bytes(ops, card)) // token_bytes(ops, card, settings))
    tokens = settings.cache_tokens or (settings.context if settings.context_asked else min(settings.context, cheap))
    return round_up(tokens, NATIVE_LIMITS.page_size)


def _evened(search: Search, best: Candidate | None, devices: Sequence[Device]) -> Candidate | None:
    """The fullest card sets the KV cache's size, so cards share the layers evenly where that costs no time."""
    used = set(best.assignment.layers) if best else set()
    if best is None or CPU in used or len(used) < 2:
        return best
    even = search.best(_by_memory(len(best.assignment.layers), devices, used))
    return even if even and even.seconds <= best.seconds * (1 + 1e-12) else best


def _by_memory(layers: int, devices: Sequence[Device], used: Collection[int]) -> list[int]:
    memory = max(1, sum(devices[at].memory for at in used))
    return [-(-layers * device.memory // memory) * (at in used) for at, device in enumerate(devices)]


def _plan_split(
    spec: ModelSpec,
    settings: BackendSettings,
    devices: Sequence[Device],
    tokens: int,
    best: Candidate | None,
    counts: Counts | None,
) -> Plan | None:
    if best is None:
        return None
    bare, route = split(spec, settings, devices, best.assignment, counts)
    if bare[0].device.kernels == "native":
        check_native(bare[0].program)
    shares = with_caches(with_long_steps(bare, tokens), tokens)
    assert shares is not None, "the search counts no less than the shares take"
    return Plan("split", shares, route, best.seconds - sum(share.seconds for share in shares))


def _plan_ranks(
    spec: ModelSpec, settings: BackendSettings, hardware: Hardware, ranks: int, counts: Counts | None
) -> Plan | None:
    cpu, cards = hardware.cpu, hardware.cards[:ranks]
    why = obstacle(spec, settings, ranks)
    if why is None and len({(card.label, card.capability) for card in cards}) > 1:
        why = f"the cards differ ({', '.join(dict.fromkeys(card.label for card in cards))})"
    if why is not None:
        plan = _spread(spec, settings, Hardware(cpu, cards), counts)
        usable = [count for count in range(2, ranks) if obstacle(spec, settings, count) is None]
        instead = "Its layers are split across the cards, which take turns" if cards else "It runs in one process"
        cure = f" tensor_parallel={usable[-1]} would work." if usable and "differ" not in why else ""
        return plan and replace(plan, notes=(f"The model cannot be sharded: {why}. {instead}.{cure}", *plan.notes))

    cards = tuple(replace(card, context_bytes=card.context_bytes + _NCCL_BYTES * card.is_card) for card in cards)
    threads = cpu.threads and max(1, cpu.threads // ranks)
    devices = (
        cards or [replace(cpu, memory=cpu.memory // ranks, bandwidth=cpu.bandwidth / ranks, threads=threads)] * ranks
    )
    return plan_shards(spec, settings, devices)


def plan_shards(spec: ModelSpec, settings: BackendSettings, devices: Sequence[Device]) -> Plan | None:
    """A rank for each device, of a model that `obstacle` has passed."""
    bare = []
    for rank, device in enumerate(devices):
        shard = Shard(spec, settings, rank, len(devices))
        share = bare_share(shard.program(precision_for(device, settings)), device, settings)
        bare.append(replace(share, cut=shard.cut, cut_name=f"rank {rank} of {len(devices)}"))
    if devices[0].kernels == "native":
        check_native(bare[0].program)
    least = least_tokens(settings)
    shares = with_caches(with_long_steps(bare, least), least)
    waiting = len(bare[0].program.collectives) * costs.collective_seconds(devices[0])
    return Plan("ranks", shares, added_seconds=waiting + costs.step_seconds(devices[0])) if shares else None


def _spread(spec: ModelSpec, settings: BackendSettings, hardware: Hardware, counts: Counts | None) -> Plan | None:
    """Over all the cards that were asked for, by their memory, which leaves the most room for the KV cache."""
    if hardware.cards and spec.layers:
        cards = sorted(hardware.cards, key=lambda card: -card.bandwidth)
        devices, tokens = [hardware.cpu, *cards], _split_tokens(spec, settings, cards[0])
        most = _by_memory(len(spec.layers), devices, range(1, len(devices)))
        best = Search(spec, settings, devices, tokens, counts).best(most)
        if best and all(best.assignment.layers):
            return _plan_split(spec, settings, devices, tokens, best, counts)
    return find_plan(spec, settings, hardware, counts=counts)
