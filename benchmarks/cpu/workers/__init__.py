"""One module for each engine. Each runs in that engine's own environment and may import only NumPy besides.

A module has a class `Engine(path, precision, threads, **options)` with:

- `about()`: `version`, `weight_bytes` for all of its weights, and `unread_bytes` if a step does not read them all;
- `generate(ids, count)`: greedy, ignoring end tokens; the seconds until the first and the last of `count` new tokens;
- `logits(ids)`: an array of (tokens, vocabulary).
"""

import time


class Stopwatch:
    """Notes when each token arrives."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._times: list[float] = []

    def token(self) -> None:
        self._times.append(time.perf_counter() - self._start)

    def read(self, count: int) -> tuple[float, float]:
        if len(self._times) != count:
            raise RuntimeError(f"asked for {count} tokens and got {len(self._times)}")
        return self._times[0], self._times[-1]
