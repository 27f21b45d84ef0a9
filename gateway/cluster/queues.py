"""Runs the scheduler on the event loop: its timer, and a future for each request that waits."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from ...routing.balance.replica import Replica
from ...routing.balance.router import Router
from ...routing.protocol.table import Waits
from ...routing.schedule import ticket as scheduled
from ...routing.schedule.scheduler import Scheduler
from ...routing.schedule.ticket import Reason, Refused
from .. import clock
from ..errors import Refusal, over_limit
from . import eligible
from .catalog import Catalog
from .model import Model

_OVER_LIMIT = {
    Reason.QUEUE_REQUESTS: "Every replica of {} is full, and so is its queue",
    Reason.QUEUE_SECONDS: "Every replica of {} is full, and the wait for room is too long",
    Reason.START_SECONDS: "The model {} is still starting",
}


class Ticket(scheduled.Ticket, kw_only=True):
    """A request's claim on a replica. Whoever made it must `release` it, however it ends."""

    model: Model
    tried: tuple[Replica, ...] = ()  # these have failed it
    full: tuple[Replica, ...] = ()  # these have said that they are
    weights: str | None = None  # set once part of the answer has been sent
    fallbacks: tuple[str, ...] = ()  # models that take it over, until the answer begins


class Queues:
    def __init__(self, catalog: Catalog, router: Router) -> None:
        self.scheduler = Scheduler(router, self._eligible, self._holds)
        self.try_now = self.scheduler.try_now
        self.arrivals: defaultdict[str, int] = defaultdict(int)  # requests, by base model
        self.on_change: Callable[[], None] = lambda: None
        self._catalog = catalog
        self._router = router
        self._turns: dict[scheduled.Ticket, asyncio.Future[Refused | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._paused_seconds = 0.0

    async def wait(self, ticket: Ticket) -> None:
        self._turns[ticket] = turn = asyncio.get_running_loop().create_future()
        cause = ticket.cause
        try:
            self.scheduler.enqueue(ticket, self._now())
            self.wake()
            if turn.done() and ticket.flight:
                ticket.cause = cause  # it has not waited after all
            refused = await turn
        finally:
            if self._turns.pop(ticket, None):
                self.scheduler.cancel(ticket)
                self._serve()  # it may have been in others' way
        if refused:
            raise self._refusal(ticket, refused)

    def release(self, ticket: Ticket, reply_bytes: int, now: float) -> None:
        if ticket.flight:
            self._router.release(ticket.flight, reply_bytes, now)
            ticket.flight = None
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
        return Counter(flight.replica for flight in self._router.flights.values())

    def depth(self, base: str) -> int:
        queue = self.scheduler.queues.get(base)
        return len(queue.tickets) if queue else 0

    def waits(self, base: str) -> Waits:
        queue, now = self.scheduler.queues.get(base), time.monotonic()
        tickets = queue.tickets if queue else {}
        longest = max((now - ticket.queued_at for ticket in tickets), default=0.0)
        return Waits(dict(Counter(str(ticket.cause) for ticket in tickets)), longest)

    def _now(self) -> float:
        awake, now = clock.awake(), time.monotonic()
        if (paused := now - awake - self._paused_seconds) > 0.1:
            self._paused_seconds += paused
            self.scheduler.discount(paused, now)
        return now

    def _serve(self) -> None:
        decisions = self.scheduler.serve(now := self._now())
        for ticket in decisions.granted:
            self._end_wait(ticket, None)
        for refused in decisions.refused:
            self._end_wait(refused.ticket, refused)
        if (due := self.scheduler.due) < self._timer_due:
            if self._timer:
                self._timer.cancel()
            # uvloop counts whole milliseconds, and would spin through the last half of one.
            delay = max(due - now, 0.001) if due > now else 0
            self._timer_due = due
            self._timer = asyncio.get_running_loop().call_later(delay, self._ring)
        self.on_change()

    def _ring(self) -> None:
        self._timer, self._timer_due = None, math.inf
        self.wake()

    def _end_wait(self, ticket: scheduled.Ticket, refused: Refused | None) -> None:
        turn = self._turns.pop(ticket)
        if not turn.cancelled():
            turn.set_result(refused)

    def _refusal(self, ticket: Ticket, refused: Refused) -> Refusal:
        if (reason := refused.reason) is Reason.NO_REPLICA:
            return ticket.model.unavailable()
        what = _OVER_LIMIT[reason].format(ticket.queue)
        refusal = over_limit(429, what, reason, getattr(self.scheduler.limits, reason))
        refusal.headers["Retry-After"] = str(max(1, math.ceil(refused.retry_after)))
        return refusal

    def _holds(self, ticket: Ticket) -> bool:
        model = self._catalog.models.get(ticket.model.name)
        if ticket.fallbacks and self._catalog.can_take_over(ticket.fallbacks, well=False):
            return False
        # A last replica that is cut off may still be in rotation when it has failed a request.
        return bool(model and model.is_expected and set(model.serving).issubset(ticket.tried))

    def _eligible(self, ticket: Ticket) -> list[Replica]:
        model = self._catalog.models.get(ticket.model.name)
        if model is None:
            return []
        if model.base == ticket.model.base:
            ticket.model = model
        if not model.is_well and self._catalog.can_take_over(ticket.fallbacks, well=True):
            return []
        if not ticket.is_retry:
            return eligible.for_first_attempt(model, ticket.prompt, ticket.since)
        return eligible.for_retry(
            model, ticket.prompt, ticket.tried, ticket.full, ticket.weights, ticket.was_held
        )
