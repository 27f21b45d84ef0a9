"""How much prefill waits at one replica, and how fast the replica works it off.

A stream's first token says that its prefill, and all before it, is done. An answer that is not
streamed says nothing until it ends, so between such signs the queue drains by the clock.
"""

from collections.abc import Hashable, Iterable
from math import inf
from typing import Generic, TypeVar

R = TypeVar("R", bound=Hashable)

ASSUMED_BYTES_PER_SECOND = 40_000.0
_MEMORY = 0.98  # the weight left to the past at each measurement
_SURPRISE = 4.0  # times what was expected
_PRIOR_BYTES = 2048.0
# Below this, the time to the first token is the engine's step and the network, not prefill.
_MEASURABLE_BYTES = 2048
# The next prompt must leave early enough to be there when the engine is ready for it.
_LEAD_LATENCIES = 1.5
_LEAD_FOR_GATEWAYS = 0.008  # a batch of messages to the peers, and a timer that fires late


class PrefillQueue(Generic[R]):
    def __init__(self) -> None:
        self.speed = ASSUMED_BYTES_PER_SECOND
        self.is_measured = False
        self.latency = 0.0  # the time to a first token, less the prefill
        self.engines = 1  # that share the work, with data parallelism
        self.lead = _LEAD_FOR_GATEWAYS  # how long before it runs dry it wants more
        self.dry_at = -inf  # when it will, as far as it can be trusted to say
        self._waiting: dict[R, tuple[int, bool, float]] = {}
        self._total = 0
        self._streamed = 0
        self._done_at = 0.0
        self._started_at = 0.0
        self._bytes_seen = _PRIOR_BYTES
        self._seconds_seen = _PRIOR_BYTES / ASSUMED_BYTES_PER_SECOND

    @property
    def requests(self) -> Iterable[R]:
        return self._waiting

    def backlog(self, now: float) -> float:
        """In bytes. A stream that is overdue counts as much as it is late."""
        ahead = (self._done_at - now) * self.speed
        if ahead >= 0:
            return ahead
        return -ahead if self._streamed else 0.0

    def add(self, request: R, work: int, streamed: bool, now: float) -> None:
        self._waiting[request] = (work, streamed, now)
        self._total += work
        self._streamed += streamed
        self._done_at = max(self._done_at, now) + work / self.speed
        self._foresee()

    def first_token(self, request: R, now: float, is_telling: bool = True) -> None:
        """Its time tells nothing of the prefill if it also waited for something else."""
        if request not in self._waiting:
            return
        first = next(iter(self._waiting))
        sent_at = self._waiting[first][2]
        if is_telling:
            self._measure_latency(request, request is first, now)
        done, only_streams = 0, is_telling
        while request in self._waiting:
            work, streamed = self._pop(next(iter(self._waiting)))
            done += work
            only_streams &= streamed
        if only_streams and done >= _MEASURABLE_BYTES:
            self._measure_speed(done, sent_at, now)
        self._started_at = now
        self._done_at = now + self._total / self.speed
        self.lead = _LEAD_LATENCIES * self.latency + _LEAD_FOR_GATEWAYS
        self._foresee()

    def discard(self, request: R, now: float) -> None:
        if request in self._waiting:
            self._pop(request)
            self._done_at = min(self._done_at, now + self._total / self.speed)
            self._foresee()

    def _foresee(self) -> None:
        # Only a first token can correct the clock, so the clock alone keeps nothing back.
        is_busy = self._streamed and len(self._waiting) >= 2 * self.engines - 1
        self.dry_at = self._done_at if is_busy else -inf

    def _measure_speed(self, done: int, sent_at: float, now: float) -> None:
        """Too low a speed would starve the engine. So a pause, its or ours, counts for little, and
        proof of a far higher speed for much."""
        seconds = max(now - max(self._started_at, sent_at), 1e-4)
        if self.is_measured:
            seconds = min(seconds, _SURPRISE * ((done + self._total) / self.speed + self.latency))
        memory = 0.5 if done > _SURPRISE * self.speed * (now - sent_at) else _MEMORY
        self._bytes_seen = self._bytes_seen * memory + done
        self._seconds_seen = self._seconds_seen * memory + seconds
        self.speed = self._bytes_seen / self._seconds_seen
        self.is_measured = True

    def _measure_latency(self, request: R, is_first: bool, now: float) -> None:
        """Follows the quickest answers. It rises only on one that had none ahead of it, or a
        longer lead would measure itself."""
        work, _, sent_at = self._waiting[request]
        elapsed = now - sent_at
        sample = max(elapsed - work / self.speed, elapsed / 4)
        if not self.latency:
            self.latency = sample
        elif sample < self.latency:
            self.latency = max(sample, 0.7 * self.latency)
        elif is_first and sent_at >= self._started_at:
            self.latency = min(sample, 1.1 * self.latency)

    def _pop(self, request: R) -> tuple[int, bool]:
        work, streamed, _ = self._waiting.pop(request)
        self._total -= work
        self._streamed -= streamed
        return work, streamed
