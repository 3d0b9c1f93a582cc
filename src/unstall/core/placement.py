"""The report of where a loaded model lives. Back ends fill it from what they really allocated."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from unstall.core.program import Linear, Matrix, Program
from unstall.core.sizes import format_bytes


@dataclass(frozen=True)
class Part:
    name: str  # "embedding", "layers.N" or "head"
    device: str  # "cpu" or "cuda:N"
    bytes: int
    encoding: str
    kernels: str


@dataclass(frozen=True)
class Placement:
    backend: str
    parts: tuple[Part, ...]
    cache_tokens: int
    cache_bytes: int  # when full
    threads: int | None = None
    notes: tuple[str, ...] = ()  # each slower path in use, and why

    @property
    def weight_bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    def __str__(self) -> str:
        rows = [("part", "device", "size", "encoding", "kernels")]
        for _, run in groupby(self.parts, lambda p: (p.name.partition(".")[0], p.device, p.encoding, p.kernels)):
            first, *rest = parts = list(run)
            name = f"{first.name}-{rest[-1].name.partition('.')[2]}" if rest else first.name
            rows.append((name, first.device, format_bytes(sum(p.bytes for p in parts)), first.encoding, first.kernels))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        threads = f", {self.threads} thread{'s' * (self.threads != 1)}" if self.threads else ""
        summary = (
            f"{self.backend} back end{threads}; weights {format_bytes(self.weight_bytes)}; "
            f"KV cache up to {self.cache_tokens:,} tokens ({format_bytes(self.cache_bytes)})"
        )
        return "\n".join([*table, summary, *self.notes])


def parts_for(program: Program, sizes: Mapping[str, int], device: str, kernels: str) -> tuple[Part, ...]:
    """From the bytes that each weight was given."""
    totals: dict[str, int] = {}
    encodings: dict[str, dict[str, None]] = {}
    for weight in program.weights:
        part = part_of(weight.name)
        totals[part] = totals.get(part, 0) + sizes[weight.name]
        if isinstance(weight, Matrix) and weight.name != "positions":
            encodings.setdefault(part, {})[weight.encoding.name] = None
    if isinstance(last := program.ops[-1], Linear):
        encodings.setdefault("head", {last.weight.encoding.name: None})  # a tied one has only its norm to itself
    return tuple(
        Part(part, device, size, "+".join(sorted(encodings.get(part, ["float32"]))), kernels)
        for part, size in totals.items()
    )


def part_of(weight_name: str) -> str:
    """The part that a weight is reported under. A tied head's matrix counts as the embedding."""
    if weight_name.startswith("layers."):
        return ".".join(weight_name.split(".")[:2])
    return "embedding" if weight_name in ("embedding", "positions", "project_in") else "head"
