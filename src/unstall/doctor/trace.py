"""A native back end's steps as a Chrome trace, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from unstall.doctor.profiles import native_kind


def chrome_trace(name: str, steps: Sequence[Any]) -> str:
    """From `TracedStep`s. Each holds its layers, and each layer its ops."""
    title = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": f"unstall {name}"}}
    thread = {"ph": "M", "pid": 1, "tid": 1, "name": "thread_name", "args": {"name": "steps"}}
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": [title, thread, *_events(steps)]})


def _events(steps: Sequence[Any]) -> Iterator[dict[str, Any]]:
    def nanoseconds(seconds: float) -> int:
        return int(seconds * 1e9)

    def span(name: str, category: str, start: int, stop: int, **args: Any) -> dict[str, Any]:
        times = {"ts": start / 1e3, "dur": (stop - start) / 1e3}
        return {"ph": "X", "pid": 1, "tid": 1, "name": name, "cat": category, **times, "args": args}

    ended = None
    for number, step in enumerate(steps):
        start, stop = (nanoseconds(moment - steps[0].start) for moment in (step.start, step.stop))
        if ended is not None:
            yield span("host", "host", ended, start)
        ended = stop
        yield span("step", "step", start, stop, number=number, tokens=step.tokens)
        # The executor knows how long each op took, and that they follow each other. The rest of a step is the call.
        ops = [(label, nanoseconds(seconds)) for label, seconds in step.ops]
        at = start + max(0, stop - start - sum(length for _, length in ops)) // 2
        for index, run in groupby(ops, lambda op: op[0].layer):
            inside, layer = list(run), None if index is None else f"layers.{index}"
            if layer:
                yield span(layer, "layer", at, at + sum(length for _, length in inside))
            for label, length in inside:
                full_name = f"{layer}.{label.name}" if layer else label.name
                yield span(label.name, native_kind(label), at, at + length, op=full_name)
                at += length
