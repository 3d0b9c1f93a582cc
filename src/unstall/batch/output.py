"""The output: one result a line, in OpenAI's shape. It is all the record that a job keeps of what is done.

A result's `id` holds the key of the line that it answers, and a digest of the settings that made it.
"""

import errno
import json
import os
import re
import reprlib
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any

import filelock

from unstall.batch.ledger import Ledger
from unstall.batch.lines import KEY_DIGITS, ROW_PREFIX, STANDARD_STREAM, Line
from unstall.core.errors import ArgumentError, CapacityError, UnstallError, warn

_ID = re.compile(rf"batch_req_(?P<key>[0-9a-f]{{{KEY_DIGITS}}})(?P<settings>[0-9a-f]+)")
_LINE_START = b'{"id":"batch_req_'
_SYNC_SECONDS = 10.0  # the most that a power cut takes. A kill takes nothing
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# All ASCII, so that no reader finds a line break inside a result. An iterator in a reply is an array.
_encode = json.JSONEncoder(separators=(",", ":"), default=list).encode


@dataclass
class Earlier:
    """What earlier runs left."""

    results: int = 0
    errors: int = 0  # among the results
    has_other_settings: bool = False
    stale: list[range] = field(default_factory=list)  # bytes to take out, in order

    def drop(self, span: range) -> None:
        if self.stale and self.stale[-1].stop == span.start:
            span = range(self.stale.pop().start, span.stop)
        self.stale.append(span)


class Output:
    def __init__(self, name: str, file: FileIO, settings: str, earlier: Earlier | None) -> None:
        """`earlier` is None for a pipe or a device, which can be neither read back nor mended."""
        self.earlier = earlier or Earlier()
        self._name, self._file, self._settings = name, file, settings
        self._is_file = earlier is not None
        self._synced = time.monotonic()

    def write_reply(self, line: Line, body: dict[str, Any]) -> None:
        self._write(line, {"status_code": 200, "request_id": f"req_{line.key}", "body": body}, None)

    def write_error(self, line: Line, error: UnstallError) -> str:
        """Returns its message."""
        message = f"Line {line.number}: {error}"
        code = error.code or "invalid_request_error"
        self._write(line, None, {"code": code, "message": message, "param": error.parameter, "line": line.number})
        return message

    def sync(self) -> None:
        if self._is_file:
            with _writing(self._name):
                os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _write(self, line: Line, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        result = {"id": f"batch_req_{line.key}{self._settings}", "custom_id": line.custom_id}
        rest = memoryview(f"{_encode(result | {'response': response, 'error': error})}\n".encode())
        start = self._file.tell() if self._is_file else 0
        with _writing(self._name):
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                if self._is_file:
                    self._file.truncate(start)
                raise
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()


def check_differs(output: str, source: str) -> None:
    """By any name: a link, or standard input that comes from the file."""
    with suppress(OSError):  # one of them is not there
        ours = os.fstat(sys.stdout.fileno()) if output == STANDARD_STREAM else os.stat(output)
        theirs = os.fstat(sys.stdin.fileno()) if source == STANDARD_STREAM else os.stat(source)
        if os.path.samestat(ours, theirs) and stat.S_ISREG(ours.st_mode):
            raise ArgumentError(f"The output, {output}, is the same file as the input. Give -o another name.")


@contextmanager
def open_output(name: str, ledger: Ledger, settings: str, retry_errors: bool) -> Iterator[Output]:
    """Marks in the ledger what is done. A file that is refused is left as it was."""
    with ExitStack() as stack:
        with _writing(name):
            if name == STANDARD_STREAM:
                file, earlier = FileIO(sys.stdout.fileno(), "w", closefd=False), None
            elif os.path.exists(name) and not os.path.isfile(name):
                file, earlier = FileIO(name, "w"), None
            else:
                path = Path(name).resolve()
                stack.enter_context(_only_job(name, path))
                earlier = _read_earlier(name, path, ledger, settings, retry_errors) if path.exists() else Earlier()
                file = _open_mended(path, earlier.stale)
        output = Output(name, stack.enter_context(file), settings, earlier)
        if output.earlier.has_other_settings:
            warn(f"{name} has results from another model or other flags, and they stay. To redo them, delete it.")
        yield output
        output.sync()


@contextmanager
def _only_job(name: str, path: Path) -> Iterator[None]:
    """The system holds the lock, and lets go when a job is killed. So the lock's file means nothing by being there."""
    try:
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise ArgumentError(f"Another job is writing to {name}. Wait for it to end, or give -o another name.") from None
    with lock:
        yield


def _read_earlier(name: str, path: Path, ledger: Ledger, settings: str, retry_errors: bool) -> Earlier:
    earlier, start = Earlier(), 0
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            span = range(start, start := start + len(text))
            if not text.strip():
                continue
            try:
                result = json.loads(text)
            except (ValueError, RecursionError):
                if file.peek(1) or not (earlier.results or _LINE_START.startswith(text[: len(_LINE_START)])):
                    raise _foreign(name, number) from None
                earlier.drop(span)  # torn by a kill
                break
            found = _ID.fullmatch(str(result.get("id"))) if isinstance(result, dict) else None
            if not found:
                raise _foreign(name, number)
            is_done, is_error = ledger.is_done(found["key"]), result.get("error") is not None
            if is_done:
                raise ArgumentError(f"Line {number} of {name} repeats an earlier result. Delete one of the two.")
            if is_error and (retry_errors or is_done is None):  # a bad line may since have been mended
                earlier.drop(span)
            elif is_done is None:
                raise _of_another_input(name, number, result.get("custom_id"))
            else:
                ledger.mark_done(found["key"])
                earlier.results += 1
                earlier.errors += is_error
                earlier.has_other_settings |= not is_error and found["settings"] != settings
    return earlier


def _of_another_input(name: str, number: int, custom_id: Any) -> ArgumentError:
    message = (
        f"{name} belongs to another input: its line {number} answers {reprlib.repr(custom_id)}, which this input "
        "lacks or asks differently. Give -o another name, or delete that line to go on."
    )
    if str(custom_id).startswith(ROW_PREFIX):
        message += " Lines without ids go by their place, so add new ones at the end, and put {} for any removed."
    return ArgumentError(message)


def _foreign(name: str, number: int) -> ArgumentError:
    return ArgumentError(
        f"{name} exists, and its line {number} is not a result of unstall batch. Give -o another name, or delete that "
        "line if it is damaged."
    )


def _open_mended(path: Path, stale: list[range]) -> FileIO:
    """Ready for the next line."""
    if stale and stale[0].stop == path.stat().st_size:
        os.truncate(path, stale[0].start)
    elif stale:
        _rewrite_without(path, stale)
    with ExitStack() as unless_ready:
        file = unless_ready.enter_context(FileIO(path, "a+"))
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")
        unless_ready.pop_all()
    return file


def _rewrite_without(path: Path, stale: list[range]) -> None:
    """Beside it and then in its place, so that a kill or a full disk leaves the one or the other."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with path.open("rb") as old, draft.open("wb") as new:
            shutil.copymode(path, draft)
            for span in stale:
                while old.tell() < span.start and (text := old.readline()):
                    new.write(text)
                old.seek(span.stop)
            shutil.copyfileobj(old, new)
            new.flush()
            os.fsync(new.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno in _NO_ROOM:
            cure = "What it holds is intact. Free some disk space, and run the same command again."
            raise CapacityError(f"Cannot write to {name}: {error.strerror}. {cure}") from None
        raise ArgumentError(f"Cannot write to {name}: {error.strerror or error}. Give -o another name.") from None
