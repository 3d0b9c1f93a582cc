"""What happens to events on their way to a caller's inbox. It runs on the thread that drives the steps."""

from collections.abc import Callable

import numpy as np

from unstall.core.sequence import Event
from unstall.core.step import Drawn, Logprobs

Post = Callable[[Event], None]


def paced(post: Post, seconds: float) -> Post:
    """Passes tokens on once in each span of `seconds`, but a sequence's first and last at once.

    Waking a caller takes a core from the step. All callers share the spans, so that they wake together.
    """
    held: list[Event] = []
    passed = 0.0  # the time of the last step whose events went on

    def listen(event: Event) -> None:
        nonlocal passed
        held.append(event)
        urgent = event.sequence.new_tokens <= 1 or event.finish_reason or event.error
        if urgent or event.time == passed or event.time // seconds > passed // seconds:
            passed = event.time
            for each in held:
                post(each)
            held.clear()

    return listen


def scoring_prompts(post: Post) -> Post:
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
