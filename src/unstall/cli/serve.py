"""`unstall serve`"""

import gc
import ipaddress
import signal
import socket
import sys
from typing import Annotated

from typer import Option

from unstall.cli.flags import LoadFlags
from unstall.cli.terminal import tell
from unstall.core.errors import ArgumentError, warn


def serve(
    loading: LoadFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="UNSTALL_API_KEY", help="Guards all but /health.")] = None,
    name: Annotated[str | None, Option(help="The model's name in replies. By default, MODEL.")] = None,
    max_queue: Annotated[int | None, Option(min=1, help="Completions in progress before a 429; 1,024.")] = None,
    drain_seconds: Annotated[int, Option(min=0, help="How long replies may go on after SIGTERM.")] = 60,
    allow_origin: Annotated[
        list[str] | None, Option(help="Let web pages from this origin call it, or * for all. May be repeated.")
    ] = None,
    split_reasoning: Annotated[
        bool, Option("--split-reasoning", help="Give every chat completion's reasoning as reasoning_content.")
    ] = False,
) -> None:
    """Serve OpenAI's and Anthropic's HTTP APIs."""
    from unstall.server import create_app  # first, as it says what to install
    from unstall.server.guard import check_key, check_origins
    from unstall.server.listening import Server

    api_key, origins = check_key(api_key), check_origins(allow_origin)
    with _bind(host, port) as listener, loading.load() as model:
        app = create_app(
            model,
            api_key=api_key,
            name=name or loading.name,
            max_queue=max_queue,
            allow_origin=origins,
            split_reasoning=split_reasoning,
        )
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            warn(f"Anyone who can reach {address} can use this model. Set --api-key.")
        # uvicorn drains and then raises the signal again, which would skip closing the model.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        gc.freeze()  # or each full collection walks everything loaded, while every stream waits
        listener.listen()
        tell(model.placement)
        tell(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        Server(app, listener, drain_seconds).run()


def _bind(host: str, port: int) -> socket.socket:
    """Before loading, so that a port in use is known at once. Connections are refused until the model is ready."""
    try:
        addresses = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # where it would allow two servers on one port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from None
    return listener
