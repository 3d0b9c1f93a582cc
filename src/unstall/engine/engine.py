"""Shares one loop among threads and coroutines.

There is no engine thread. A caller that is waiting takes the turn and drives the steps, for everyone, until it has
news of its own; so a lone caller pays for no hand-over, and an idle model uses no CPU. Coroutines cannot drive, and
a helper thread waits on their behalf. Only the thread with the turn touches the scheduler: the others leave orders,
which never blocks, and so is safe from an event loop, a finalizer or a signal handler.

The turn is a lock, with this invariant: `_turn` is empty, or it holds the claim of the one thread that is inside
`_drive`'s `try` block. A thread takes it by `dict.setdefault`, which both tests and writes in one step, and does so
inside that block. Its `finally` removes the claim only if it is this call's own, and before any point at which Python
runs a signal's handler. So wherever Ctrl-C lands, the turn is neither kept nor taken from another thread.
`threading.Lock` cannot do that: after an interrupted `acquire`, nothing says whether this thread holds it.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from unstall.core.errors import ClosedError, UnstallError
from unstall.engine.call import Call, WakeQueue
from unstall.engine.loop import Loop
from unstall.engine.sequence import Event, Request, Sequence
from unstall.engine.speculation import Speculation

# A sleeper is woken when it has news or the turn is free. It also looks for itself this often, in case Ctrl-C stopped
# the thread that was about to wake it.
_LONGEST_SLEEP = 1.0


class Engine:
    def __init__(self, loop: Loop, survives_fork: bool) -> None:
        self.loop = loop
        self._survives_fork = survives_fork
        self._closing = False
        self._closed = False
        self._fork_locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held
        self._start_sharing()

    def _start_sharing(self) -> None:
        self._turn: dict[str, list[int]] = {}  # a claim is a new list that holds its thread's id
        self._orders: deque[Callable[[], None]] = deque()
        self._sleepers: dict[WakeQueue, None] = {}
        self._awaited: set[Call] = set()  # by coroutines
        self._helper = threading.Lock()  # held by the helper thread, which no signal reaches
        self._pid = os.getpid()

    @contextmanager
    def call(self, every_token: bool, pace: float = 0.0, raises: bool = True) -> Iterator[Call]:
        """Whatever is still running when the block ends is cancelled."""
        self.check_usable()
        call = Call(every_token, pace, raises)
        try:
            yield call
        finally:
            self._awaited.discard(call)
            self.cancel(call, *call.sequences)

    def submit(
        self, call: Call, request: Request, parent: Sequence | None = None, tokens: list[int] | None = None
    ) -> Sequence:
        """Start a sequence from the prompt, or from `tokens`. It shares the pages of a parent that begins alike."""
        sequence = call.open(request, list(tokens or request.prompt), parent)
        self._orders.append(partial(self.loop.scheduler.add, sequence))
        return sequence

    def steer(self, sequence: Sequence, token: int) -> None:
        """Continue a steered sequence, which paused at its last draw."""
        self._orders.append(partial(self.loop.scheduler.steer, sequence, [token], len(sequence.tokens)))

    def speculate(self, speculation: Speculation | None) -> None:
        """Draft with this from the next step on, for every caller."""
        self._orders.append(partial(self.loop.speculate, speculation))

    def cancel(self, call: Call, *sequences: Sequence) -> None:
        for sequence in sequences:
            call.sequences.pop(sequence, None)
            self._orders.append(partial(self.loop.scheduler.release, sequence))
        if sequences and self._pid == os.getpid():
            self._drive(until=lambda: True)

    def wait(self, call: Call) -> list[Event]:
        """Block until the call has news."""
        self._follow_fork()
        self._refuse_reentry()
        self._wait(lambda: call.has_news, call.wake_queue)
        if not call.has_news:
            self.check_usable()
        return call.take()

    async def wait_async(self, call: Call) -> list[Event]:
        import asyncio

        self._follow_fork()
        event_loop, news = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # the event loop has closed, and nobody is left to tell
                event_loop.call_soon_threadsafe(news.set)

        call.notify = notify
        self._awaited.add(call)
        while not call.has_news:
            self.check_usable()
            if not self._helper.locked():
                try:
                    threading.Thread(target=self._help, name="unstall", daemon=True).start()
                except RuntimeError as error:
                    raise UnstallError(f"Coroutines need one more thread to run their steps: {error}.") from None
            await news.wait()
            news.clear()
        return call.take()

    def release_memory(self) -> None:
        """Returns once it is done, between two steps."""
        self.check_usable()
        self._refuse_reentry()
        outcome: list[Exception | None] = []
        wake_queue: WakeQueue = SimpleQueue()

        def order() -> None:
            try:
                if not self._closed:
                    self.loop.release_memory()
                outcome.append(None)
            except Exception as error:  # it is this caller's, and not that of whoever has the turn
                outcome.append(error)
            wake_queue.put(None)

        self._orders.append(order)
        self._wait(lambda: bool(outcome), wake_queue)
        if outcome and outcome[0] is not None:
            raise outcome[0]

    def check_usable(self) -> None:
        self._follow_fork()
        if self._closing:
            raise _closed()

    def close(self) -> None:
        """End every call with an error, and free the back end once the step in progress is over."""
        self._closing = True
        if self._pid == os.getpid() and not self._is_driving():
            self._wait(lambda: self._closed, SimpleQueue(), closing=True)

    def _wait(self, until: Callable[[], bool], wake_queue: WakeQueue, closing: bool = False) -> None:
        try:
            while not until() and (closing or not self._closing):
                if not self._drive(until):
                    self._sleepers[wake_queue] = None
                    if self._turn and not until():
                        with suppress(Empty):
                            wake_queue.get(timeout=_LONGEST_SLEEP)
                    del self._sleepers[wake_queue]
        finally:
            self._sleepers.pop(wake_queue, None)
            self._hand_over()

    def _drive(self, until: Callable[[], bool]) -> bool:
        """Take the turn if it is free, and step until told to stop. False if another thread has it."""
        drove, claim = False, [threading.get_ident()]
        # An order may arrive just as the turn is given up, and it must not wait for the next caller.
        while not drove or self._orders:
            try:
                if self._turn.setdefault("driver", claim) is not claim:
                    break
                drove = True
                while self._obey_orders() and not until():
                    if not self.loop.step() and not until() and not self._orders:
                        raise UnstallError("This generation has nothing left to run; a fork ends those in progress.")
            finally:
                # Python handles signals at calls, and there is none before the turn is given up.
                try:
                    if self._turn["driver"] is claim:
                        del self._turn["driver"]
                except KeyError:
                    pass
                self._hand_over()
        return drove

    def _is_driving(self) -> bool:
        return self._turn.get("driver") == [threading.get_ident()]

    def _refuse_reentry(self) -> None:
        if self._is_driving():
            raise UnstallError("A model cannot be used from a signal handler or finalizer that interrupts its step.")

    def _obey_orders(self) -> bool:
        """Returns whether the model is still open."""
        self.loop.recover()
        while self._orders:
            self.loop.obey(self._orders[0])
            self._orders.popleft()  # only now, so that one that is cut short is given again
        if not self._closing:
            return True
        self._fail_all(_closed)  # each time, as a sequence may have been submitted just as the model closed
        if not self._closed:
            try:
                self.loop.close()
            finally:
                self._closed = True
        return False

    def _hand_over(self) -> None:
        if self._sleepers and not self._turn:
            for wake_queue in list(self._sleepers)[: None if self._closing else 1]:
                wake_queue.put(None)

    def _help(self) -> None:
        def idle() -> bool:
            return all(sequence.ended for call in list(self._awaited) for sequence in list(call.sequences))

        wake_queue: WakeQueue = SimpleQueue()
        while self._helper.acquire(blocking=False):
            try:
                self._wait(idle, wake_queue)
            except Exception as error:  # no caller is on this thread to receive it
                for call in list(self._awaited):
                    for sequence in list(call.sequences):
                        call.post(Event(sequence, None, time.perf_counter(), error=error))
                    self._awaited.discard(call)
            if self._closing:
                self._drive(until=lambda: True)
            self._helper.release()
            # A coroutine that came just now found the helper alive, and started no other.
            if self._closing or idle():
                return

    def _fail_all(self, make_error: Callable[[], Exception]) -> None:
        for sequence in list(self.loop.scheduler.sequences):
            self.loop.obey(partial(self.loop.scheduler.fail, sequence, make_error()))

    def _follow_fork(self) -> None:
        """A child has the parent's locks and sequences but none of its threads, so it starts afresh."""
        if self._pid == os.getpid():
            return
        if not self._survives_fork:
            raise UnstallError(
                "This model was loaded before a fork, and PyTorch's threads and devices do not survive one. Load it in "
                "each worker after the fork, or start workers with multiprocessing's 'spawn'."
            )
        with self._fork_locks.setdefault(os.getpid(), threading.Lock()):  # a worker's threads may all come at once
            if self._pid != os.getpid():
                self.loop.restart()
                self._fail_all(lambda: UnstallError("This generation began before a fork. Start it again."))
                self._start_sharing()


def _closed() -> ClosedError:
    return ClosedError("The model is closed. Load it again to generate.")
