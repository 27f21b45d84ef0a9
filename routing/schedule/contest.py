"""The tenants and priorities that compete for one model's replicas, over all gateways.

There is none until a request names a tenant or a priority, and it changes nothing while all
requests have the same.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf

from ..balance.replica import Flight, Replica
from ..protocol.peer_messages import Share
from .shares import Shares
from .ticket import LONG_AGO, Claim, Priority

IN_USE_SECONDS = 60.0  # after its last request
_NOTED_SECONDS = 1.0
# Of all places, the share that lower priorities leave free: at least, and at most.
_FEWEST_KEPT, _MOST_KEPT = 1 / 32, 1 / 8
_KEPT_CACHE = 1 / 16  # of each replica's


class _Level:
    """One priority."""

    def __init__(self, now: float) -> None:
        self.shares = Shares(now)
        self.running: Counter[Replica] = Counter()
        self.total = 0
        self.peak, self._peak_at = 0, now  # the most requests at once, lately
        self.used_until = -inf

    def note_demand(self, now: float) -> None:
        self.used_until = now + IN_USE_SECONDS
        if self.total + 1 >= self.peak or now > self._peak_at + IN_USE_SECONDS:
            self.peak, self._peak_at = self.total + 1, now


class Contest:
    def __init__(self) -> None:
        self.has_changed = False  # any delay, since `set_waiting`
        self._levels: dict[int, _Level] = {}  # by priority
        self._last: Share | None = None
        self._open_until = self._calm_from = self._noted_until = -inf

    def is_open(self, now: float) -> bool:
        return now < self._open_until

    def is_calm(self, replica: Replica, now: float) -> bool:
        """No request has waited of late, here or in that engine, and all are of normal priority."""
        return now > self._calm_from and replica.window.limit == inf

    def ignores(self, replica: Replica, now: float) -> bool:
        """In a calm, one more request of normal priority says only what another has just said."""
        return self._calm_from < now < self._noted_until and replica.window.limit == inf

    def stir(self, now: float) -> None:
        self._calm_from = now + IN_USE_SECONDS

    def note_demand(self, share: Share, now: float) -> _Level:
        if share != self._last:
            if self._last and now < self._levels[self._last.priority].used_until:
                self._open_until = now + IN_USE_SECONDS
            self._last = share
        if (level := self._levels.get(share.priority)) is None:
            level = self._levels[share.priority] = _Level(now)
        if share.priority:
            self.stir(now)
        elif now < self._open_until:
            self._noted_until = min(now + _NOTED_SECONDS, self._open_until)
        level.note_demand(now)
        return level

    def begin(self, share: Share, flight: Flight, now: float) -> None:
        level, self.has_changed = self.note_demand(share, now), True
        level.running[flight.replica] += 1
        level.total += 1
        level.shares.begin(share, flight, now)

    def end(self, share: Share, flight: Flight, reply_bytes: int, now: float) -> None:
        level, self.has_changed = self._levels[share.priority], True
        if left := level.running.pop(flight.replica) - 1:
            level.running[flight.replica] = left
        level.total -= 1
        level.shares.end(share, flight, reply_bytes, now)

    def set_waiting(self, claims: Iterable[Claim], now: float) -> dict[Share, float]:
        """Returns the delay of each tenant that waits."""
        firsts: dict[Share, float] = {}  # each one's earliest rank
        for claim in claims:
            rank = claim.rank if claim.rank > now + LONG_AGO / 2 else now
            if (share := claim.share) and rank < firsts.get(share, inf):
                firsts[share] = rank
        for share in firsts:
            self.note_demand(share, now)
            self.stir(now)
        delays: dict[Share, float] = {}
        for priority, level in self._levels.items():
            own = {share: rank for share, rank in firsts.items() if share.priority == priority}
            level.shares.set_waiting(own, now)
            delays |= {share: level.shares.delay(share) for share in own}
        self.has_changed = False
        return delays

    def hear(self, share: Share, delay: float) -> None:
        if level := self._levels.get(share.priority):
            level.shares.hear(share, delay)

    def allowance(self, priority: int, replicas: Iterable[Replica], now: float) -> "Allowance":
        levels = self._levels.items()
        higher = [level for p, level in levels if p < priority and now < level.used_until]
        lower = [level.running for p, level in levels if p > priority and level.total]
        return Allowance(priority, higher, lower, replicas)


class Allowance:
    """What requests of one priority may take. Room is kept for a higher one that is in use, and
    the work of a lower one holds them back only where a replica is full."""

    spare = inf  # places, at all replicas together

    def __init__(
        self,
        priority: int,
        higher: Sequence[_Level],
        lower: Sequence[Counter[Replica]],
        replicas: Iterable[Replica],
    ) -> None:
        self._priority, self._is_outranked, self._lower = priority, bool(higher), lower
        if higher:
            places = free = 0.0
            for replica in replicas:
                places += (most := min(replica.max_requests, replica.window.seats))
                free += max(0, most - replica.requests)
            wanted = min(sum([level.peak for level in higher]), max(1, int(places * _MOST_KEPT)))
            kept = max(wanted - sum([level.total for level in higher]), int(places * _FEWEST_KEPT))
            self.spare = free - min(kept, places - 1)

    def places(self, replica: Replica) -> float:
        if self.spare <= 0:
            return 0
        places = replica.window.seats - replica.requests if self._is_outranked else inf
        if replica.window.limit < inf and replica.is_ours:
            lower = sum([running[replica] for running in self._lower])
            return min(places, int(replica.window.limit) - replica.owned + lower)
        return places

    def kept_bytes(self, replica: Replica) -> float:
        return replica.cache_bytes * _KEPT_CACHE if self._is_outranked else 0

    def is_paced(self, replica: Replica) -> bool:
        """A request that was sent in a calm has no share, and is of normal priority."""
        if not self._lower and self._priority >= Priority.NORMAL:
            return True
        return any(
            (flight.share.priority if flight.share else Priority.NORMAL) <= self._priority
            for flight in replica.prefill.requests
        )
