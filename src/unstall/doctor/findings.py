"""Judging: pure functions from measurements to findings.

Whether a finding is raised depends on counts, or on a step that nothing disturbed. A busy machine changes what each
finding costs, and not which there are.
"""

from collections.abc import Callable

from unstall.core.frozen import frozen
from unstall.core.sizes import counted, format_bytes
from unstall.doctor import fixes
from unstall.doctor.records import (
    ATTENTION,
    ELSEWHERE,
    HEAD,
    HOST,
    KERNELS,
    MATRICES,
    MachineInfo,
    Measurements,
    Trouble,
    is_gpu,
)

HEALTHY = "at-memory-limit"

_HOST_SHARE = 1 / 3
# A toy's step is mostly the host's in any engine. That is a fault only where there is time to be won.
_LEAST_HOST_SECONDS = {"transformers": 2e-4, "unstall": 1e-3}
_LEAST_CACHE_BYTES = 2**25  # a smaller KV cache stays in the processor's own
_SLOWER = 1.25  # two timings of equal work differ by less
_HEALTHY_SHARE = 0.5  # of the bandwidth. Good kernels reach 0.7 and more


@frozen
class Finding:
    id: str
    evidence: str
    fix: str
    seconds: float = 0.0  # of each token, that the fix should win back


def judge(machine: MachineInfo, m: Measurements | None) -> list[Finding]:
    """The costliest first. Costs overlap, as one fix may cure several faults."""
    if m is None:
        return [found for found in (_unusable_gpu(machine), _broken_launch(machine.triton_trouble)) if found]
    faults = [found for rule in _RULES if (found := rule(machine, m))]
    return sorted(faults, key=lambda found: -found.seconds) or _at_memory_limit(m)


def threads_mismatch(threads: int, machine: MachineInfo) -> bool:
    """One thread for each of a core's hardware threads is common, and costs little."""
    return 2 * threads <= machine.cores or (threads >= 2 * machine.cores and threads > machine.cpus)


def ms(seconds: float) -> str:
    value = seconds * 1e3
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f} ms"


def _host_bound(machine: MachineInfo, m: Measurements) -> Finding | None:
    host = m.profile.seconds.get(HOST, 0.0)
    share = host / m.profile.total
    if share <= _HOST_SHARE or host < _LEAST_HOST_SECONDS[m.engine]:
        return None
    calls = counted(m.profile.calls, "call")
    evidence = f"Python spends {ms(m.spent_on(HOST))} of each {ms(m.step)} step ({share:.0%}) around {calls}"
    if m.on_gpu:
        used = "" if m.card_utilization is None else f" (NVML: {m.card_utilization:.0%} used)"
        evidence += f", with {m.busy_cores:.1f} cores busy and the GPU idle{used}."
    else:
        evidence += ", and no arithmetic runs meanwhile."
    return Finding("host-bound", evidence, fixes.less_host_time(m), m.spent_on(HOST))


def _cache_unused(machine: MachineInfo, m: Measurements) -> Finding | None:
    lengths = range(m.prompt_tokens + 1, m.prompt_tokens + 1 + len(m.step_tokens))
    if not m.step_tokens or any(fed < m.sequences * n for fed, n in zip(m.step_tokens, lengths, strict=True)):
        return None
    counts = ", ".join(f"{fed:,}" for fed in m.step_tokens[:3])
    evidence = f"Steps computed {counts} tokens where {m.sequences} would do, so each is slower than the last."
    short = m.short_step_seconds or m.step
    if short < m.step:
        evidence += f" A step takes {ms(m.step)} here, and {ms(short)} at the start of a text."
    seconds, measured = max(0.0, m.step - short), m.prompt_tokens + len(m.step_seconds) / 2
    if m.max_length is not None and (typical := (m.prompt_tokens + m.max_length) / 2) > measured:
        seconds *= typical / measured
        evidence += f" Its cost is estimated for a text of {m.max_length:,} tokens."
    return Finding("cache-unused", evidence, fixes.use_the_cache(m), seconds)


def _layers_on_cpu(machine: MachineInfo, m: Measurements) -> Finding | None:
    away = {device: size for device, size in m.devices.items() if device == "disk" or (m.on_gpu and device == "cpu")}
    if not away:
        return None
    where = " and ".join("on disk" if device == "disk" else "on the CPU" for device in away)
    evidence = (
        f"{format_bytes(sum(away.values()))} of the {format_bytes(m.read_bytes)} that a step reads are {where}. "
        f"The {'gpu' if m.on_gpu else 'processor'} waits {ms(m.spent_on(ELSEWHERE))} of each {ms(m.step)} step"
        + ("." if m.card_utilization is None else f" (NVML: {m.card_utilization:.0%} used).")
    )
    return Finding("layers-on-cpu", evidence, fixes.fit_on_the_device(m), m.spent_on(ELSEWHERE))


def _gpu_unused(machine: MachineInfo, m: Measurements) -> Finding | None:
    if not machine.cards or m.on_gpu:
        return None
    gpu, trouble = machine.cards[0], machine.card_trouble
    total = format_bytes(sum(part.bytes for part in m.weights))
    evidence = f"None of the {total} of weights is on the {gpu.name} ({format_bytes(gpu.memory_bytes)})"
    evidence += f": {trouble.cause}." if trouble else "."
    there = [outlook.high_seconds for outlook in m.outlook or () if is_gpu(outlook.device)]
    if there:
        evidence += f" A token takes {ms(m.step)} here, and an estimated {ms(there[0])} at most there."
    seconds = max(0.0, m.step - there[0]) if there else m.step - m.spent_on(HOST)
    return Finding("gpu-unused", evidence, trouble.cure if trouble else fixes.use_the_gpu(gpu, m), seconds)


def _slow_quantization(machine: MachineInfo, m: Measurements) -> Finding | None:
    race = m.quantization
    if race is None or race.quantized_seconds <= _SLOWER * race.float_seconds:
        return None
    ours, theirs = race.quantized_seconds / race.share, race.float_seconds / race.share
    evidence = (
        f"The quantised layers take {ms(ours)} a step. 16-bit layers of the same shapes, timed beside them, "
        f"take {ms(theirs)}: they are {ours / theirs:.1f} times as fast."
    )
    return Finding("slow-quantization", evidence, fixes.fast_quantization(m), min(ours, m.step) * (1 - theirs / ours))


def _wide_weights(machine: MachineInfo, m: Measurements) -> Finding | None:
    wide = m.encodings.get("float32", 0)
    if 2 * wide <= m.read_bytes:
        return None
    spent = m.spent_on(MATRICES, HEAD, KERNELS)
    evidence = (
        f"Each step reads {format_bytes(wide)} of float32 weights, in {ms(spent)} of matrix products. "
        "16-bit weights are half as many bytes."
    )
    return Finding("wide-weights", evidence, fixes.narrower_floats(machine, m), spent * wide / m.read_bytes / 2)


def _wide_cache(machine: MachineInfo, m: Measurements) -> Finding | None:
    if m.cache_read_bytes < max(m.read_bytes / 2, _LEAST_CACHE_BYTES):
        return None
    spent = m.spent_on(ATTENTION)
    evidence = (
        f"After {m.prompt_tokens:,} tokens, each step reads {format_bytes(m.cache_read_bytes)} of keys and values "
        f"beside {format_bytes(m.read_bytes)} of weights, and attention takes {ms(spent)}. An 8-bit KV cache is about "
        "half as many bytes, at a small cost in quality."
    )
    # Where many heads share a key, their arithmetic takes the time that fewer bytes would save.
    reading = min(spent, m.cache_read_bytes / machine.bandwidth)
    return Finding("wide-cache", evidence, fixes.narrower_cache(m), max(0.0, reading - spent / 2))


def _toolchain_broken(machine: MachineInfo, m: Measurements) -> Finding | None:
    if m.kernel_trouble is None:
        return _broken_launch(machine.triton_trouble)
    trouble = machine.triton_trouble or m.kernel_trouble
    evidence = (
        f"The model runs on plain PyTorch ops, at {ms(m.step)} a token where memory allows {ms(m.floor_seconds)}: "
        f"{trouble.cause}."
    )
    return Finding("toolchain-broken", evidence, trouble.cure, max(0.0, m.step - m.floor_seconds))


def _thread_mismatch(machine: MachineInfo, m: Measurements) -> Finding | None:
    if m.threads is None or not threads_mismatch(m.threads, machine):
        return None
    cores = counted(machine.cores, "usable core")
    quota = f" (the container allows {machine.cpu_quota:g} CPUs)" if machine.cpu_quota else ""
    evidence = f"The model has {counted(m.threads, 'thread')} for {cores}{quota}."
    if m.retimed_step_seconds is None:
        fewer, more = sorted((m.threads, machine.cores))
        seconds = min(m.typical_step - m.floor_seconds, (m.typical_step - m.spent_on(HOST)) * (1 - fewer / more))
        evidence += f" A step takes {ms(m.typical_step)}, with {m.busy_cores:.1f} cores busy."
    else:
        seconds = m.typical_step - m.retimed_step_seconds
        evidence += f" A step takes {ms(m.typical_step)}, and {ms(m.retimed_step_seconds)} with {machine.cores}."
    return Finding("thread-mismatch", evidence, fixes.threads(m, machine.cores), max(0.0, seconds))


def _at_memory_limit(m: Measurements) -> list[Finding]:
    if m.floor_seconds < _HEALTHY_SHARE * m.profile.total:
        return []
    evidence = (
        f"A step reads {format_bytes(m.read_bytes)} of weights, which takes {ms(m.floor_seconds)} at the bandwidth "
        "measured here. Only fewer bits, batching or speculation can make it much faster."
    )
    return [Finding(HEALTHY, evidence, fixes.past_the_limit(m))]


def _unusable_gpu(machine: MachineInfo) -> Finding | None:
    if not machine.cards or machine.card_trouble is None:
        return None
    gpu = machine.cards[0]
    evidence = f"Models cannot use the {gpu.name} ({format_bytes(gpu.memory_bytes)}): {machine.card_trouble.cause}."
    return Finding("gpu-unused", evidence, machine.card_trouble.cure)


def _broken_launch(trouble: Trouble | None) -> Finding | None:
    if trouble is None:
        return None
    evidence = f"A Triton kernel failed in a new process, so unstall and torch.compile lose speed: {trouble.cause}."
    return Finding("toolchain-broken", evidence, trouble.cure)


_RULES: tuple[Callable[[MachineInfo, Measurements], Finding | None], ...] = (
    _cache_unused,
    _layers_on_cpu,
    _gpu_unused,
    _toolchain_broken,
    _slow_quantization,
    _host_bound,
    _wide_weights,
    _wide_cache,
    _thread_mismatch,
)
