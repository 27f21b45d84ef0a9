"""What a gateway does around its scheduler, in virtual time: a timer, and batches for its peers."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf

from warmgate.routing.balance.replica import Lease, Replica
from warmgate.routing.balance.router import Router
from warmgate.routing.balance.shared_cache import SharedCache
from warmgate.routing.protocol.peer_messages import (
    ENDED_SECONDS,
    PeerMessage,
    QueueState,
    Reading,
    next_batch_due,
)
from warmgate.routing.protocol.table import Limits
from warmgate.routing.schedule.queue import Waiting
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


class Outbox:
    """Like the gateway's own, but in virtual time."""

    def __init__(self, clock: Clock, broadcast: Callable[[list[PeerMessage]], None] | None) -> None:
        self.is_linked = broadcast is not None
        self._clock, self._broadcast = clock, broadcast
        self._batch: list[PeerMessage] = []
        self._news: Callable[[float], list[PeerMessage]] | None = None
        self._batch_due, self._flush_at = -inf, inf

    def add(self, message: PeerMessage, is_urgent: bool = True) -> None:
        self._batch.append(message)
        self._flush_by(self._batch_due if is_urgent else self._clock.now + ENDED_SECONDS)

    def add_latest(self, news: Callable[[float], list[PeerMessage]]) -> None:
        self._news = news
        self._flush_by(self._batch_due)

    def hurry(self) -> None:
        if self._batch:
            self._flush_by(self._batch_due)

    def _flush_by(self, at: float) -> None:
        if (at := max(at, self._clock.now)) < self._flush_at:
            self._flush_at = at
            self._clock.at(at, partial(self._flush, at))

    def _flush(self, at: float) -> None:
        if at == self._flush_at and self._broadcast:
            self._broadcast(self._batch + (self._news(at) if self._news else []))
            self._batch, self._news, self._flush_at = [], None, inf
            self._batch_due = next_batch_due(self._batch_due, at)


class Gateway:
    def __init__(
        self,
        name: str,
        clock: Clock,
        outbox: Outbox,
        readings: Sequence[Reading],
        max_requests: int,
        limits: Limits,
        delay: float,
    ) -> None:
        self.name, self.router = name, Router(outbox)
        self.replicas = [Replica(str(n), str(n), max_requests) for n in range(len(readings))]
        for replica, reading in zip(self.replicas, readings, strict=True):
            self.router.replicas[replica.url], replica.scale = replica, self.replicas[0].scale
            replica.take_reading(reading, 0)
        self.serving = self.replicas
        self.scheduler = Scheduler(self.router, lambda *_: self.serving)
        self.scheduler.limits = limits
        self.decision_seconds = self.hearing_seconds = 0.0
        self._clock, self._outbox, self._delay, self._timer = clock, outbox, delay, inf
        self._waiting: dict[Waiting, Callable[[Lease | None], None]] = {}

    def share_caches(self) -> None:
        shared = SharedCache[Replica]()
        shared.sources = shared.serving = self.replicas
        for replica in self.replicas:
            replica.shared = shared

    def admit(self, ticket: Ticket, then: Callable[[Lease | None], None]) -> None:
        """`then` is called once it has its lease, or is refused."""
        now, started = self._clock.now, time.perf_counter()
        if not (lease := self.scheduler.try_now(ticket, now)):
            self._waiting[self.scheduler.enqueue(ticket, now)] = then
        self.decision_seconds += time.perf_counter() - started
        then(lease) if lease else self.serve()

    def serve(self) -> None:
        if not self._waiting:
            return
        started = time.perf_counter()
        done = self.scheduler.serve(self._clock.now)
        self.decision_seconds += time.perf_counter() - started
        for one in done:
            self._waiting.pop(one)(one.lease)
        if self.scheduler.due < self._timer:
            self._timer = self.scheduler.due
            self._clock.at(self._timer + self._delay, partial(self._ring, self._timer))
        if self._outbox.is_linked and self.scheduler.untold:
            self._outbox.add_latest(self.scheduler.news)

    def hear(self, peer: str, batch: Iterable[PeerMessage]) -> None:
        now, started = self._clock.now, time.perf_counter()
        for message in batch:
            self.scheduler.hear(peer, message, now)
            if type(message) is QueueState:
                self._outbox.hurry()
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
