"""How many replicas a model should have: more quickly, fewer slowly."""

import math
from collections import deque

from msgspec import Struct

from ...config.spec import Scaling

UP_SECONDS = 2.0  # a shorter burst is over before a replica could help
_MAX_GAP_SECONDS = 15.0


class Load(Struct, frozen=True):
    requests: int  # running and queued, over all gateways
    is_complete: bool  # every gateway has been heard


class Scaler:
    def __init__(self, count: int) -> None:
        self.count = count  # replicas that are still starting are part of it
        self._needs: deque[tuple[float, int]] = deque()  # the peaks of the recent past
        self._short: tuple[float, int] | None = None  # since when, and the least need since
        self._seen_at = -math.inf

    def idle_seconds(self, count: int, now: float) -> float:
        """Since the load last needed this many replicas."""
        return now - next((at for at, need in reversed(self._needs) if need >= count), -math.inf)

    def observe(self, scaling: Scaling, target_requests: int, load: Load, now: float) -> int:
        def bounded(count: int) -> int:
            return max(scaling.min, min(scaling.max, count))

        need = bounded(math.ceil(load.requests / target_requests))
        self.count = bounded(self.count)
        if need > self.count:
            since, least = self._short or (now, need)
            self._short = since, min(least, need)
            if now - since >= UP_SECONDS:
                self.count, self._short = self._short[1], None
            self.count = max(self.count, 1)
        else:
            self._short = None
        # Load that we could not see may have needed all that we have.
        if not load.is_complete or now - self._seen_at > _MAX_GAP_SECONDS:
            need = max(need, self.count)
        self._seen_at = now
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((now, need))
        while now - self._needs[0][0] > scaling.down_seconds:
            self._needs.popleft()
        self.count = min(self.count, bounded(self._needs[0][1]))
        return self.count
