"""The standard streams. Text from a model or a checkpoint must not be able to steer the terminal."""

import io
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from unstall.core.errors import CONTROLS, ArgumentError

if TYPE_CHECKING:  # it brings in NumPy, which `unstall --help` does not need
    from unstall.core.results import Chunk

MAX_PROMPT_MEBIBYTES = 64  # some 16 million tokens: more than any model's context


def read_piped(read: Callable[[int], bytes]) -> bytes:
    """One prompt from standard input, which may never end."""
    limit = MAX_PROMPT_MEBIBYTES * 2**20
    content = read(limit + 1)
    if len(content) > limit:
        raise ArgumentError(
            f"The prompt on standard input is longer than the limit of {MAX_PROMPT_MEBIBYTES} MiB. Shorten it, as "
            "with head -c."
        )
    return content


def use_utf8_on_windows() -> None:
    """There a pipe or a file otherwise gets the old code page, which lacks most of what a model may write."""
    if sys.platform == "win32":
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def tell(message: object) -> None:
    """Progress, timings and errors go to standard error, so that standard output is only the result."""
    print(str(message).translate(CONTROLS), file=sys.stderr, flush=True)


def show(chunks: Iterable["Chunk"]) -> tuple[str, "Chunk"]:
    """Print a stream as it comes, with any reasoning on stderr. Returns its text and its last chunk."""
    table = CONTROLS if sys.stdout.isatty() else {}
    encoding = sys.stdout.encoding or "utf-8"
    pieces, is_reasoning = [], False
    try:
        for chunk in chunks:
            if chunk.reasoning:
                is_reasoning = True
                print(chunk.reasoning.translate(CONTROLS), end="", file=sys.stderr, flush=True)
            if chunk.text and is_reasoning:
                is_reasoning = False
                print("\n", file=sys.stderr, flush=True)
            pieces.append(chunk.text)
            print(chunk.text.translate(table).encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
    return "".join(pieces), chunk


def explain_silence(finish_reason: str | None, has_stop_strings: bool) -> str:
    """Why a reply holds nothing to read."""
    if finish_reason == "length":
        return (
            "There is no text: -n or the context ran out while the model wrote only blanks, special tokens or thoughts."
        )
    if has_stop_strings:
        return "There is no text: a --stop string or the model's end token came first."
    return "There is no text: the model's end token came first."
