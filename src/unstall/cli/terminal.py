"""Printing. Text from a model or a checkpoint must not be able to steer the terminal."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from unstall.core.errors import CONTROLS

if TYPE_CHECKING:  # it brings in NumPy, which `unstall --help` does not need
    from unstall.core.results import Chunk


def tell(message: object) -> None:
    """Progress, timings and errors go to standard error, so that standard output is only the result."""
    print(str(message).translate(CONTROLS), file=sys.stderr, flush=True)


def show(chunks: Iterable["Chunk"]) -> tuple[str, "Chunk"]:
    """Print a stream as it comes. Returns its text and its last chunk."""
    table = CONTROLS if sys.stdout.isatty() else {}
    encoding = sys.stdout.encoding or "utf-8"
    pieces = []
    try:
        for chunk in chunks:
            pieces.append(chunk.text)
            print(chunk.text.translate(table).encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
    return "".join(pieces), chunk
