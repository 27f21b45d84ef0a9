"""Watches one endpoint, and tells its health machine what it finds.

Checks and trial requests may wait long for an answer. Another loop keeps time meanwhile.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable

import orjson

from ...routing import health, outliers
from ...routing.balance.router import Router
from ...routing.health import Failed, Observed, Passed, State
from .. import clock
from .endpoint import Endpoint, ModelCard
from .introductions import keep_introducing
from .pool import describe_failure, is_our_own_shortage

CHECK_SECONDS = 1.0
_RECHECK_SECONDS = 0.25
_MODELS_SECONDS = 5.0
# A scrape costs an engine 10 to 25 ms. A peer's reading puts ours off, so many gateways ask no
# more often than one.
_METRICS_SECONDS = 2.0
_NO_METRICS_SECONDS = 30.0
# Under a flood, an engine answers late. How long a silence may last is for its health to say.
_TIMEOUT_SECONDS = 30.0


class _Unwell(Exception):
    pass


def _about(seconds: float) -> float:
    """Endpoints that came with one table would otherwise all be asked at the same moments."""
    return seconds * random.uniform(0.1, 1.5)


class Watcher:
    def __init__(self, endpoint: Endpoint, router: Router, on_reading: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._router = router
        self._on_reading = on_reading
        self._models_due = 0.0
        self._trial_due = asyncio.Event()
        self._progress: float | None = None

    async def watch(self) -> None:
        """Returns when it has left the table, and its last request has ended."""
        endpoint = self._endpoint
        try:
            async with asyncio.TaskGroup() as tasks:
                ours = self._keep_checking, self._keep_trying
                watching = [self._keep_connectable] if endpoint.provider else ours
                loops = [tasks.create_task(loop()) for loop in watching]
                if endpoint.entry.cache_port:
                    loops.append(tasks.create_task(keep_introducing(endpoint)))
                while endpoint.is_listed or endpoint.replica.owned:
                    await asyncio.sleep(CHECK_SECONDS / 2)
                    endpoint.pool.prune()
                    if not endpoint.provider:
                        await self._observe()
                for loop in loops:
                    loop.cancel()
        finally:
            endpoint.pool.prune(0)
            endpoint.checks.prune(0)

    async def _observe(self) -> None:
        endpoint, now = self._endpoint, clock.awake()
        replica, running = endpoint.replica, list(endpoint.running)
        progress, before = replica.reading.progress, self._progress
        has_moved = sum(one.poll(now) for one in running) > 0 or endpoint.has_moved
        # Without counters, a long answer that is not streamed looks just like a stall.
        is_sure = progress is not None or not endpoint.health.is_reachable
        since = min((one.quiet_since for one in running if is_sure or one.is_streamed), default=now)
        has_answered = endpoint.pool.heard or endpoint.checks.heard
        endpoint.pool.heard = endpoint.checks.heard = endpoint.has_moved = False
        self._progress = progress
        is_counted = progress is not None and endpoint.health.is_reachable
        age = max(0, time.monotonic() - replica.read_at) if is_counted else 0
        has_moved |= progress != before
        endpoint.tell(Observed(has_answered, has_moved, now - since, age, replica.owned > 0))
        if self._needs_trial(now):
            self._trial_due.set()
        for one in running if endpoint.health.problem else ():
            await one.reconsider(is_sure)

    def _needs_trial(self, now: float) -> bool:
        """A request of one token says what neither checks nor clients' requests can."""
        endpoint, state = self._endpoint, self._endpoint.health.state
        if state in (State.NEW, State.DOWN):
            return False
        has_slow_checks = now - endpoint.health.heard_at > health.SILENCE_SECONDS / 3
        # Left without requests, it could never show that it has recovered.
        is_idle = state is State.STALLED and endpoint.is_left_out and not endpoint.replica.owned
        is_due = endpoint.reputation.is_due_for_trial(now)
        return is_idle or is_due or (has_slow_checks and endpoint.health.is_concurrent)

    async def _keep_trying(self) -> None:
        endpoint = self._endpoint
        while await self._trial_due.wait():
            has_passed = await endpoint.passes_trial(_TIMEOUT_SECONDS)
            endpoint.has_moved |= has_passed
            if endpoint.reputation.is_due_for_trial(now := clock.awake()):
                endpoint.rate(outliers.tried(endpoint.reputation, has_passed, now))
            await asyncio.sleep(CHECK_SECONDS)
            self._trial_due.clear()

    async def _keep_connectable(self) -> None:
        """A provider is sent nothing but clients' requests, since others may cost or be limited."""
        endpoint = self._endpoint
        endpoint.tell(Passed(False), [{"id": endpoint.entry.id, "owned_by": "hosted"}])
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with contextlib.suppress(OSError):
                if endpoint.health.problem:
                    (await endpoint.checks.connect()).abort()
                    endpoint.tell(Passed(False))

    async def _keep_checking(self) -> None:
        endpoint = self._endpoint
        while True:
            is_urgent = endpoint.check_now.is_set() or not endpoint.health.is_reachable
            endpoint.check_now.clear()
            try:
                await self._check(is_urgent)
            except _Unwell as problem:
                endpoint.tell(Failed(str(problem)))
            except OSError as error:
                text, is_gone = describe_failure(error)
                # Neither is silence: one that ends gracefully may yet finish its requests.
                endpoint.checks.heard |= is_gone or is_our_own_shortage(error)
                endpoint.tell(Failed(text, is_gone, is_sure=is_gone))
            if is_urgent or not endpoint.health.is_reachable:
                await asyncio.sleep(_RECHECK_SECONDS)
            with contextlib.suppress(TimeoutError):
                rest = CHECK_SECONDS * random.uniform(0.8, 1.2) * endpoint.health.is_reachable
                async with asyncio.timeout(rest):
                    await endpoint.check_now.wait()

    async def _check(self, is_urgent: bool) -> None:
        endpoint, cards = self._endpoint, None
        # Of several requests that have shown nothing, any may still wait in the server's backlog.
        is_alone, before = endpoint.replica.owned == 1, clock.awake() - CHECK_SECONDS / 2
        working = {
            r for r in endpoint.running if r.has_output or (is_alone and r.quiet_since < before)
        }
        status, _ = await endpoint.ask("/health", _TIMEOUT_SECONDS)
        was_working = not working.isdisjoint(endpoint.running)
        if status >= 500:  # a server without this route is judged by its list of models
            raise _Unwell(f"answers {status} on /health")
        if is_urgent or time.monotonic() >= self._models_due:
            cards = await self._read_cards()
            self._models_due = time.monotonic() + _about(_MODELS_SECONDS)
        is_old = time.monotonic() - endpoint.replica.read_at >= _METRICS_SECONDS * random.uniform(
            0.8, 1.5
        )
        # A stall is not to be found from an old reading.
        if is_urgent or is_old or endpoint.health.quiet_seconds > health.STALL_SECONDS / 2:
            await self._read_metrics()
        has_counters = endpoint.replica.reading.progress is not None
        endpoint.tell(Passed(has_counters or was_working), cards)

    async def _read_cards(self) -> list[ModelCard] | None:
        status, page = await self._endpoint.ask("/v1/models", _TIMEOUT_SECONDS)
        if status in (401, 403):
            raise _Unwell("does not accept our key; see WARMGATE_UPSTREAM_KEYS")
        with contextlib.suppress(ValueError, TypeError, KeyError):
            cards = [card for card in orjson.loads(page)["data"] if isinstance(card["id"], str)]
            if cards:
                return cards
        if self._endpoint.health.is_reachable and status != 200:
            return None
        raise _Unwell(f"lists no model: /v1/models answers {status}")

    async def _read_metrics(self) -> None:
        replica, read_metrics = self._endpoint.replica, self._endpoint.kind.read_metrics
        if not read_metrics:
            return
        replica.owned_peak = replica.owned
        status, page = 0, b""
        with contextlib.suppress(OSError):
            status, page = await self._endpoint.ask("/metrics", _TIMEOUT_SECONDS)
        if status != 200:
            pause = _about(_NO_METRICS_SECONDS) if status == 404 else 0
            replica.read_at, replica.unowned = time.monotonic() + pause, 0
        else:
            reading = read_metrics(page.decode(errors="replace"), replica.owned_peak)
            self._router.take_reading(replica, reading, time.monotonic())
        self._on_reading()
