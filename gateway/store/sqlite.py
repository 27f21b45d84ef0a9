"""The store as a file, which all gateways of one machine share."""

import asyncio
import shutil
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .backend import FORMAT, TIMEOUT_SECONDS, Gate, Space, StoreError, Turn, other_format
from .usage import COUNTS, Usage, from_stored, stored_counts

T = TypeVar("T")


def _booking(table: str, column: str) -> str:
    """Keeps each tenant's sum of bytes, from what the table holds now."""
    add = "ON CONFLICT (tenant) DO UPDATE SET bytes = bytes + excluded.bytes"
    return f"""
    INSERT INTO stored_bytes SELECT tenant, sum(length({column})) FROM {table}
    WHERE NOT EXISTS (SELECT 1 FROM sqlite_master WHERE name = '{table}_added')
    GROUP BY tenant {add};
    CREATE TRIGGER IF NOT EXISTS {table}_added AFTER INSERT ON {table} BEGIN
        INSERT INTO stored_bytes VALUES (new.tenant, length(new.{column})) {add};
    END;
    CREATE TRIGGER IF NOT EXISTS {table}_removed AFTER DELETE ON {table} BEGIN
        UPDATE stored_bytes SET bytes = bytes - length(old.{column}) WHERE tenant = old.tenant;
    END;
    """


# It only adds, in one transaction, so it can be run on any file of this format, and be cut short.
# `usage` has no column for a key. It is read, and no longer written.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS usage (
    day TEXT NOT NULL, writer TEXT NOT NULL, tenant TEXT NOT NULL, model TEXT NOT NULL,
    requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL, estimated_requests INTEGER NOT NULL,
    PRIMARY KEY (day, writer, tenant, model)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS counts (
    day TEXT NOT NULL, writer TEXT NOT NULL, tenant TEXT NOT NULL, model TEXT NOT NULL,
    key TEXT NOT NULL, {", ".join(f"{name} INTEGER NOT NULL" for name in COUNTS)},
    PRIMARY KEY (day, writer, tenant, model, key)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS responses (
    tenant TEXT NOT NULL, id TEXT NOT NULL, expires REAL NOT NULL, response BLOB NOT NULL,
    PRIMARY KEY (tenant, id)
);
CREATE TABLE IF NOT EXISTS turns (
    tenant TEXT NOT NULL, id TEXT NOT NULL, expires REAL NOT NULL, previous TEXT NOT NULL,
    items BLOB NOT NULL, PRIMARY KEY (tenant, id)
);
CREATE INDEX IF NOT EXISTS responses_by_expiry ON responses (expires);
CREATE INDEX IF NOT EXISTS turns_by_expiry ON turns (expires);
CREATE TABLE IF NOT EXISTS stored_bytes (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
{_booking("responses", "response")}
{_booking("turns", "items")}
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Rows cross as one JSON text. One by one, each would take the GIL from the event loop.
_WRITE_USAGE = f"""
INSERT INTO counts (day, writer, tenant, model, key, {", ".join(COUNTS)})
SELECT ?, ?, {", ".join(f"json_extract(value, '$[{at}]')" for at in range(3 + len(COUNTS)))}
FROM json_each(?) WHERE true
ON CONFLICT (day, writer, tenant, model, key)
DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in COUNTS)}
WHERE excluded.requests > requests
"""
_READ_USAGE = f"""
SELECT json_group_array(json_array(tenant, model, key, {", ".join(COUNTS)})) FROM (
    SELECT tenant, model, key, {", ".join(f"sum({name}) AS {name}" for name in COUNTS)} FROM (
        SELECT tenant, model, key, {", ".join(COUNTS)} FROM counts WHERE day = ?1
        UNION ALL
        SELECT tenant, model, '', {", ".join(COUNTS[:5])}, 0, 0, 0, 0 FROM usage WHERE day = ?1
    )
    GROUP BY tenant, model, key
)
"""
_SPACE = """
SELECT (SELECT total(bytes) FROM stored_bytes WHERE tenant = ?), freelist_count * page_size
FROM pragma_freelist_count, pragma_page_size
"""
_READ_TURNS = """
WITH RECURSIVE chain (id, previous, items) AS (
    SELECT id, previous, items FROM turns JOIN responses USING (tenant, id)
    WHERE tenant = :tenant AND id = :id AND responses.expires > :now
    UNION ALL
    SELECT turns.id, turns.previous, turns.items
    FROM chain JOIN turns ON turns.tenant = :tenant AND turns.id = chain.previous
    LIMIT :most
)
SELECT * FROM chain
"""
_REMOVED_AT_ONCE = 2000  # All else waits meanwhile.


class Sqlite:
    """One thread does all the work, so the event loop never waits for the disk."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._thread = ThreadPoolExecutor(1, "store")
        self._gate = Gate(1)
        self._connection: sqlite3.Connection | None = None

    async def write_usage(self, day: str, writer: str, totals: Sequence[Usage]) -> int:
        rows = msgspec.json.encode([[*one.names, *stored_counts(one)] for one in totals]).decode()

        def write(db: sqlite3.Connection) -> int:
            if totals:
                db.execute(_WRITE_USAGE, (day, writer, rows))
            held = "SELECT total(requests) FROM counts WHERE day = ? AND writer = ?"
            return int(db.execute(held, (day, writer)).fetchone()[0])

        return await self._run(write)

    async def read_usage(self, day: str) -> list[Usage]:
        [(rows,)] = await self._rows(_READ_USAGE, day)
        try:
            return [from_stored(row[:3], row[3:]) for row in msgspec.json.decode(rows)]
        except (ValueError, TypeError):
            raise StoreError(f"the usage of {day} was not written by warmgate") from None

    async def days(self) -> list[str]:
        query = "SELECT DISTINCT day FROM usage UNION SELECT DISTINCT day FROM counts"
        return [day for (day,) in await self._rows(query)]

    async def space(self, tenant: str) -> Space:
        def measure(db: sqlite3.Connection) -> Space:
            db.execute("BEGIN IMMEDIATE")
            own, reusable = db.execute(_SPACE, (tenant,)).fetchone()
            disk = shutil.disk_usage(self._path.parent)
            return Space(int(own), disk.free + reusable, disk.total)

        return await self._run(measure)

    async def write_response(
        self, tenant: str, turn: Turn, response: bytes, earlier: Sequence[str], seconds: float
    ) -> None:
        def write(db: sqlite3.Connection) -> None:
            expires = time.time() + seconds
            db.execute(
                "REPLACE INTO responses (tenant, id, expires, response) VALUES (?, ?, ?, ?)",
                (tenant, turn.id, expires, response),
            )
            db.execute(
                "REPLACE INTO turns (tenant, expires, id, previous, items) VALUES (?, ?, ?, ?, ?)",
                (tenant, expires, *turn),
            )
            db.executemany(
                "UPDATE turns SET expires = max(expires, ?) WHERE tenant = ? AND id = ?",
                [(expires, tenant, id) for id in earlier],
            )

        await self._run(write)

    async def read_response(self, tenant: str, id: str) -> bytes | None:
        query = "SELECT response FROM responses WHERE tenant = ? AND id = ? AND expires > ?"
        rows = await self._rows(query, tenant, id, time.time())
        return rows[0][0] if rows else None

    async def read_turns(self, tenant: str, id: str, most: int) -> list[Turn]:
        values = {"tenant": tenant, "id": id, "now": time.time(), "most": most}
        return await self._run(lambda db: [Turn(*row) for row in db.execute(_READ_TURNS, values)])

    async def delete_response(self, tenant: str, id: str) -> bool:
        def delete(db: sqlite3.Connection) -> bool:
            query = "DELETE FROM responses WHERE tenant = ? AND id = ? AND expires > ?"
            if was_there := db.execute(query, (tenant, id, time.time())).rowcount > 0:
                db.execute("DELETE FROM turns WHERE tenant = ? AND id = ?", (tenant, id))
            return was_there

        return await self._run(delete)

    async def remove_expired(self) -> bool:
        def remove(db: sqlite3.Connection) -> int:
            removed = 0
            for table in ("responses", "turns"):
                expired = f"SELECT rowid FROM {table} WHERE expires <= ? LIMIT {_REMOVED_AT_ONCE}"
                query = f"DELETE FROM {table} WHERE rowid IN ({expired})"
                removed += db.execute(query, (now,)).rowcount
            return removed

        now, has_removed = time.time(), False
        while await self._run(remove):
            has_removed = True
        if has_removed:  # The log still holds the pages as they were.
            await self._rows("PRAGMA wal_checkpoint(TRUNCATE)")
        return bool(await self._rows("SELECT 1 FROM turns LIMIT 1"))

    async def aclose(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self._run(lambda db: db.execute(query, values).fetchall())

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            async with self._gate.enter():
                return await asyncio.wrap_future(self._thread.submit(self._transact, work))
        except OSError as error:
            raise StoreError(error.strerror) from None
        except (sqlite3.Error, RuntimeError) as error:  # the second, once it is closed
            raise StoreError(error) from None

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if self._connection is None:
                self._connect()
            assert self._connection
            with self._connection as db:
                _check_format(db)
                return work(db)
        except (sqlite3.Error, StoreError):
            self._disconnect()  # so that a file which is put right is found
            raise

    def _connect(self) -> None:
        # Conversations are in it. SQLite gives its other files the same mode.
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(0o600)
        db = self._connection = sqlite3.connect(self._path, timeout=TIMEOUT_SECONDS - 1)
        # Without recursive triggers, REPLACE would not count what it deletes.
        for setting in ("synchronous = NORMAL", "secure_delete = ON", "recursive_triggers = ON"):
            db.execute(f"PRAGMA {setting}")
        _check_format(db)
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'counts'").fetchone():
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(_SCHEMA)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


def _check_format(db: sqlite3.Connection) -> None:
    [found] = db.execute("PRAGMA user_version").fetchone()
    if found not in (0, FORMAT):
        raise other_format(found)
