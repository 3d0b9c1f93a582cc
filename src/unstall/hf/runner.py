"""`Runner`: the unstall model behind a drop-in one, with the drafts that its calls have asked for."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from unstall.api import loading
from unstall.engine.speculation import Speculation
from unstall.formats.checkpoint import Checkpoint
from unstall.hf.in_memory import checkpoint_of
from unstall.load_options import LoadOptions
from unstall.model import runtime_of

_SOFT_PAUSE = 1  # OpenMP keeps its settings


class Runner:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self.checkpoint, self.options = checkpoint, options
        self.model = loading.start(checkpoint, options)
        self.runtime = runtime_of(self.model)
        gpus = sorted({part.device for part in self.model.placement.parts} - {"cpu"})
        current = f"cuda:{torch.cuda.current_device()}" if len(gpus) > 1 else None  # under torchrun, this rank's
        self.device = torch.device(current if current in gpus else next(iter(gpus), "cpu"))
        self._own_draft = self._draft = self.runtime.loop.speculation
        self._lookup: Speculation | None = None
        self._assistants: WeakKeyDictionary[torch.nn.Module, Speculation] = WeakKeyDictionary()
        self._choosing = threading.Lock()

    def choose_draft(self, assistant: Any, lookup: bool) -> None:
        """Calls that share a step share a drafter, so the latest call decides. Only the speed depends on it."""
        if assistant is None and not lookup and self._draft is self._own_draft:
            return
        with self._choosing:
            if assistant is not None:
                draft: Speculation | None = self._assistant(assistant)
            elif lookup:
                growth, prompter = self.runtime.growth, self.runtime.prompter
                draft = self._lookup = self._lookup or loading.new_speculation(None, growth, prompter, self.options)
            else:
                draft = self._own_draft
            if draft is not self._draft:
                self._draft = draft
                self.runtime.engine.speculate(draft)

    @contextmanager
    def sparing_the_cores(self) -> Iterator[None]:
        """Keep this thread's torch ops serial. After a parallel one, OpenMP's workers spin on the native pool's cores.

        `torch.set_num_threads` would reach threads that start meanwhile; OpenMP's own setting is for the caller alone.
        """
        set_threads = self._openmp("omp_set_num_threads")
        if set_threads is None:
            yield
            return
        before = torch.get_num_threads()
        set_threads(1)
        try:
            yield
        finally:
            set_threads(before)

    def take_the_cores(self) -> None:
        """From this thread's OpenMP workers, which still spin after a script's softmax. They come back when needed."""
        pause, host = self._openmp("omp_pause_resource"), self._openmp("omp_get_initial_device")
        if pause and host:
            pause(_SOFT_PAUSE, host())
        if pool := self._pool():
            pool.machine.rouse()

    def leave_the_cores(self) -> None:
        """For the script's torch ops. If our threads still spun, torch's would crowd onto the caller's core."""
        if pool := self._pool():
            pool.machine.rest()

    def _pool(self) -> Any:
        """The native back end's threads, if they are in this process."""
        return getattr(self.runtime.backend, "pool", None)

    def _openmp(self, name: str) -> Any:
        """One of its functions, if its workers compete with the model's."""
        return _openmp_function(name) if self.model.placement.backend == "native" else None

    def _assistant(self, assistant: Any) -> Speculation:
        if not isinstance(assistant, torch.nn.Module) or assistant not in self._assistants:
            ours = getattr(assistant, "unstall_model", None)
            small = runtime_of(ours).checkpoint if ours else checkpoint_of(assistant, "assistant_model")
            options = replace(self.options, device=str(self.device))
            self._assistants[assistant] = loading.add_draft_model(self.model, small, options)
        return self._assistants[assistant]


@cache
def _openmp_function(name: str) -> Any:
    """Found through torch's own library, which links it. None where symbols are not looked up that way."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)
