"""A worker process. It runs none of the user's script, so that script needs no `__main__` guard."""

import os
import socket
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

from unstall.backends.devices import gpu_index
from unstall.backends.protocol import Handle
from unstall.backends.ranks.channel import Channel
from unstall.backends.ranks.config import LOAD_SECONDS
from unstall.core.errors import UnstallError, UnstallWarning


def main() -> None:
    channel, orders = Channel(socket.socket(fileno=int(sys.argv[1]))), SimpleQueue[tuple[Any, ...]]()
    threading.Thread(target=_listen, args=(channel, orders), daemon=True).start()

    def forward(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
        if issubclass(category, UnstallWarning):
            channel.send("warning", str(message))

    warnings.showwarning = forward
    try:
        _work(channel, orders)
    except Exception as error:
        ours = isinstance(error, UnstallError)
        with suppress(OSError):
            channel.send("error", type(error) if ours else None, str(error) if ours else repr(error))
    threading.Event().wait()  # until the user's process ends it. Leaving first would make the other ranks fail too


def _listen(channel: Channel, orders: SimpleQueue[tuple[Any, ...]]) -> None:
    """Answers while the rank works, and ends the process with the user's, however that ends."""
    try:
        while True:
            message = channel.receive()
            if message[0] == "ping":
                channel.send("alive")
            else:
                orders.put(message)
    finally:
        os._exit(0)


def _work(channel: Channel, orders: SimpleQueue[tuple[Any, ...]]) -> None:
    _, config, index, store = orders.get()
    import torch
    import torch.distributed as dist

    from unstall.backends.ranks.rank import Rank, on_host

    if index:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115  # one progress bar is enough
    count = config.allowed.ranks
    wait = timedelta(seconds=LOAD_SECONDS)
    dist.init_process_group("gloo", store=dist.FileStore(store, count), rank=index, world_size=count, timeout=wait)
    if config.allowed.device != "cpu":
        config = replace(
            config, allowed=replace(config.allowed, device=f"cuda:{gpu_index(config.allowed.device) + index}")
        )
        torch.cuda.set_device(config.allowed.device)
    rank = Rank(config, count)
    if index == 0:
        channel.send("answer", (rank.backend.limits, rank.placement))
    handles: dict[int, Handle] = {}
    while True:
        order, *arguments = orders.get()
        if order == "submit":
            number, step = arguments
            # At most two steps are in flight. Nobody will ask for an older one's draws.
            handles = {earlier: handle for earlier, handle in handles.items() if earlier == number - 1}
            handles[number] = rank.backend.submit(step)
        elif order == "draws":
            channel.send("answer", list(map(on_host, handles[arguments[0]].result())))
        else:
            answer = getattr(rank, order)(*arguments)  # `grow` or `shrink`, which the ranks do together
            if index == 0:
                channel.send("answer", answer)
