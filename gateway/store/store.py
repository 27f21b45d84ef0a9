"""The store that the file asks for, if it asks for one. Neither library is imported before that."""

import asyncio
import contextlib
import time
from pathlib import Path

from ...routing.protocol.store_address import NO_STORE, parse_store
from ...routing.protocol.table import ResponseSettings, Table
from ...routing.protocol.tenants import Tenant
from .backend import Backend, StoreError
from .files import FIRST_FILE, claim

_FIRST_READ_SECONDS = 1.0
_SWEEP_SECONDS, _SWEEP_OTHERS_SECONDS = 1.0, 60.0


def open_store(url: str | None, file: Path) -> Backend:
    """It connects at its first use."""
    if url:
        from .redis import Valkey

        return Valkey(parse_store(url))
    from .sqlite import Sqlite

    return Sqlite(file)


class Store:
    def __init__(self, state_folder: Path) -> None:
        self.is_on = self.has_budgets = False
        self.was_asked = False  # for today's usage, whether or not it answered
        self.turned_on = asyncio.Event()
        self.responses: ResponseSettings | None = None
        self.state_folder, self.config = state_folder, ""
        self._moved = asyncio.Event()
        self._url: str | None = None
        self._file = state_folder / FIRST_FILE
        self._claimed_for: tuple[str, tuple[Tenant, ...]] | None = None
        self._backend: Backend | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._first_table_at: float | None = None

    @property
    def is_starting(self) -> bool:
        """Just after a restart, the day's limits are not known yet."""
        waited = time.monotonic() - (self._first_table_at or 0)
        return self.is_on and not self.was_asked and waited < _FIRST_READ_SECONDS

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise StoreError("the file no longer asks for one")
        return self._backend

    def apply(self, table: Table) -> None:
        self.responses, self.config = table.responses, table.file
        self.has_budgets = any(t.limits and t.limits.cost_per_month for t in table.tenants)
        is_on = table.store != NO_STORE and bool(table.tenants or table.store or table.responses)
        file, owner = self._file, (table.file, table.tenants)
        if is_on and not table.store and table.file and owner != self._claimed_for:
            keys = [key.hash for tenant in table.tenants for key in tenant.full_keys]
            file, self._claimed_for = claim(self.state_folder, table.file, keys), owner
        if (is_on, table.store, file) != (self.is_on, self._url, self._file):
            if self._backend:
                self._closing.add(task := asyncio.create_task(self._backend.aclose()))
                task.add_done_callback(self._closing.discard)
            self._backend = open_store(table.store, file) if is_on else None
            self.is_on, self._url, self._file = is_on, table.store, file
            self.turned_on.set() if is_on else self.turned_on.clear()
            self._moved.set()
        self._first_table_at = self._first_table_at or time.monotonic()

    async def keep_swept(self) -> None:
        while True:
            await self.turned_on.wait()
            with contextlib.suppress(StoreError):  # The ledger reports it.
                await self.backend.remove_expired()
            await asyncio.sleep(_SWEEP_SECONDS)

    async def keep_others_swept(self) -> None:
        """Prompts also expire in a file that no gateway uses any more."""
        while True:
            self._moved.clear()
            holds_more = False
            for file in await asyncio.to_thread(list, self.state_folder.glob("store*.sqlite")):
                with contextlib.suppress(StoreError):
                    async with contextlib.aclosing(open_store(None, file)) as other:
                        holds_more |= await other.remove_expired()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_OTHERS_SECONDS if holds_more else None):
                    await self._moved.wait()

    async def close(self) -> None:
        if self._backend:
            await self._backend.aclose()
