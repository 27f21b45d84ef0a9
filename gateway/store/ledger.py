"""This gateway's usage on its way to the store. No request waits for any of it.

What is written are running totals, never increments. So a write can be repeated, and a store that
has lost some, as one does that is killed, is simply told them again.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ..dialects.chat import Tokens
from .backend import REPEAT_DAYS, Backend, StoreError, Usage
from .store import Store

MAX_ROWS = 100_000  # of tenant, model and day
_WRITE_SECONDS = 1.0
# A read takes longer the more rows there are, so it then comes more seldom.
_ROWS_PER_SECOND, _FEWEST_WRITES_PER_READ, _MOST_WRITES_PER_READ = 100, 2, 30
_BATCH_ROWS = 1000
_MOST_NOTED = 256

_Key = tuple[str, str]  # a tenant and a model

log = logging.getLogger(__name__)


def day_name(number: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(number * 86400))


class _Day:
    def __init__(self, number: int) -> None:
        self.name, self.writer = day_name(number), uuid.uuid4().hex
        self.totals: dict[_Key, Usage] = {}
        self.changed: set[_Key] = set()
        self.requests = self.written = 0


class Ledger:
    def __init__(
        self,
        store: Store,
        on_read: Callable[[str, dict[str, int]], None],
        now: Callable[[], float] = time.time,
    ) -> None:
        """`on_read` gets a day, and the tokens by tenant that the store holds for it."""
        self.problem = ""  # why the store cannot be used
        self.today: tuple[str, list[Usage]] = "", []  # of all gateways, as last read
        self._on_read = on_read
        self._store, self._now = store, now
        self._days: dict[int, _Day] = {}
        self._noted: list[tuple[_Key, Tokens, bool, float | None]] = []
        self._tokens: defaultdict[_Key, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._dropped = 0

    @property
    def dropped(self) -> int:
        """Requests whose counts the store will never get."""
        self._count()
        return self._dropped

    @property
    def unwritten(self) -> int:
        self._count()
        return sum(day.requests - day.written for day in self._days.values())

    @property
    def warnings(self) -> tuple[str, ...]:
        away = f"{self.problem}. Serving goes on, and counts are kept until it is back."
        lost = f"The usage of {self.dropped} requests is lost: the store was away for too long."
        return (*self._store.warnings, *[away] * bool(self.problem), *[lost] * bool(self.dropped))

    def add(self, tenant: str, model: str, tokens: Tokens, is_estimate: bool) -> None:
        """Only notes it. Counting many in one go takes a fraction of the time."""
        at = self._now() if self._store.is_on else None
        self._noted.append(((tenant, model), tokens, is_estimate, at))
        if len(self._noted) >= _MOST_NOTED:
            self._count()

    def tokens(self) -> Mapping[_Key, list[int]]:
        """Since this gateway started, with or without a store. In the order of `Tokens`."""
        self._count()
        return self._tokens

    def _count(self) -> None:
        for key, tokens, is_estimate, at in self._noted:
            totals = self._tokens[key]
            totals[0] += tokens.prompt
            totals[1] += tokens.cached
            totals[2] += tokens.completion
            if at is not None:
                self._add_to_day(int(at) // 86400, key, tokens, is_estimate)
        self._noted.clear()

    def _add_to_day(self, number: int, key: _Key, tokens: Tokens, is_estimate: bool) -> None:
        day = self._days.get(number) or self._days.setdefault(number, _Day(number))
        if (total := day.totals.get(key)) is None:
            if sum(len(one.totals) for one in self._days.values()) >= MAX_ROWS:
                self._dropped += 1
                return
            total = day.totals[key] = Usage(*key)
        total.requests += 1
        total.prompt_tokens += tokens.prompt
        total.cached_tokens += tokens.cached
        total.completion_tokens += tokens.completion
        total.estimated_requests += is_estimate
        day.requests += 1
        day.changed.add(key)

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
        self._count()
        self._forget_old_days(today)
        reads = reads or bool(self.problem)
        try:
            for day in list(self._days.values()):
                await _write(backend, day)
            if reads:
                await self._read(backend, day_name(today))
                await backend.remove_expired()
        except StoreError as error:
            problem = f"The store {backend.name} cannot be used: {error}"
            if not self.problem:
                log.warning("%s. Trying again.", problem)
            self.problem = problem
        else:
            if self.problem:
                log.info("The store %s is back.", backend.name)
            self.problem = ""

    async def close(self) -> None:
        self._count()
        with contextlib.suppress(StoreError):
            for day in list(self._days.values()):
                await _write(self._store.backend, day)
        if self.unwritten:
            log.warning("The usage of %d requests is lost: the store is away.", self.unwritten)
        await self._store.close()

    async def _read(self, backend: Backend, day: str) -> None:
        self.today = day, await backend.read_usage(day)
        tokens = defaultdict[str, int](int)
        for one in self.today[1]:
            tokens[one.tenant] += one.prompt_tokens + one.completion_tokens
        self._on_read(day, tokens)

    def _forget_old_days(self, today: int) -> None:
        """Yesterday stays even when it is written, in case the store loses its end."""
        for number, day in list(self._days.items()):
            if today - number > (REPEAT_DAYS if day.changed else 1):
                self._dropped += day.requests - day.written
                del self._days[number]


def _writes_per_read(rows: int) -> float:
    wanted = rows / _ROWS_PER_SECOND / _WRITE_SECONDS
    return min(max(wanted, _FEWEST_WRITES_PER_READ), _MOST_WRITES_PER_READ)


async def _write(backend: Backend, day: _Day) -> None:
    if not await _write_changed(backend, day):
        day.changed.update(day.totals)
        await _write_changed(backend, day)


async def _write_changed(backend: Backend, day: _Day) -> bool:
    """Whether the store then holds all that was counted before."""
    requests, keys, day.changed = day.requests, day.changed, set()
    totals = list(map(replace, map(day.totals.__getitem__, keys)))  # copies, which stand still
    is_whole = False
    try:
        for start in range(0, len(totals) or 1, _BATCH_ROWS):
            batch = totals[start : start + _BATCH_ROWS]
            day.written = await backend.write_usage(day.name, day.writer, batch)
        is_whole = day.written >= requests
    finally:
        if not is_whole:
            day.changed |= keys
    return is_whole
