"""Runs the scheduler on the event loop: its timer, and a future for each request that waits."""

import asyncio
import math
import time
from collections import Counter, defaultdict

from ...routing.balance.replica import Lease, Replica
from ...routing.balance.router import Router
from ...routing.protocol.table import Waits
from ...routing.schedule import ticket as scheduled
from ...routing.schedule.queue import Waiting
from ...routing.schedule.scheduler import Scheduler
from ...routing.schedule.ticket import Reason
from .. import clock
from ..errors import Refusal, over_limit
from . import eligible
from .catalog import Catalog
from .model import Model
from .outbox import Outbox

_RECHECK_SECONDS = 0.25
_OVER_LIMIT = {
    Reason.QUEUE_REQUESTS: "Every replica of {} is full, and so is its queue",
    Reason.QUEUE_SECONDS: "Every replica of {} is full, and the wait for room is too long",
    Reason.START_SECONDS: "The model {} is still starting",
}


class Ticket(scheduled.Ticket, frozen=True, kw_only=True):
    """It adds what decides which replicas the request may use."""

    model: Model
    tried: tuple[Replica, ...] = ()  # These have failed it.
    full: tuple[Replica, ...] = ()  # These have told it that they are full.
    weights: str | None = None  # Of the replica that wrote the part which the client has.
    fallbacks: tuple[str, ...] = ()  # These models can take it over, until the answer begins.
    patience: float | None = None  # For so long after `since`, it waits for its own model first.


class Queues:
    def __init__(self, catalog: Catalog, router: Router, outbox: Outbox) -> None:
        self.scheduler = Scheduler(router, self._eligible, self._holds)
        self.arrivals: defaultdict[str, int] = defaultdict(int)  # Requests, by base model.
        self._catalog, self._router, self._outbox = catalog, router, outbox
        self._turns: dict[Waiting, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._paused_seconds = 0.0

    def enqueue(self, ticket: Ticket) -> Waiting:
        """Follow it with `wait`. Its lease must then be released, even if the wait is cancelled."""
        one = self.scheduler.enqueue(ticket, self._now())
        self._turns[one] = asyncio.get_running_loop().create_future()
        self._serve()
        return one

    async def wait(self, one: Waiting, ticket: Ticket, path: str) -> None:
        """Returns when it has a lease, has been refused, or does better at a fallback."""
        try:
            turn = self._turns.get(one)
            if turn and ticket.patience is not None:
                await asyncio.wait(
                    [turn], timeout=ticket.since + ticket.patience - time.monotonic()
                )
                while not turn.done():
                    if any(self._catalog.model(name).can_take(path) for name in ticket.fallbacks):
                        return
                    await asyncio.wait([turn], timeout=_RECHECK_SECONDS)
            elif turn:
                await turn
        finally:
            if self._turns.pop(one, None):
                self.scheduler.cancel(one)
                self._serve()  # It may have been in others' way.

    def refusal(self, one: Waiting, model: Model) -> Refusal:
        if (reason := one.refused) is None or reason is Reason.NO_REPLICA:
            return model.unavailable()
        what = _OVER_LIMIT[reason].format(model.base)
        refusal = over_limit(429, what, reason, getattr(self.scheduler.limits, reason))
        refusal.headers["Retry-After"] = str(max(1, math.ceil(one.retry_after)))
        return refusal

    def release(self, lease: Lease, reply_bytes: int, now: float) -> None:
        self.scheduler.release(lease, reply_bytes, now)
        self.wake()

    def wake(self) -> None:
        if self._turns:
            self._serve()

    def review(self) -> None:
        """After any change to the table, or to a replica's health."""
        self.scheduler.limits = self._catalog.table.gateway.limits
        self.scheduler.review()
        self.wake()

    def in_flight(self) -> Counter[Replica]:
        return Counter(lease.replica for lease in self._router.leases.values())

    def depth(self, base: str) -> int:
        queue = self.scheduler.queues.get(base)
        return len(queue.waiting) if queue else 0

    def waits(self, base: str) -> Waits:
        queue, now = self.scheduler.queues.get(base), time.monotonic()
        waiting = queue.waiting if queue else {}
        longest = max((now - one.queued_at for one in waiting), default=0.0)
        return Waits(dict(Counter(str(one.cause) for one in waiting)), longest)

    def _now(self) -> float:
        awake, now = clock.awake(), time.monotonic()
        if (paused := now - awake - self._paused_seconds) > 0.1:
            self._paused_seconds += paused
            self.scheduler.discount(paused, now)
        return now

    def _serve(self) -> None:
        for one in self.scheduler.serve(now := self._now()):
            if not (turn := self._turns.pop(one)).cancelled():
                turn.set_result(None)
        if (due := self.scheduler.due) < self._timer_due:
            if self._timer:
                self._timer.cancel()
            # uvloop counts whole milliseconds, and would spin through the last half of one.
            delay = max(due - now, 0.001) if due > now else 0
            self._timer_due = due
            self._timer = asyncio.get_running_loop().call_later(delay, self._ring)
        if self._outbox.is_linked and self.scheduler.untold:
            self._outbox.add_latest(self.scheduler.news)

    def _ring(self) -> None:
        self._timer, self._timer_due = None, math.inf
        self.wake()

    def _holds(self, ticket: Ticket) -> bool:
        model = self._catalog.models.get(ticket.model.name)
        is_impatient = ticket.fallbacks and ticket.patience is None
        if is_impatient and self._catalog.can_take_over(ticket.fallbacks, well=False):
            return False
        # A last replica that is cut off may still be in rotation when it has failed a request.
        return bool(model and model.is_expected and set(model.serving).issubset(ticket.tried))

    def _eligible(self, ticket: Ticket, was_held: bool) -> list[Replica]:
        model = self._catalog.models.get(ticket.model.name)
        if model is None:
            return []
        if not model.is_well and self._catalog.can_take_over(ticket.fallbacks, well=True):
            return []
        if not ticket.is_retry:
            return eligible.for_first_attempt(model, ticket.prompt, ticket.since)
        return eligible.for_retry(
            model, ticket.prompt, ticket.tried, ticket.full, ticket.weights, was_held
        )
