"""What a gateway does around its scheduler, in virtual time: a timer, and batches for its peers."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from warmgate.routing.balance.replica import Replica
from warmgate.routing.balance.router import Router
from warmgate.routing.protocol.peer_messages import (
    BATCH_SECONDS,
    Message,
    Reading,
    Waiting,
    next_batch_due,
)
from warmgate.routing.protocol.table import Limits
from warmgate.routing.schedule.scheduler import Scheduler
from warmgate.routing.schedule.ticket import Ticket


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def at(self, when: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def run(self) -> None:
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()


@dataclass(frozen=True)
class Code:
    """The routing code that a gateway runs: today's, or stand-ins of the same shape."""

    router: Any = Router
    replica: Any = Replica
    scheduler: Any = Scheduler
    tells_at_once: bool = True  # after a quiet spell


class Gateway:
    def __init__(
        self,
        code: Code,
        clock: Clock,
        cache_tokens: Sequence[int],
        max_requests: int,
        limits: Limits,
        delay: float,
    ) -> None:
        self.name = str(id(self))
        self.router: Router = code.router()
        self.replicas: list[Replica] = []
        for number, tokens in enumerate(cache_tokens):
            self.replicas.append(replica := code.replica(str(number), str(number), max_requests))
            self.router.replicas[replica.url], replica.scale = replica, self.replicas[0].scale
            replica.take_reading(Reading(tokens), 0)
        self.serving = self.replicas
        self.scheduler: Scheduler = code.scheduler(self.router, lambda _: self.serving)
        self.scheduler.limits = limits
        self.decision_seconds = self.hearing_seconds = 0.0
        self._code, self._clock, self._delay = code, clock, delay
        self._waiting: dict[Ticket, Callable[[], None]] = {}
        self._broadcast: Callable[[list[Message]], None] | None = None
        self._batch: list[Message] = []
        self._will_flush, self._batch_due, self._told, self._timer = False, -inf, 0, inf

    def link(self, broadcast: Callable[[list[Message]], None]) -> None:
        self._broadcast, self.router.publish = broadcast, self._publish

    def admit(self, ticket: Ticket, then: Callable[[], None]) -> None:
        """`then` is called once it has its flight, or is refused."""
        now, started = self._clock.now, time.perf_counter()
        if not (goes := self.scheduler.try_now(ticket, now)):
            self.scheduler.enqueue(ticket, now)
            self._waiting[ticket] = then
        self.decision_seconds += time.perf_counter() - started
        (then if goes else self.serve)()

    def serve(self) -> None:
        if not self._waiting:
            return
        started = time.perf_counter()
        decisions = self.scheduler.serve(self._clock.now)
        self.decision_seconds += time.perf_counter() - started
        for ticket in decisions.granted + [refused.ticket for refused in decisions.refused]:
            self._waiting.pop(ticket)()
        if self.scheduler.due < self._timer:
            self._timer = self.scheduler.due
            self._clock.at(self._timer + self._delay, partial(self._ring, self._timer))
        if self._broadcast and self.scheduler.changes != self._told:
            self._flush_soon()

    def hear(self, peer: str, batch: Iterable[Message]) -> None:
        now, started = self._clock.now, time.perf_counter()
        for message in batch:
            if type(message) is Waiting:
                self.scheduler.hear(peer, message, now)
            else:
                self.router.hear(peer, message, now)
        self.hearing_seconds += time.perf_counter() - started
        self.serve()

    def use(self, replicas: int) -> None:
        self.serving = self.replicas[:replicas]
        self.scheduler.review()
        self.serve()

    def _ring(self, timer: float) -> None:
        if timer == self._timer:
            self._timer = inf
            self.serve()

    def _publish(self, message: Message) -> None:
        self._batch.append(message)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush, now = True, self._clock.now
            due = self._batch_due if self._code.tells_at_once else now + BATCH_SECONDS
            self._clock.at(max(now, due), self._flush)

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        self._will_flush, self._batch_due = False, next_batch_due(self._batch_due, self._clock.now)
        if self.scheduler.changes != self._told:
            self._told = self.scheduler.changes
            batch.append(self.scheduler.tell(self._clock.now))
        assert self._broadcast
        self._broadcast(batch)
