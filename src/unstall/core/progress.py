"""Progress bars, for work that keeps a person waiting."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from unstall.core import checks

LONG_JOB_SECONDS = 2.0


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar. It draws only on a terminal, so that logs stay clean."""
    if not _is_terminal(sys.stderr):
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


class JobBar:
    """Counts a job's prompts, and its new tokens a second. The caller's own code runs while it is up.

    So it is tqdm's plain line: that needs no thread and no notebook widget, and leaves the cursor and streams alone.
    """

    def __init__(self, wanted: bool | None, total: int | None, done: int = 0, label: str = "Generating") -> None:
        """Unless it is `wanted` or not, it appears once a job has been long, if someone is watching."""
        self.is_on = _is_terminal(sys.stderr) or _is_notebook() if wanted is None else checks.flag("progress", wanted)
        self._settings = {"total": total, "initial": done, "delay": LONG_JOB_SECONDS if wanted is None else 0}
        self._label = label
        self._bar: Any = None
        self._new_tokens = 0
        self._start = 0.0

    def __enter__(self) -> "JobBar":
        if self.is_on and sys.stderr is not None:
            # Results come in bursts, so only the whole job's rate says how long is left.
            self._bar = _tqdm()(
                desc=self._label, unit=" prompts", dynamic_ncols=True, miniters=0, smoothing=0, **self._settings
            )
            self._start = time.perf_counter()
            if self._bar.disable:  # by TQDM_DISABLE
                self._bar = None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, finished: int, new_tokens: int) -> None:
        if self._bar is not None:
            self._new_tokens += new_tokens
            if new_tokens:
                rate = self._new_tokens / (time.perf_counter() - self._start)
                self._bar.set_postfix_str(f"{rate:,.{0 if rate >= 100 else 1}f} tokens/s", refresh=False)
            self._bar.update(finished)

    @contextmanager
    def out_of_the_way(self) -> Iterator[None]:
        """For code that may print to the same terminal."""
        is_drawn = self._bar is not None and self._bar.last_print_t >= self._bar.start_t + self._bar.delay
        hides = is_drawn and _is_terminal(sys.stdout)
        if hides:
            self._bar.clear()
        yield
        if hides:
            self._bar.refresh()


@cache
def _tqdm() -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # or a thread would outlive the job

    Bar.set_lock(threading.RLock())  # its own is multiprocessing's, which would settle the program's start method
    return Bar


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # there is none, it is a logger's stand-in, or it is closed
        return False


def _is_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")
