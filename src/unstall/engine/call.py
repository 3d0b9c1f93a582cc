"""One caller's sequences, and the inbox through which their events reach that caller's thread."""

from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from unstall.engine.sequence import Event, Request, Sequence

# Wakes a sleeping thread. Unlike a `threading.Event`, it holds no lock that Ctrl-C or a finalizer could catch it in.
WakeQueue = SimpleQueue[None]


class Call:
    def __init__(self, every_token: bool, pace: float = 0.0, raises: bool = True) -> None:
        """Waking a caller takes a core from the step, so unless `every_token` it sleeps until a sequence ends.

        With a `pace`, tokens after the first wake it once in each span of that many seconds. All calls share the
        spans, so that they wake together.

        Unless it `raises`, the error that ends a sequence comes as its last event, and the others go on.
        """
        self.sequences: dict[Sequence, None] = {}
        self.has_news = False
        self.wake_queue: WakeQueue = SimpleQueue()
        self.notify: Callable[[], None] = partial(self.wake_queue.put, None)
        self._every_token = every_token
        self._pace = pace
        self._raises = raises
        self._span = 0.0
        self._inbox: deque[Event] = deque()

    def open(self, request: Request, tokens: list[int], parent: Sequence | None) -> Sequence:
        sequence = Sequence(request, self.post, tokens, parent)
        self.sequences[sequence] = None
        return sequence

    def post(self, event: Event) -> None:
        self._inbox.append(event)
        # An error always wakes the caller: it may be the Ctrl-C that cut the last waking short.
        if event.error or ((event.finish_reason or self._is_due(event)) and not self.has_news):
            self.has_news = True
            self.notify()

    def take(self) -> list[Event]:
        """The events so far, but for those of cancelled sequences. Raises the error that ended a sequence."""
        self.has_news = False
        events: list[Event] = []
        while self._inbox:
            event = self._inbox.popleft()
            if event.sequence not in self.sequences:
                continue
            if event.error and events:  # what was generated before the error is delivered first
                self._inbox.appendleft(event)
                self.has_news = True
                break
            if event.error and self._raises:
                try:
                    raise event.error
                finally:
                    del event  # a cycle through the traceback would keep a dropped model's memory
            if event.finish_reason or event.error:
                del self.sequences[event.sequence]
            events.append(event)
        return events

    def _is_due(self, event: Event) -> bool:
        if not (self._every_token and self._pace):
            return self._every_token
        last, self._span = self._span, event.time // self._pace
        return self._span > last or event.sequence.new_tokens == 1
