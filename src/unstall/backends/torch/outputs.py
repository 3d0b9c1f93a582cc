"""Bringing a step's results to the host without making it wait until they are asked for."""

from collections.abc import Callable

import torch

from unstall.backends.torch import driver
from unstall.backends.torch.state import State
from unstall.ir.step import Draw, Drawn, Logprobs


class Pending:
    """Queues copies of all that the draws want, since the next step will overwrite it."""

    def __init__(self, state: State, draws: tuple[Draw, ...]) -> None:
        self._draws = draws
        count = len(draws)
        self._tokens = to_host(state.drawn[:count])
        self._logits = _kept(state.logits, [draw.keep_logits for draw in draws])
        self._scores = _kept(state.scores, [draw.keep_scores for draw in draws])
        self._logprobs: list[torch.Tensor] = []
        if wanted := [draw.logprobs for draw in draws if draw.logprobs is not None]:
            logprobs = state.logits[:count].log_softmax(1)
            drawn = logprobs.gather(1, state.drawn[:count, None].long().clamp(min=0))
            top = logprobs.topk(min(max(wanted), logprobs.shape[1]))
            self._logprobs = [to_host(part) for part in (drawn, top.indices, top.values)]
        self._wait = mark(state.device)

    def result(self) -> list[Drawn]:
        self._wait()
        return [
            Drawn(token, self._logprobs_of(index), self._logits[index], self._scores[index])
            for index, token in enumerate(self._tokens.tolist())
        ]

    def _logprobs_of(self, index: int) -> Logprobs | None:
        count = self._draws[index].logprobs
        if count is None:
            return None
        (drawn,), tokens, values = (part[index].tolist() for part in self._logprobs)
        top = sorted(zip(tokens, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
        return Logprobs(drawn, dict(top[:count]))


def _kept(rows: torch.Tensor, wanted: list[bool]) -> list[torch.Tensor | None]:
    if wanted and all(wanted):
        return list(rows[: len(wanted)].clone())
    return [rows[index].clone() if keep else None for index, keep in enumerate(wanted)]


def mark(device: torch.device) -> Callable[[], None]:
    """Returns what waits for the work that has been queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()

    def wait() -> None:
        with driver.beside_captures(device):
            event.synchronize()

    return wait


def to_host(values: torch.Tensor) -> torch.Tensor:
    """From a GPU, this lands in pinned memory that torch keeps and reuses."""
    return values.to("cpu", non_blocking=True) if values.is_cuda else values.clone()
