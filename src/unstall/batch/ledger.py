"""Which lines a job has, and which are done. It is in a temporary file, so that memory does not grow with the job."""

import json
import reprlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from unstall.batch.lines import Line
from unstall.core.errors import ArgumentError, CapacityError


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.total = 0
        self._database = database
        database.execute("CREATE TABLE lines (key TEXT PRIMARY KEY, id TEXT UNIQUE, number INT, done INT)")

    def enter(self, name: str, lines: Iterable[Line]) -> None:
        for line in lines:
            custom_id = None if line.custom_id is None else json.dumps(line.custom_id)
            try:
                self._database.execute("INSERT INTO lines VALUES (?, ?, ?, 0)", (line.key, custom_id, line.number))
            except sqlite3.IntegrityError:
                (first,) = self._database.execute("SELECT number FROM lines WHERE id = ?", (custom_id,)).fetchone()
                raise ArgumentError(
                    f"Lines {first} and {line.number} of {name} have a duplicate custom_id, "
                    f"{reprlib.repr(line.custom_id)}. Give each line its own."
                ) from None
            self.total += 1

    def is_done(self, key: str) -> bool | None:
        """None if the job has no such line."""
        found = self._database.execute("SELECT done FROM lines WHERE key = ?", (key,)).fetchone()
        return None if found is None else bool(found[0])

    def mark_done(self, key: str) -> None:
        self._database.execute("UPDATE lines SET done = 1 WHERE key = ?", (key,))


@contextmanager
def open_ledger() -> Iterator[Ledger]:
    try:
        with closing(sqlite3.connect("")) as database:  # no name: a file that nothing else sees, gone even after a kill
            yield Ledger(database)
    except sqlite3.OperationalError as error:
        message = f"Cannot keep the job's ids in a temporary file: {error}. Free some space, or set TMPDIR."
        raise CapacityError(message) from None
