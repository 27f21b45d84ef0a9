"""This gateway's usage on its way to the store. No request waits for any of it.

What is written are running totals, never increments. So a write can be repeated, and a store that
has lost some, as one does that is killed, is simply told them again.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable

from msgspec.structs import replace

from .backend import REPEAT_DAYS, Backend, StoreError
from .spending import Spending, day_name
from .spool import Spool, Unwritten
from .store import Store
from .usage import Usage

MAX_ROWS = 100_000  # of tenant, key, model and day
_WRITE_SECONDS = 1.0
# A read takes longer the more rows there are, so it then comes more seldom.
_ROWS_PER_SECOND, _FEWEST_WRITES_PER_READ, _MOST_WRITES_PER_READ = 100, 2, 30
_BATCH_ROWS = 1000
_MOST_NOTED = 256
_EARLIER_DAYS_SECONDS = 300.0  # They change only when counts come late.

_Names = tuple[str, str, str]

log = logging.getLogger(__name__)


class _Day:
    """One writer's."""

    def __init__(self, number: int, writer: str) -> None:
        self.number, self.writer = number, writer
        self.totals: dict[_Names, Usage] = {}
        self.changed: set[_Names] = set()
        self.requests = self.written = 0
        self.spooled_as = ""


class Ledger:
    def __init__(self, store: Store, now: Callable[[], float] = time.time) -> None:
        self.spending = Spending()
        self.problem = ""  # why the store cannot be used
        self.today: tuple[str, list[Usage]] = "", []  # of all gateways, as last read
        self._store, self._now, self._spool = store, now, Spool(store.state_folder)
        self._own: dict[int, _Day] = {}
        self._adopted: list[_Day] = []  # Of gateways that stopped while the store was away.
        self._adopted_for = ""
        self._earlier, self._earlier_at = Spending(), 0.0  # The month before today.
        self._noted: list[tuple[Usage, float | None]] = []
        self._since_start: dict[tuple[str, str], Usage] = {}
        self._dropped = 0

    @property
    def _days(self) -> list[_Day]:
        return [*self._own.values(), *self._adopted]

    @property
    def dropped(self) -> int:
        """Requests whose counts the store will never get."""
        self._count()
        return self._dropped

    @property
    def unwritten(self) -> int:
        self._count()
        return sum(day.requests - day.written for day in self._days)

    @property
    def warnings(self) -> tuple[str, ...]:
        away = f"{self.problem}. Serving goes on, and counts are kept until it is back."
        lost = f"The usage of {self.dropped} requests is lost: the store was away for too long."
        return (*[away] * bool(self.problem), *[lost] * bool(self.dropped))

    def add(self, request: Usage) -> None:
        """Only notes it. Counting many in one go takes a fraction of the time."""
        self._noted.append((request, self._now() if self._store.is_on else None))
        if len(self._noted) >= _MOST_NOTED:
            self._count()

    def totals(self) -> list[Usage]:
        """By tenant and model, since this gateway started, with or without a store."""
        self._count()
        return list(self._since_start.values())

    def adopt(self, left: Unwritten) -> None:
        """Takes on another gateway's counts."""
        self._adopted.append(day := _Day(left.day, left.writer))
        day.totals = {one.names: one for one in left.totals}
        day.changed, day.requests = set(day.totals), sum(one.requests for one in left.totals)
        day.written = day.requests - left.requests
        self.spending.raise_to(left.spending)

    def _count(self) -> None:
        for one, at in self._noted:
            if not (total := self._since_start.get(names := (one.tenant, one.model))):
                total = self._since_start[names] = Usage(*names)
            total.add(one)
            if at is not None:
                self._add_to_day(self._own_day(int(at) // 86400), one)
        self._noted.clear()

    def _own_day(self, number: int) -> _Day:
        if number not in self._own:
            self._own[number] = _Day(number, uuid.uuid4().hex)
        return self._own[number]

    def _add_to_day(self, day: _Day, one: Usage) -> None:
        if total := day.totals.get(names := one.names):
            total.add(one)
        elif sum(len(other.totals) for other in self._own.values()) < MAX_ROWS:
            day.totals[names] = one
        else:
            self._dropped += 1
            return
        day.requests += 1
        day.changed.add(names)
        self.spending.turn_to(day.number)
        self.spending.add([one])

    async def keep_in_step(self) -> None:
        writes = 0  # since the last read
        while True:
            if not self._store.is_on:
                self.problem, self.today = "", ("", [])
                await self._store.turned_on.wait()
            day, rows = self.today
            reads = not day or writes >= _writes_per_read(len(rows))
            await self.step(reads)
            writes = 1 if reads else writes + 1
            self._store.was_asked = True
            await asyncio.sleep(_WRITE_SECONDS)

    async def step(self, reads: bool = True) -> None:
        """Writes what the store lacks. With `reads`, also reads the day of all gateways."""
        today, backend = int(self._now() // 86400), self._store.backend
        if self._adopted_for != backend.name:
            await self._adopt_spooled(backend)
        self._count()
        self._forget_old_days(today)
        try:
            await self._write(backend)
            if reads or self.problem:
                await self._read(backend, today)
        except StoreError as error:
            problem = f"The store {backend.name} cannot be used: {error}"
            if not self.problem:
                log.warning("%s. Trying again.", problem)
            self.problem = problem
            self._own_day(today)  # Even with no request in it, it holds what tenants have spent.
            await self._save(backend)
        else:
            if self.problem:
                log.info("The store %s is back.", backend.name)
            self.problem = ""

    async def flush(self) -> list[Unwritten]:
        """Returns what the store has not taken."""
        if not self._store.is_on:
            return []
        self._count()
        try:
            await self._write(backend := self._store.backend)
        except StoreError:
            if not await self._save(backend):
                log.warning("The usage of %d requests cannot be kept on disk.", self.unwritten)
        return [self._left_of(day, backend) for day in self._days if day.written < day.requests]

    async def close(self) -> None:
        if await self.flush():
            log.warning("The store is away. The usage of %d requests waits for it.", self.unwritten)
        await self._store.close()

    async def _adopt_spooled(self, backend: Backend) -> None:
        self._adopted_for = backend.name
        for left in await asyncio.to_thread(self._spool.load, backend.name, self._store.config):
            if all(day.writer != left.writer for day in self._own.values()):
                self.adopt(left)
                self._adopted[-1].spooled_as = left.file_name

    async def _write(self, backend: Backend) -> None:
        for day in self._days:
            if not await _write_changed(backend, day):
                day.changed.update(day.totals)
                await _write_changed(backend, day)
            if day in self._adopted:
                self._adopted.remove(day)
            if day.spooled_as:
                await asyncio.to_thread(self._spool.remove, day.spooled_as)
                day.spooled_as = ""

    async def _save(self, backend: Backend) -> bool:
        """Returns whether all that the store lacks is on disk."""
        self._count()
        for day in self._days:
            if not day.spooled_as.endswith(f".{day.requests}.json"):
                left = self._left_of(day, backend)
                if not await asyncio.to_thread(self._spool.save, left):
                    return False
                if day.spooled_as:
                    await asyncio.to_thread(self._spool.remove, day.spooled_as)
                day.spooled_as = left.file_name
        return True

    def _left_of(self, day: _Day, backend: Backend) -> Unwritten:
        totals, spent = list(map(replace, day.totals.values())), Spending()
        spent.raise_to(self.spending)  # A copy, which stands still.
        owner, lacking = (backend.name, self._store.config), day.requests - day.written
        return Unwritten(*owner, day.number, day.writer, totals, lacking, spent)

    async def _read(self, backend: Backend, number: int) -> None:
        day = day_name(number)
        is_old = (
            self._earlier.day != number or self._now() > self._earlier_at + _EARLIER_DAYS_SECONDS
        )
        if self._store.has_budgets and is_old:
            earlier = Spending(number)
            for name in [one for one in await backend.days() if day[:8] < one < day]:
                earlier.add(await backend.read_usage(name))
            self._earlier, self._earlier_at = earlier, self._now()
        self.today = day, await backend.read_usage(day)
        stored = Spending(
            number, {}, dict(self._earlier.costs) if self._earlier.day == number else {}
        )
        stored.add(self.today[1])
        self.spending.raise_to(stored)

    def _forget_old_days(self, today: int) -> None:
        """Yesterday stays even when it is written, in case the store loses its end."""
        for day in self._days:
            if today - day.number > (REPEAT_DAYS if day.changed else 1):
                self._dropped += day.requests - day.written
                self._adopted.remove(day) if day in self._adopted else self._own.pop(day.number)
                if day.spooled_as:
                    self._spool.remove(day.spooled_as)


def _writes_per_read(rows: int) -> float:
    wanted = rows / _ROWS_PER_SECOND / _WRITE_SECONDS
    return min(max(wanted, _FEWEST_WRITES_PER_READ), _MOST_WRITES_PER_READ)


async def _write_changed(backend: Backend, day: _Day) -> bool:
    """Whether the store then holds all that was counted before."""
    requests, keys, day.changed = day.requests, day.changed, set()
    totals = list(map(replace, map(day.totals.__getitem__, keys)))  # copies, which stand still
    is_whole = False
    try:
        for start in range(0, len(totals) or 1, _BATCH_ROWS):
            batch = totals[start : start + _BATCH_ROWS]
            held = await backend.write_usage(day_name(day.number), day.writer, batch)
            day.written = min(held, day.requests)  # An adopted writer may still be at work.
        is_whole = day.written >= requests
    finally:
        if not is_whole:
            day.changed |= keys
    return is_whole
