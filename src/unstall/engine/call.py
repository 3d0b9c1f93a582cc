"""One caller's sequences, and the inbox through which their events reach that caller's thread."""

from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from unstall.core.sequence import Event, Request, Sequence

# Wakes a sleeping thread. Unlike a `threading.Event`, it holds no lock that Ctrl-C or a finalizer could catch it in.
Bell = SimpleQueue[None]


class Call:
    def __init__(self, every_token: bool) -> None:
        """Unless `every_token`, the caller sleeps until a sequence ends, and leaves the cores to the step."""
        self.sequences: dict[Sequence, None] = {}
        self.has_news = False
        self.bell: Bell = SimpleQueue()
        self.notify: Callable[[], None] = partial(self.bell.put, None)
        self._every_token = every_token
        self._inbox: deque[Event] = deque()

    def open(self, request: Request, tokens: list[int], parent: Sequence | None) -> Sequence:
        sequence = Sequence(request, self.post, tokens, parent)
        self.sequences[sequence] = None
        return sequence

    def post(self, event: Event) -> None:
        self._inbox.append(event)
        if (self._every_token or event.finish_reason or event.error) and not self.has_news:
            self.has_news = True
            self.notify()

    def take(self) -> list[Event]:
        """The events so far, but for those of cancelled sequences. Raises the error that ended a sequence."""
        self.has_news = False
        events = []
        while self._inbox:
            event = self._inbox.popleft()
            if event.sequence not in self.sequences:
                continue
            if event.error and events:  # what was generated before the error is delivered first
                self._inbox.appendleft(event)
                self.has_news = True
                break
            if event.error:
                raise event.error
            if event.finish_reason:
                del self.sequences[event.sequence]
            events.append(event)
        return events
