"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Callable

import numpy as np

from unstall.core.sequence import Event
from unstall.core.step import Drawn, Logprobs


def scoring_prompts(post: Callable[[Event], None]) -> Callable[[Event], None]:
    """Cuts each prompt row down to a few numbers as it arrives. Whole rows, left for a slow reader, fill gigabytes."""

    def listen(event: Event) -> None:
        sequence, request = event.sequence, event.sequence.request
        if event.drawn and request.score_prompt and sequence.scored < len(request.prompt) - 1:
            row, token = event.drawn.logits, request.prompt[sequence.scored + 1]
            row = row if isinstance(row, np.ndarray) else row.cpu().numpy()
            event = event._replace(drawn=Drawn(token, _logprobs(row, token, request.logprobs or 0)))
        post(event)

    return listen


def _logprobs(row: np.ndarray, token: int, count: int) -> Logprobs:
    shifted = row - row.max()
    shifted -= np.log(np.exp(shifted).sum())
    count = min(count, len(row))
    likeliest = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    likeliest.sort(key=lambda other: (-shifted[other], other))
    return Logprobs(float(shifted[token]), {other: float(shifted[other]) for other in likeliest})
