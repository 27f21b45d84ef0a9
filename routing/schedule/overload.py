"""Keeps one queue within its limits.

The limits are on the wait for room. A request that is only held back for a better moment is never
refused for that: at a limit it is pushed into an engine's own queue, with all that rank before it.
Where tenants compete, that holds only for `queue_requests`.
"""

from collections import Counter
from collections.abc import Iterable
from math import inf

from ..balance.replica import Replica
from ..protocol.table import Limits
from .queue import Queue, Waiting
from .ticket import Reason

_CHECKS_PER_LIMIT = 64
_MARGIN = 1.2  # for the forecast's errors


class Overload:
    """Lives as long as its queue has a request."""

    def __init__(self, queue: Queue, limits: Limits, now: float) -> None:
        self.limits = limits
        self.newcomers: list[Waiting] = []
        self.due = now  # when a limit may next be met
        self._check_at = now + limits.queue_seconds / _CHECKS_PER_LIMIT
        self._queue = queue
        self._forecast = Forecast(now)
        self._old: list[Waiting] = []

    def push_overdue(self, now: float) -> None:
        """Before a dispatch cycle."""
        queue, self._old = self._queue, []
        if now < self.due:
            return
        soonest = min(self.limits.queue_seconds, self.limits.start_seconds)
        for one in queue.waiting:
            if now < one.queued_at + soonest:
                break
            self._old.append(one)
            if now >= one.deadline and one.replica and not one.is_overdue:
                queue.pushed = max(queue.pushed, one.own_rank)
                one.replica = queue.unrank(one)
                one.own_rank, one.lets_pass = min(one.own_rank, one.ticket.since), -1
                one.is_overdue = True
                queue.rank(one)

    def push_excess(self, now: float) -> tuple[int, float] | None:
        """The priority and rank up to which requests must go, to stay within `queue_requests`."""
        queue = self._queue
        excess = len(queue.waiting) - self.limits.queue_requests
        if excess <= 0 or not queue.ranked:
            return None
        last = queue.ranked[min(excess, len(queue.ranked)) - 1]
        queue.pushed = max(queue.pushed, min(last.rank, now))
        return last.priority, last.rank

    def refusals(self, now: float) -> list[Waiting]:
        """After a dispatch cycle. These have left the queue."""
        queue, refused = self._queue, []
        newcomers, self.newcomers = self.newcomers, []
        for one in reversed(newcomers):
            if one.ticket.is_retry or one not in queue.waiting:
                continue
            if len(queue.waiting) > self.limits.queue_requests:
                dropped = self._greediest() if queue.is_contested(now) else one
                refused.append(self._refuse(dropped, Reason.QUEUE_REQUESTS))
            elif one.replica and self._is_hopeless_newcomer(one):
                refused.append(self._refuse(one, Reason.QUEUE_SECONDS))
        for one in self._old:
            if one in queue.waiting and now >= self._last_moment(one):
                reason = Reason.START_SECONDS if one.was_held else Reason.QUEUE_SECONDS
                refused.append(self._refuse(one, reason))
        if now >= self._check_at:
            self._check_at = now + self.limits.queue_seconds / _CHECKS_PER_LIMIT
            self._forecast.measure(queue.replicas, now)
            refused += [self._refuse(one, Reason.QUEUE_SECONDS) for one in self._hopeless(now)]
        if now >= self.due:
            self.due = min([self._check_at, *self._moments(now)])
        return refused

    def _greediest(self) -> Waiting:
        """The newest of the tenant with the lowest priority, and most waiting for its weight."""
        waiting = [one for one in reversed(self._queue.waiting) if not one.ticket.is_retry]
        counts = Counter([one.flow for one in waiting])
        return max(waiting, key=lambda one: (one.priority, counts[one.flow] / one.ticket.weight))

    def _moments(self, now: float) -> list[float]:
        """When the oldest requests next meet a limit."""
        moments = []
        for one in self._queue.waiting:
            moments += [at for at in (one.deadline, self._last_moment(one)) if at > now]
            if one.deadline > now:
                break
        return moments

    def _last_moment(self, one: Waiting) -> float:
        """One that others have overtaken is not refused for that. It gets as long again, first."""
        if one.was_held:
            return one.queued_at + self.limits.start_seconds
        return one.deadline + self.limits.queue_seconds * self._queue.was_overtaken(one)

    def _wait(self, requests: int, need: int, one: Waiting) -> float:
        """Behind so many of ours, and the same share of those at the peers."""
        theirs, their_need = self._queue.at_peers()
        share = requests / len(self._queue.ranked)
        need += one.need
        return self._forecast.wait(requests + 1 + share * theirs, need + share * their_need)

    def _whole_wait(self) -> float:
        queue, (theirs, their_need) = self._queue, self._queue.at_peers()
        return self._forecast.wait(len(queue.ranked) + theirs, queue.need + their_need)

    def _is_hopeless_newcomer(self, one: Waiting) -> bool:
        limit, ranked = _MARGIN * self.limits.queue_seconds, self._queue.ranked
        if one.was_held or self._whole_wait() <= limit:
            return False
        before = ranked[: ranked.index(one)]
        return self._wait(len(before), sum([each.need for each in before]), one) > limit

    def _hopeless(self, now: float) -> list[Waiting]:
        """Those that would be too late both by rank and by arrival. So the largest are shed, but
        none that would have been served first come, first served."""
        if not self._whole_wait():
            return []
        late, need = {}, 0
        for position, one in enumerate(self._queue.ranked):
            left = _MARGIN * (self._last_moment(one) - now)
            if self._wait(position, need, one) > left and not one.ticket.is_retry:
                late[one] = left
            need += one.need
        hopeless, requests, need = [], 0, 0
        for one in self._queue.waiting if late else ():
            is_late = one in late and self._wait(requests, need, one) > late[one]
            if is_late and not one.was_held:
                hopeless.append(one)
            elif one.replica:
                requests, need = requests + 1, need + one.need
        return hopeless

    def _refuse(self, one: Waiting, reason: Reason) -> Waiting:
        """It is told to come back when the queue is at half of what it can be."""
        self._queue.remove(one)
        wait = self._whole_wait()
        one.refused, one.retry_after = reason, wait - min(wait, self.limits.queue_seconds) / 2
        return one


class Forecast:
    """How long a queue will wait for room. It errs on the short side, being a reason to refuse."""

    def __init__(self, now: float) -> None:
        self._since = now
        self._totals: dict[Replica, tuple[int, int]] = {}  # when it first saw each
        self._places = self._room = inf
        self._places_per_second = self._room_per_second = inf

    def measure(self, replicas: Iterable[Replica], now: float) -> None:
        self._places = self._room = self._places_per_second = self._room_per_second = 0.0
        elapsed = now - self._since
        for replica in replicas:
            ended, freed = self._totals.setdefault(replica, (replica.ended, replica.freed_bytes))
            pinned = replica.index.pinned_bytes
            capacity = replica.cache_bytes or inf
            self._places += max(0, replica.max_requests - replica.requests) + 1  # one may end now
            self._room += max(0, capacity - pinned)
            # Earlier requests may have been of another kind, so these get time to prove quicker.
            seconds = min(replica.usual_seconds or elapsed, 4 * elapsed)
            if not (seconds and replica.ended):
                self._places_per_second = self._room_per_second = inf
                continue
            # By Little's law, or as counted, whichever is more.
            self._places_per_second += max(
                max(replica.requests, 1) / seconds, (replica.ended - ended) / elapsed
            )
            self._room_per_second += max(pinned / seconds, (replica.freed_bytes - freed) / elapsed)

    def wait(self, requests: float, need: float) -> float:
        """Seconds until so many requests, which need so much cache, have all found room."""
        for_places = max(0.0, requests - self._places) / (self._places_per_second or inf)
        return max(for_places, max(0.0, need - self._room) / (self._room_per_second or inf))
