"""Priorities and fair shares among the flows of one model, over all gateways.

A model is contested while it has had more than one flow of late. Only then does any of this apply.
The flows of one priority form a band, and share its work by `token_counters.py`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from ..balance.replica import Lease, Replica
from ..protocol.peer_messages import Flow
from .ticket import Priority
from .token_counters import TokenCounters

IN_USE_SECONDS = 60.0  # So long after its last request, a flow or a band still counts.
# Lower priorities leave this part of all places free, at least and at most.
_FEWEST_KEPT, _MOST_KEPT = 1 / 32, 1 / 8
_KEPT_CACHE = 1 / 16  # And they leave this part of each replica's KV cache.


class _Band:
    def __init__(self, now: float) -> None:
        self.counters = TokenCounters(now)
        self.running: Counter[Replica] = Counter()
        self.total = 0
        self.peak, self._peak_at = 0, now  # The most requests that it has lately had at once.
        self.used_until = -inf

    def note_demand(self, now: float) -> None:
        self.used_until = now + IN_USE_SECONDS
        if self.total + 1 >= self.peak or now > self._peak_at + IN_USE_SECONDS:
            self.peak, self._peak_at = self.total + 1, now


class Fairness:
    def __init__(self) -> None:
        self.contested_until = -inf
        self._bands: dict[int, _Band] = {}  # By priority.
        self._last: Flow | None = None

    def note_demand(self, flow: Flow, now: float) -> _Band:
        if flow != self._last:
            if self._last and now < self._bands[self._last.priority].used_until:
                self.contested_until = now + IN_USE_SECONDS
            self._last = flow
        if (band := self._bands.get(flow.priority)) is None:
            band = self._bands[flow.priority] = _Band(now)
        band.note_demand(now)
        return band

    def begin(self, flow: Flow, lease: Lease, now: float) -> None:
        band = self.note_demand(flow, now)
        band.running[lease.replica] += 1
        band.total += 1
        band.counters.begin(flow, lease, now)

    def end(self, flow: Flow, lease: Lease, reply_bytes: int, now: float) -> None:
        band = self._bands[flow.priority]
        if left := band.running.pop(lease.replica) - 1:
            band.running[lease.replica] = left
        band.total -= 1
        band.counters.end(flow, lease, reply_bytes, now)

    def set_waiting(self, firsts: Mapping[Flow, float], now: float) -> dict[Flow, float]:
        """From each waiting flow's earliest rank, the delay that its lead earns it."""
        for flow in firsts:
            self.note_demand(flow, now)
        delays: dict[Flow, float] = {}
        for priority, band in self._bands.items():
            own = {flow: rank for flow, rank in firsts.items() if flow.priority == priority}
            band.counters.set_waiting(own, now)
            delays |= {flow: band.counters.delay(flow) for flow in own}
        return delays

    def hear(self, flow: Flow, delay: float) -> None:
        if band := self._bands.get(flow.priority):
            band.counters.hear(flow, delay)

    def headroom(self, priority: int, replicas: Iterable[Replica], now: float) -> "Headroom":
        bands = self._bands.items()
        higher = [band for p, band in bands if p < priority and now < band.used_until]
        lower = [band.running for p, band in bands if p > priority and band.total]
        return Headroom(priority, higher, lower, replicas)


class Headroom:
    """What requests of one priority may take.

    Room is kept for a higher priority that is in use. A lower one's work holds them back only
    where a replica is full.
    """

    spare = inf  # Places, at all replicas together.

    def __init__(
        self,
        priority: int,
        higher: Sequence[_Band],
        lower: Sequence[Counter[Replica]],
        replicas: Iterable[Replica],
    ) -> None:
        self._priority, self._is_outranked, self._lower = priority, bool(higher), lower
        if higher:
            places = free = 0.0
            for replica in replicas:
                places += (most := min(replica.max_requests, replica.window.seats))
                free += max(0, most - replica.requests)
            wanted = min(sum([band.peak for band in higher]), max(1, int(places * _MOST_KEPT)))
            kept = max(wanted - sum([band.total for band in higher]), int(places * _FEWEST_KEPT))
            self.spare = free - min(kept, places - 1)

    def places(self, replica: Replica) -> float:
        if self.spare <= 0:
            return 0
        places = replica.window.seats - replica.requests if self._is_outranked else inf
        if replica.window.limit < inf and replica.is_ours:
            lower = sum([running[replica] for running in self._lower])
            return min(places, int(replica.window.limit) - replica.owned + lower)
        return places

    def free_bytes(self, replica: Replica) -> float:
        return replica.free_bytes - self._is_outranked * replica.cache_bytes * _KEPT_CACHE

    def waits_for_prefill(self, replica: Replica) -> bool:
        """Only prefill of their own priority or a higher one holds them back."""
        if not self._lower and self._priority >= Priority.NORMAL:
            return True
        return any(
            (lease.flow.priority if lease.flow else Priority.NORMAL) <= self._priority
            for lease in replica.prefill.requests
        )
