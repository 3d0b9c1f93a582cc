"""The report of where a loaded model lives. Back ends fill it from what they really allocated."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from unstall.core.frozen import frozen
from unstall.core.sizes import counted, format_bytes
from unstall.ir.encodings import LOSSLESS
from unstall.ir.operands import Matrix
from unstall.ir.program import Program
from unstall.passes.part_experts import routed_experts


@frozen
class Part:
    name: str  # "embedding", "layers.N", "head" or "draft_head"
    device: str  # "cpu" or "cuda:N"
    bytes: int
    encoding: str
    kernels: str
    detail: str = ""  # which piece of the part this is, where devices share it
    expert_bytes: int = 0  # of `bytes`. A token reads only some of these
    saved_bytes: int = 0  # by holding bfloat16 in 12 bits. They are not among `bytes`


@frozen
class Footprint:
    """The bytes that were planned for one device."""

    device: str
    weights: int
    cache: int
    working: int  # buffers, and on a GPU the CUDA context
    budget: int
    read: float = 0  # of the weights, for each token
    state: int = 0  # the part of `cache` that holds recurrent states
    streaming: int = 0  # the part of `working` that streams experts: their second copy, or a GPU's room for a layer's
    growth: int = 0  # the part of `cache` that a GPU takes only once it is needed

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working

    @property
    def at_start(self) -> int:
        return self.total - self.growth

    def __str__(self) -> str:
        weights, cache, working, total, budget = map(
            format_bytes,
            (self.weights, self.cache - self.state, self.working - self.streaming, self.total, self.budget),
        )
        state = f", recurrent state {format_bytes(self.state)}" if self.state else ""
        working += f", streamed experts {format_bytes(self.streaming)}" if self.streaming else ""
        start = f"; starts with {format_bytes(self.at_start)}" if self.growth else ""
        parts = f"weights {weights}, KV cache {cache}{state}, working {working}"
        return f"{self.device}: {total} of {budget} ({parts}){start}"


@frozen
class Placement:
    backend: str
    parts: tuple[Part, ...]
    cache_tokens: int
    cache_bytes: int  # when full, with any recurrent states
    threads: int | None = None
    notes: tuple[str, ...] = ()  # each slower path in use, and why
    devices: tuple[Footprint, ...] = ()
    state_slots: int = 0  # how many recurrent states it can hold
    snapshots: int = 0  # how many of those the prefix cache may keep
    kv_cache: str = "auto"  # or "int8"
    numa_nodes: int = 0  # that the CPU's threads and weights are divided among; 0 where the system places them

    @property
    def state_bytes(self) -> int:
        return sum(device.state for device in self.devices)

    @property
    def weight_bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    def __str__(self) -> str:
        rows = [("part", "device", "size", "encoding", "kernels")]
        alike: dict[Part, list[Part]] = {}
        for part in self.parts:
            alike.setdefault(
                replace(part, name=part.name.partition(".")[0], bytes=0, expert_bytes=0, saved_bytes=0), []
            ).append(part)
        for kind, parts in alike.items():
            name = kind.name
            if layers := [int(part.name.partition(".")[2]) for part in parts if "." in part.name]:
                name += f".{_runs(layers)}"
            if kind.detail:
                name += f" ({kind.detail})"
            rows.append((name, kind.device, format_bytes(sum(p.bytes for p in parts)), kind.encoding, kind.kernels))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        threads = f", {counted(self.threads, 'thread')}" if self.threads else ""
        threads += f" on {self.numa_nodes} NUMA nodes" if self.numa_nodes else ""
        saved = sum(part.saved_bytes for part in self.parts)
        lossless = f" (lossless, from {format_bytes(self.weight_bytes + saved)})" if saved else ""
        cache = "int8 KV cache" if self.kv_cache == "int8" else "KV cache"
        summary = (
            f"{self.backend} back end{threads}; weights {format_bytes(self.weight_bytes)}{lossless}; "
            f"{cache} up to {self.cache_tokens:,} tokens ({format_bytes(self.cache_bytes - self.state_bytes)})"
        )
        if self.state_slots:
            summary += f"; {states_in_words(self.state_slots, self.snapshots, self.state_bytes)}"
        devices = self.devices if self.backend != "native" else ()
        return "\n".join([*table, summary, *map(str, devices), *self.notes])


def divides_neurons(detail: str) -> bool:
    """If so, the devices that share the part read it at the same time."""
    return detail.endswith("neurons")


def states_in_words(slots: int, snapshots: int, size: int) -> str:
    return (
        f"up to {slots:,} recurrent states ({format_bytes(size)}), of which the prefix cache keeps {snapshots:,} "
        f"({format_bytes(size * snapshots // slots)})"
    )


def _runs(numbers: list[int]) -> str:
    """Such as "0-3,7"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def parts_for(
    program: Program, sizes: Mapping[str, int], device: str, kernels: str, saved: Mapping[str, int] | None = None
) -> tuple[Part, ...]:
    """From the bytes that each weight was given, and those that `lossless` saved of each that it compressed."""
    saved = saved or {}

    def label(matrix: Matrix) -> str:
        stayed = matrix.encoding == LOSSLESS and matrix.name not in saved
        return matrix.encoding.name if stayed else matrix.encoding.label

    totals: dict[str, int] = {}
    savings: Counter[str] = Counter()
    encodings: dict[str, set[str]] = {}
    experts = {op.up.part: sum(sizes[matrix.name] for matrix in op.matrices) for op in routed_experts(program.ops)}
    for weight in program.weights:
        if isinstance(weight, Matrix) and weight.borrowed:
            continue
        totals[weight.part] = totals.get(weight.part, 0) + sizes[weight.name]
        savings[weight.part] += saved.get(weight.name, 0)
        if isinstance(weight, Matrix) and weight.role not in ("positions", "router"):
            encodings.setdefault(weight.part, set()).add(label(weight))
    if (last := program.ops[-1]).out.rows == "outputs" and last.matrices:
        encodings.setdefault("head", {label(last.matrices[0])})  # a tied one has only its norm to itself
    labels = {part: "+".join(sorted(encodings.get(part, ["float32"]))) for part in totals}
    return tuple(
        Part(part, device, size, labels[part], kernels, "", experts.get(part, 0), savings[part])
        for part, size in totals.items()
    )


def joined(backend: str, placements: Sequence[Placement]) -> Placement:
    """Of a model that several back ends share."""
    threads = [placement.threads or 0 for placement in placements]
    return Placement(
        backend,
        tuple(part for placement in placements for part in placement.parts),
        min(placement.cache_tokens for placement in placements),
        sum(placement.cache_bytes for placement in placements),
        (sum(threads) if backend == "ranks" else threads[0]) or None,
        tuple(dict.fromkeys(note for placement in placements for note in placement.notes)),
        tuple(device for placement in placements for device in placement.devices),
    )
