"""Where a step's time goes, from torch.profiler's trace or from the native executor's own clock.

For PyTorch on a CPU each op counts with its quickest run over several steps. Other programs rarely disturb the same op
every time, so the sum is a step on a quiet machine, whatever the load was.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import Any

from unstall.doctor.records import ATTENTION, ELSEWHERE, HEAD, HOST, KERNELS, MATRICES, OTHER, SAMPLING, Profile

Event = Mapping[str, Any]  # of a Chrome trace, timed in microseconds

STEP_MARK = "unstall: end of a step"
_DISPATCH = 10  # an op that spends fewer microseconds on its own does little but get called
_NATIVE_KINDS = {"mixer": ATTENTION, "matmul": MATRICES, "lookup": OTHER, "rowwise": OTHER, None: SAMPLING}
# The first that is part of a name decides. They cover PyTorch's ops, cuBLAS, bitsandbytes and our own kernels.
_KINDS = (
    (ATTENTION, ("attention", "attend", "flash", "fmha")),
    (SAMPLING, ("argmax", "multinomial", "topk", "sort", "sample", "draw")),
    (MATRICES, ("linear", "gemm", "gemv", "nvjet", "cutlass", "quant", "bitsandbytes", "compiledfx")),
    (ATTENTION, ("bmm", "softmax", "einsum")),
    (MATRICES, ("matmul", "::mm", "addmm", "_mm")),
)


@dataclass
class _Op:
    """One that Python called, with all that ran inside it."""

    name: str
    start: float
    stop: float
    work: float = 0.0
    kind: str = OTHER


def from_native(steps: Sequence[Any], working_seconds: float) -> Profile:
    """From a back end's `TracedStep`s, which follow each other. `working_seconds` is a step's CPU time for each thread.

    A single op's quickest run means nothing here: a thread that was held up finds that the others have done its share.
    """
    totals = [sum(spent for _, spent in step.ops) for step in steps]
    calm = sorted(zip(totals, range(len(steps)), strict=True))[: len(steps) // 4 + 1]
    scale = min(*totals, working_seconds or inf) / sum(total for total, _ in calm)
    seconds: dict[str, float] = defaultdict(float)
    for _, index in calm:
        for label, spent in steps[index].ops:
            seconds[native_kind(label)] += spent * scale
    seconds[HOST] = min(
        after.start - step.start - ops for (step, after), ops in zip(pairwise(steps), totals, strict=False)
    )
    return Profile(dict(seconds), calls=1)


def from_waits(step_seconds: Sequence[float], backend_seconds: Sequence[float]) -> Profile:
    """For a back end that cannot be looked into, such as ranks in other processes."""
    host = min(step - inside for step, inside in zip(step_seconds, backend_seconds, strict=True))
    return Profile({KERNELS: min(*backend_seconds, *step_seconds), HOST: max(0.0, host)}, calls=1)


def native_kind(label: Any) -> str:
    """Of an `OpLabel`."""
    return HEAD if label.is_head else _NATIVE_KINDS[label.kind]


def from_cpu_trace(events: Sequence[Event], step_seconds: float, offloaded: bool = False) -> Profile:
    """`step_seconds` is the quickest step with the profiler off."""
    steps = _ops_by_step(events)
    usual = Counter(len(ops) for _, ops in steps).most_common(1)[0][0]
    steps = [(span, ops) for span, ops in steps if len(ops) == usual]
    seconds: dict[str, float] = defaultdict(float)
    for runs in zip(*(ops for _, ops in steps), strict=True):
        seconds[runs[0].kind] += min(op.work for op in runs) / 1e6
    issuing = [_issuing(span, ops) for span, ops in steps]
    # Both overstate the host's time: one by the profiler's own cost, the other by whatever disturbed that step.
    profiled = sum(map(min, zip(*issuing, strict=True))) / 1e6
    host = max(0.0, min(profiled, step_seconds - sum(seconds.values())))
    if offloaded:  # fetching weights is Python and copies, which a trace cannot tell from issuing ops
        seconds[ELSEWHERE] = host + seconds.pop(OTHER, 0.0)
    else:
        seconds[HOST] = host
    return Profile({kind: spent for kind, spent in seconds.items() if spent}, usual)


def from_gpu_trace(events: Sequence[Event], step_seconds: float, offloaded: bool = False) -> Profile | None:
    """Whatever part of a step no kernel fills, the GPU spends waiting. None if the trace has no kernels."""
    marks = _marks(events)
    inside = [event for event in events if event.get("ph") == "X" and marks[0] <= event["ts"] < marks[-1]]
    seconds: dict[str, float] = defaultdict(float)
    for event in inside:
        if event.get("cat") == "kernel":
            seconds[_kind_of([event["name"]])] += event["dur"] / 1e6 / (len(marks) - 1)
    if not seconds:
        return None
    seconds[ELSEWHERE if offloaded else HOST] = max(0.0, step_seconds - sum(seconds.values()))
    launches = sum(
        event.get("cat") in ("cuda_runtime", "cuda_driver") and "Launch" in event["name"] for event in inside
    )
    return Profile(dict(seconds), round(launches / (len(marks) - 1)))


def from_utilization(utilization: float, step_seconds: float, calls: int, offloaded: bool) -> Profile:
    """For a GPU whose kernels the profiler cannot see, by the share of the time that NVML saw one running."""
    busy = utilization * step_seconds
    return Profile({KERNELS: busy, ELSEWHERE if offloaded else HOST: step_seconds - busy}, calls)


def embedded_tokens(events: Sequence[Event]) -> tuple[int, ...]:
    """How many tokens each step looked up, from a trace with shapes. Empty if no step shows its lookup."""
    marks = _marks(events)
    counts = [0] * (len(marks) + 1)
    for event in events:
        if event.get("name") == "aten::embedding" and event.get("cat") == "cpu_op":
            count = 1
            for size in event["args"]["Input Dims"][1]:
                count *= size
            counts[bisect(marks, event["ts"])] = max(counts[bisect(marks, event["ts"])], count)
    return tuple(counts[1:-1]) if all(counts[1:-1]) else ()


def _marks(events: Iterable[Event]) -> list[float]:
    return sorted(event["ts"] for event in events if _is_mark(event))


def _is_mark(event: Event) -> bool:
    return event.get("name") == STEP_MARK and event.get("cat") == "user_annotation"


def _ops_by_step(events: Sequence[Event]) -> list[tuple[tuple[float, float], list[_Op]]]:
    marks, thread = _marks(events), next(event["tid"] for event in events if _is_mark(event))
    # Autograd's functions are recorded as ops too, but they are Python.
    ours = [
        event
        for event in events
        if event.get("cat") in ("cpu_op", "user_annotation")
        and event["tid"] == thread
        and marks[0] <= event["ts"] < marks[-1]
        and ("::" in event["name"] or "CompiledFx" in event["name"])
    ]
    trees: list[list[Event]] = []
    for event in sorted(ours, key=lambda event: (event["ts"], -event["dur"])):
        if not trees or event["ts"] >= trees[-1][0]["ts"] + trees[-1][0]["dur"]:
            trees.append([])
        trees[-1].append(event)
    steps: list[list[_Op]] = [[] for _ in marks[1:]]
    for tree in trees:
        steps[bisect(marks, tree[0]["ts"]) - 1].append(_op_of(tree))
    return list(zip(pairwise(marks), steps, strict=True))


def _op_of(tree: list[Event]) -> _Op:
    own = [event["dur"] for event in tree]
    open_: list[int] = []
    for index, event in enumerate(tree):
        while open_ and event["ts"] >= tree[open_[-1]]["ts"] + tree[open_[-1]]["dur"]:
            open_.pop()
        if open_:
            own[open_[-1]] -= event["dur"]
        open_.append(index)
    top, work = tree[0], sum(spent for spent in own if spent >= _DISPATCH)
    kind = _kind_of([event["name"] for event in tree])
    return _Op(top["name"], top["ts"], top["ts"] + top["dur"], work, kind)


def _issuing(span: tuple[float, float], ops: list[_Op]) -> list[float]:
    """From the end of each op to the end of the next, less that one's work."""
    ends = [span[0], *(op.stop for op in ops), span[1]]
    return [
        stop - start - work for (start, stop), work in zip(pairwise(ends), [*(op.work for op in ops), 0], strict=True)
    ]


def _kind_of(names: Sequence[str]) -> str:
    text = " ".join(names).lower()
    return next((kind for kind, words in _KINDS if any(word in text for word in words)), OTHER)
