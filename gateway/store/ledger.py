"""This gateway's usage on its way to the store. No request waits for any of it.

What is written are running totals, never increments. So a write can be repeated, and a store that
has lost some, as one does that is killed, is simply told them again.
"""

import asyncio
import contextlib
import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from ..dialects.chat import Tokens
from .backend import REPEAT_DAYS, Backend, StoreError, Usage
from .store import Store

MAX_ROWS = 100_000  # of tenant, model and day
_WRITE_SECONDS = 0.5
_WRITES_PER_READ = 4
_BATCH_ROWS = 1000

log = logging.getLogger(__name__)


def day_name(number: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(number * 86400))


class _Day:
    def __init__(self, number: int) -> None:
        self.name, self.writer = day_name(number), uuid.uuid4().hex
        self.totals: dict[tuple[str, str], Usage] = {}
        self.changed: set[tuple[str, str]] = set()
        self.requests = self.written = 0


class Ledger:
    def __init__(self, store: Store, now: Callable[[], float] = time.time) -> None:
        self.problem = ""  # why the store cannot be used
        self.dropped = 0  # requests whose counts it will never get
        self.today: tuple[str, list[Usage]] = "", []  # of all gateways, as last read
        self.on_read: Callable[[str, dict[str, int]], None] = lambda day, tokens_by_tenant: None
        self._store, self._now = store, now
        self._days: dict[int, _Day] = {}

    @property
    def unwritten(self) -> int:
        return sum(day.requests - day.written for day in self._days.values())

    @property
    def warnings(self) -> tuple[str, ...]:
        away = f"{self.problem}. Serving goes on, and counts are kept until it is back."
        lost = f"The usage of {self.dropped} requests is lost: the store was away for too long."
        return (*self._store.warnings, *[away] * bool(self.problem), *[lost] * bool(self.dropped))

    def add(self, tenant: str, model: str, tokens: Tokens, is_estimate: bool) -> None:
        number, key = int(self._now()) // 86400, (tenant, model)
        day = self._days.get(number) or self._days.setdefault(number, _Day(number))
        if (total := day.totals.get(key)) is None:
            if sum(len(one.totals) for one in self._days.values()) >= MAX_ROWS:
                self.dropped += 1
                return
            total = day.totals[key] = Usage(tenant, model)
        total.requests += 1
        total.prompt_tokens += tokens.prompt
        total.cached_tokens += tokens.cached
        total.completion_tokens += tokens.completion
        total.estimated_requests += is_estimate
        day.requests += 1
        day.changed.add(key)

    async def keep_in_step(self) -> None:
        for turn in itertools.count():
            if not self._store.is_on:
                self.problem, self.today = "", ("", [])
                await self._store.turned_on.wait()
            await self.step(reads=not (turn % _WRITES_PER_READ and self.today[0]))
            self._store.was_asked = True
            await asyncio.sleep(_WRITE_SECONDS)

    async def step(self, reads: bool = True) -> None:
        """Writes what has changed. With `reads`, also finds out what the store holds."""
        today, backend = int(self._now() // 86400), self._store.backend
        self._forget_old_days(today)
        reads = reads or bool(self.problem)
        try:
            for day in list(self._days.values()):
                if day.changed or reads:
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
        with contextlib.suppress(StoreError):
            for day in self._days.values():
                await _write(self._store.backend, day)
        if self.unwritten:
            log.warning("The usage of %d requests is lost: the store is away.", self.unwritten)
        await self._store.close()

    async def _read(self, backend: Backend, day: str) -> None:
        self.today = day, await backend.read_usage(day)
        tokens = Counter[str]()
        for one in self.today[1]:
            tokens[one.tenant] += one.prompt_tokens + one.completion_tokens
        self.on_read(day, tokens)

    def _forget_old_days(self, today: int) -> None:
        """Yesterday stays even when it is written, in case the store loses its end."""
        for number, day in list(self._days.items()):
            if today - number > (REPEAT_DAYS if day.changed else 1):
                self.dropped += day.requests - day.written
                del self._days[number]


async def _write(backend: Backend, day: _Day) -> None:
    if not await _write_changed(backend, day):
        day.changed.update(day.totals)
        await _write_changed(backend, day)


async def _write_changed(backend: Backend, day: _Day) -> bool:
    """Whether the store then holds all that was counted before."""
    requests, totals = day.requests, [replace(day.totals[key]) for key in day.changed]
    for start in range(0, len(totals) or 1, _BATCH_ROWS):
        batch = totals[start : start + _BATCH_ROWS]
        day.written = await backend.write_usage(day.name, day.writer, batch)
    if day.written < requests:
        return False
    for sent in totals:
        if day.totals[sent.tenant, sent.model].requests == sent.requests:
            day.changed.remove((sent.tenant, sent.model))
    return True
