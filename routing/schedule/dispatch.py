"""One dispatch cycle: the replicas that are free go to the waiting requests, in their order.

A replica is free when it has room and is about to run out of prefill. A request gets its home if
that is free, or else another replica once the wait at home has outgrown its `stay`. That takes a
few sums. Every gateway does the same ones for the requests of all gateways, and sends only its own.

Two gateways can still take the same replica, each before it has heard of the other's choice. That
is costly for a long prompt, so it first gives notice, and goes when the peers could have answered.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf

from ..balance.replica import Replica
from ..balance.router import Router
from ..protocol.peer_messages import BATCH_SECONDS
from .queue import PEER_SECONDS, Entry, Queue, Waiting, by_rank
from .score import SHORTLIST, Capacity, Score, is_paced

# A request that has turned a free replica down is asked again once its wait has grown so much.
_BACK_OFF = 1.25
_DECLINES_AT_ONCE = 2  # Each costs as much as a decision, and other work waits meanwhile.
_NOTICE_SECONDS = 1.5 * BATCH_SECONDS  # The engine still has work meanwhile.
_TICK = 1e-4  # With this, a timer that is set for a moment finds that moment past.


class Cycle:
    def __init__(
        self,
        queue: Queue,
        router: Router,
        eligible: Callable[[Waiting], Sequence[Replica]],
        now: float,
    ) -> None:
        self.due = inf  # When a cycle would come out differently, if nothing else happens.
        self._queue, self._router, self._eligible, self._now = queue, router, eligible, now
        paced = is_paced(queue.ranked[0].ticket)
        self._capacities = {one: Capacity(one, paced, None, now) for one in queue.replicas}
        self._free = list(self._capacities.values())
        self._most_room = inf
        self._is_pushed = True  # The requests that are now looked at need only room.
        self._spare = inf  # The places that their priority may take.
        self._left, queue.left_to_peers = queue.left_to_peers, {}
        self._declined: list[tuple[Score, float]] = []
        self._moved: list[Score] = []  # These give notice of a new home.

    def run(self, pushed: tuple[int, float]) -> Iterator[Score]:
        """Yields each of our requests that is to go. The caller sends it before the next."""
        queue, now, priority = self._queue, self._now, None
        is_contested = queue.is_contested(now)
        for entry in queue.in_order():
            if is_contested and entry.priority != priority:
                self._turn_to(priority := entry.priority)
            if self._is_pushed and by_rank(entry) > pushed:
                self._is_pushed = False
                self._find_free()
            if not self._free or self._spare <= 0:
                break
            if len(self._declined) >= _DECLINES_AT_ONCE:
                self.due = now
                break
            if not (entry.replica and (home := self._capacities.get(entry.replica))):
                continue
            fits = entry.need <= home.room
            is_free = fits and (home.budget >= 0 or self._is_pushed)
            if not (free := home if is_free else self._better_than(home, entry)):
                self._wait(entry, home, fits)
                continue
            if not isinstance(entry, Waiting):
                self._leave_to_peer(entry, home, free)
            elif score := self._offer(entry, free):
                if not self._is_pushed and self._yields_to_peers(score, free):
                    score.home.promise(score.work, 0, now)
                else:
                    yield score
                self._spare -= 1
            self._find_free()
        for score, least_stay in self._declined:
            score.enter(queue, least_stay)
        for score in self._moved:
            score.enter(queue)
        busy = (c for c in self._capacities.values() if c.budget < 0)
        self._wake_in(min([-c.budget / c.replica.prefill.speed for c in busy], default=inf))

    def _turn_to(self, priority: int) -> None:
        if headroom := self._queue.headroom(priority, self._queue.replicas, self._now):
            self._spare = headroom.spare - sum([c.promised for c in self._capacities.values()])
            for capacity in self._capacities.values():
                capacity.headroom = headroom
                capacity.read(self._now)
            self._find_free()

    def _find_free(self) -> None:
        is_pushed = self._is_pushed
        self._free = [c for c in self._free if c.room >= 0 and (c.budget >= 0 or is_pushed)]
        self._most_room = max([c.room for c in self._free], default=-1)

    def _better_than(self, home: Capacity, entry: Entry) -> Capacity | None:
        if entry.need_elsewhere > self._most_room:
            return None
        wait = home.wait(self._now)
        if entry.need > home.room and (self._is_pushed or home.budget == inf):
            wait = inf
        elif entry.need > home.room and isinstance(entry, Waiting):
            entry.blocked_since = min(entry.blocked_since, self._now)
            speed = home.replica.prefill.speed
            wait += (self._now - entry.blocked_since) * speed
            if wait <= entry.stay:
                self._wake_in((entry.stay - wait) / speed)
        best, least = None, wait - entry.stay if wait != inf else inf
        for free in self._free if least > 0 else ():
            may_do = free.ahead < least and entry.need_elsewhere <= free.room and free is not home
            if may_do and (there := free.wait(self._now)) < least:
                best, least = free, there
        return best

    def _leave_to_peer(self, entry: Entry, home: Capacity, free: Capacity) -> None:
        if free is home or self._may_leave(free):
            free.promise(
                entry.work, entry.need if free is home else entry.need_elsewhere, self._now
            )
            self._spare -= 1

    def _may_leave(self, free: Capacity) -> bool:
        """A peer's request may be unable to use any replica but its home, so this has a limit."""
        since = self._left.get(free.replica, -inf)
        if since <= free.replica.began_at:
            since = self._now
        self._queue.left_to_peers[free.replica] = since
        if (left := since + PEER_SECONDS - self._now) > 0:
            self._wake_in(left)
        return left > 0

    def _offer(self, one: Waiting, free: Capacity) -> Score | None:
        """Scores one of ours in full. Returns None if it does better to wait."""
        eligible = self._eligible(one)
        if len(eligible) > 2 * SHORTLIST and is_paced(one.ticket):
            likely = {*one.shortlist, *[c.replica for c in (free, *self._free[:SHORTLIST])]}
            eligible = [replica for replica in eligible if replica in likely]
        capacities = [c for replica in eligible if (c := self._capacities.get(replica))]
        if len(capacities) < max(len(eligible), 1):  # They have changed since it was last scored.
            self._queue.stale[one] = None
            return None
        score = Score(self._router, one, capacities, self._is_pushed, self._now)
        if score.can_go:
            return score
        home, fits = score.home, score.fits[score.chosen]
        wait = home.wait(self._now)
        if not fits:
            blocked = max(self._now - one.blocked_since, PEER_SECONDS / 10)
            wait += blocked * home.replica.prefill.speed
            self._wake_in((_BACK_OFF - 1) * blocked)
        self._declined.append((score, _BACK_OFF * wait))
        self._wait(one, home, fits)
        return None

    def _yields_to_peers(self, score: Score, free: Capacity) -> bool:
        """Until they have heard of it, and those of theirs that go before it have gone."""
        one, home, prefill = score.waiting, score.home, score.home.replica.prefill
        is_long = home.budget != inf and score.work > 2 * prefill.lead * prefill.speed
        if is_long and self._queue.peers and one.ticket.streamed:
            left = one.home_since + _NOTICE_SECONDS - self._now
            # While the home that it has named is free, it may still change its mind at no cost.
            if one.replica not in (free.replica, home.replica):
                self._moved.append(score)
                left = _NOTICE_SECONDS
            if left > 0:
                self._wake_in(left)
                return True
        return home.promised > 0 and score.work > home.budget

    def _wait(self, entry: Entry, home: Capacity, fits: bool) -> None:
        home.ahead += entry.work
        if not fits and entry.lets_pass < home.room:
            home.keep_room(entry.lets_pass)
            self._find_free()

    def _wake_in(self, seconds: float) -> None:
        self.due = min(self.due, self._now + seconds + _TICK)
