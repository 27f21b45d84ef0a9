"""The input's lines and which of them are answered, on disk so that memory need not hold them."""

import sqlite3
from collections.abc import Iterable, Iterator

from .lines import BadLine, Request

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
CREATE TABLE ids (custom_id TEXT PRIMARY KEY, number INTEGER, digest TEXT) WITHOUT ROWID;
CREATE TABLE requests (number INTEGER PRIMARY KEY, prefix, custom_id, digest, model, path, body);
CREATE TABLE bad (number INTEGER PRIMARY KEY, custom_id, digest, problem);
CREATE TABLE answered (number INTEGER PRIMARY KEY);
"""
_OPEN = "number NOT IN (SELECT number FROM answered)"


class Worklist:
    def __init__(self) -> None:
        # SQLite unlinks a database without a name at once, so even a kill leaves no file.
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)
        self.requests = self.ids = self.without_id = 0

    def close(self) -> None:
        self._db.close()

    def add(self, lines: Iterable[Request | BadLine]) -> None:
        for line in lines:
            if line.custom_id is not None and (first := self._claim(line.custom_id, line)):
                problem = f"Line {first} has the same custom_id. Give each line its own."
                line = BadLine(line.number, None, "", problem)
            if isinstance(line, Request):
                self._db.execute(
                    "INSERT INTO requests (number, custom_id, digest, model, path, body, prefix) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?)",
                    line,
                )
                self.requests += 1
            else:
                self._db.execute("INSERT INTO bad VALUES (?, ?, ?, ?)", line)
                self.without_id += line.custom_id is None

    def _claim(self, custom_id: str, line: Request | BadLine) -> int | None:
        """The number of an earlier line that has this id, if there is one."""
        row = custom_id, line.number, line.digest
        if self._db.execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", row).rowcount:
            self.ids += 1
            return None
        first = self.find(custom_id)
        return first[0] if first else None

    def find(self, custom_id: str) -> tuple[int, str] | None:
        """Its line's number and digest."""
        query = "SELECT number, digest FROM ids WHERE custom_id = ?"
        row: tuple[int, str] | None = self._db.execute(query, (custom_id,)).fetchone()
        return row

    def mark_answered(self, number: int) -> bool:
        """False if it already was."""
        query = "INSERT OR IGNORE INTO answered VALUES (?)"
        return bool(self._db.execute(query, (number,)).rowcount)

    def bad_lines(self) -> Iterator[tuple[BadLine, bool]]:
        """Each with whether the output still lacks it."""
        for *row, is_open in self._db.execute(f"SELECT *, {_OPEN} FROM bad ORDER BY number"):
            yield BadLine(*row), bool(is_open)

    def open_requests(self) -> Iterator[Request]:
        """Those with a common prefix follow each other. The bodies stay out of the sorting."""
        order = f"SELECT number FROM requests WHERE {_OPEN} ORDER BY prefix, number"
        one = (
            "SELECT number, custom_id, digest, model, path, body, prefix FROM requests "
            "WHERE number = ?"
        )
        for number in self._db.execute(order):
            yield Request(*self._db.execute(one, number).fetchone())
