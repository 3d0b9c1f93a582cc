"""The input: one request a line, read as often as needed and never whole."""

import codecs
import hashlib
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from unstall.core import checks
from unstall.core.errors import ArgumentError, CapacityError
from unstall.core.frozen import frozen
from unstall.protocols.body import MAX_BODY_BYTES, parse_object
from unstall.protocols.errors import HttpError

STANDARD_STREAM = "-"
KEY_DIGITS = 24
ROW_PREFIX = "row-"  # of the id that a plain line gets if it has none

_BLANKS = " \t\r\n\ufeff"  # files that were joined have a byte-order mark at each seam
_ENVELOPE = ("custom_id", "method", "url", "body")
# The key that says which route a plain line is for.
_PLAIN_PATHS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}
_ONE_A_LINE = "Give each request one line. For a file that is an array, or is indented: jq -c 'arrays[], objects' FILE"


@frozen
class Line:
    number: int  # as an editor counts, with blank lines
    key: str  # a digest of what it asks, by which its result is known. The way that the file was saved is no part of it
    custom_id: str | int | None
    size: int
    path: str
    body: dict[str, Any]
    is_plain: bool  # only a body, and not in OpenAI's envelope
    fault: str | None  # why it is no request


class Input:
    def __init__(self, name: str, text: IO[str]) -> None:
        self.name = name
        self._text = text

    def lines(self) -> Iterator[Line]:
        """From the start, without the blank ones."""
        self._text.seek(0)
        number = row = 0
        try:
            while text := self._text.readline(MAX_BODY_BYTES + 1):
                number += 1
                is_whole = len(text) <= MAX_BODY_BYTES or text.endswith("\n")
                if not is_whole:
                    self._skip_to_next_line()
                if text := text.strip(_BLANKS):
                    row += 1
                    yield _read(text, is_whole, number, row)
        except UnicodeError as error:
            raise ArgumentError(f"{self.name} is damaged UTF-16 ({error}). Save it as UTF-8.") from None

    def _skip_to_next_line(self) -> None:
        while (rest := self._text.readline(2**20)) and not rest.endswith("\n"):
            pass


@contextmanager
def open_input(name: str) -> Iterator[Input]:
    """A pipe is copied to a temporary file, as all the ids are checked before any work begins."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if name == STANDARD_STREAM else stack.enter_context(open(name, "rb"))
        except OSError as error:
            raise ArgumentError(f"Cannot read {name}: {error.strerror}. Give -i a file of JSON lines.") from None
        if name == STANDARD_STREAM or not file.seekable():
            file = stack.enter_context(_copy_of(file))
        head = file.read(4)
        if head.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"PAR1")):
            raise ArgumentError(f"{name} is compressed, or is Parquet. Give JSON lines, as in: zcat FILE | ... -i -")
        encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        text = stack.enter_context(io.TextIOWrapper(file, encoding, "surrogateescape"))
        yield Input("standard input" if name == STANDARD_STREAM else name, text)


def _copy_of(pipe: IO[bytes]) -> IO[bytes]:
    try:
        with ExitStack() as unless_copied:
            file = unless_copied.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
            unless_copied.pop_all()
    except OSError as error:
        cure = "Free some space, set TMPDIR, or give -i a file."
        raise CapacityError(f"Cannot copy the input to a temporary file: {error.strerror}. {cure}") from None
    return file


def _read(text: str, is_whole: bool, number: int, row: int) -> Line:
    """`row` counts the lines that are not blank."""
    content: Any = text
    custom_id, fault = None, None
    body: dict[str, Any] = {}
    path, is_plain = "", False
    try:
        content = fields = _parse(text, is_whole)
        is_plain = fields.keys().isdisjoint(("body", "url")) or not fields.keys().isdisjoint(_PLAIN_PATHS)
        custom_id = _custom_id(fields, f"{ROW_PREFIX}{row}" if is_plain else None)
        path, body = _plain_request(fields) if is_plain else _enveloped_request(fields)
    except (ArgumentError, HttpError) as error:
        fault = str(error).replace(": line 1 column", ": column")  # the JSON parser saw only this line
    identity = json.dumps([custom_id, row if custom_id is None else None, content], sort_keys=True)
    key = hashlib.sha256(identity.encode()).hexdigest()[:KEY_DIGITS]
    return Line(number, key, custom_id, len(text), path, body, is_plain, fault)


def _parse(text: str, is_whole: bool) -> dict[str, Any]:
    if not is_whole:
        raise ArgumentError(f"It is past the limit of {MAX_BODY_BYTES:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentError("It is not UTF-8. Save the file as UTF-8.") from None
    try:
        return parse_object("It", text)
    except ArgumentError as error:
        if text == "{" or text.startswith("["):
            raise ArgumentError(f"{error} {_ONE_A_LINE}") from None
        raise


def _custom_id(fields: dict[str, Any], default: str | None) -> str | int:
    given = next((each for each in (fields.get("custom_id"), fields.get("id"), default) if each is not None), None)
    if given is None:
        raise ArgumentError("custom_id is missing. Give each line its own.")
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise checks.refuse("custom_id", given, "a string or a whole number")
    return given


def _plain_request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    paths = [path for name, path in _PLAIN_PATHS.items() if fields.get(name) is not None]
    if len(paths) != 1:
        raise ArgumentError("It must have either prompt or messages, or else OpenAI's custom_id, url and body.")
    body = {name: value for name, value in fields.items() if name not in ("custom_id", "id")}
    match body.get("prompt"):
        case [{"role": _}, *_]:  # a chat, as `generate` takes it
            return _PLAIN_PATHS["messages"], body | {"messages": body["prompt"], "prompt": None}
    return paths[0], body


def _enveloped_request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    checks.known_names("field", (name[:100] for name in fields if name not in ("id", "metadata")), _ENVELOPE)
    checks.choice("method", fields.get("method") or "post", ["post"])
    url, body = fields.get("url"), fields.get("body")
    if not isinstance(url, str):
        raise checks.refuse("url", url, "a path, such as '/v1/chat/completions'")
    if not isinstance(body, dict):
        raise checks.refuse("body", body, "a JSON object")
    return "/v1/" + url.strip().strip("/").removeprefix("v1/"), body  # Azure's files leave out the /v1
