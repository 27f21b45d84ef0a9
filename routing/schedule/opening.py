"""What one replica can take at this moment, as the waiting requests are dealt out in order."""

from math import inf

from ..balance.replica import Replica
from .contest import Allowance

# By then, the fixed cost of an engine's step is a small part of it.
WIDEST_LATENCIES = 16
LONG_LEADS = 2


class Opening:
    ahead = 0  # the prefill of the claims so far that wait for it, or are on their way
    _largest = inf  # the need that may still pass a claim which waits for room
    _extra = 0.0  # prefill that it gets on top of what it wants
    taken = _taken_need = 0  # places and cache, by requests that are about to be sent

    def __init__(
        self, replica: Replica, may_pace: bool, now: float, allowance: Allowance | None
    ) -> None:
        self.replica, self._may_pace, self.allowance = replica, may_pace, allowance
        self.read(now)

    def read(self, now: float) -> None:
        replica, prefill = self.replica, self.replica.prefill
        places: float = replica.max_requests - replica.owned - replica.unowned
        free, is_paced = replica.free_bytes, self._may_pace and replica.is_paced
        if allowance := self.allowance:
            places = min(places, allowance.places(replica))
            free -= allowance.kept_bytes(replica)
            is_paced = is_paced and allowance.is_paced(replica)
        # The largest need that it has room for; negative if it takes nothing.
        room = max(free - self._taken_need, 0) if places > self.taken else -1
        self.room = self._largest if self._largest < room else room
        # The prefill that it wants; negative while it has enough.
        self.slack = inf
        if is_paced:
            busy = prefill.dry_at - now if prefill.dry_at > now else 0
            self.slack = (prefill.lead - busy) * prefill.speed + self._extra

    def widen(self, seconds: float) -> None:
        prefill = self.replica.prefill
        extra = min(seconds, WIDEST_LATENCIES * prefill.latency) * prefill.speed
        self._extra += extra
        self.slack += extra

    def allow(self, allowance: Allowance, now: float) -> None:
        """For the next priority."""
        self.allowance = allowance
        self.read(now)

    def take(self, work: int, need: int, now: float) -> None:
        """For a request that is about to be sent."""
        self.taken += 1
        self._taken_need += need
        self._extra -= work
        self.ahead += work
        self.read(now)

    def is_long(self, work: int) -> bool:
        """Whether so much prefill would keep a request that came right after it waiting."""
        prefill = self.replica.prefill
        return self.slack != inf and work > LONG_LEADS * prefill.lead * prefill.speed

    def is_shut_by(self, work: int) -> bool:
        """For the requests that it has taken, if so much prefill were to get there first."""
        return self.taken > 0 and work > self.slack

    def keep_room(self, largest: float) -> None:
        self._largest = min(self._largest, largest)
        self.room = min(self.room, largest)
