"""Deals the replicas' gaps out to the waiting requests of all gateways, in the order of rank.

A gap is a replica that has room, and is about to run out of prefill. A claim gets the gap at its
own replica, or another if the wait at its own has outgrown its `stay`. That takes a few sums, and
every gateway does the same ones, so each fills only the gaps that fall to its own requests. Only
those are then weighed in full.

Two gateways can still take the same gap, each before it has heard of the other's choice. For a
long prompt that is costly, so its claim first names the gap, and it goes when the peers have had
time to answer with a better rank.
"""

from itertools import islice
from math import inf

from ..protocol.peer_messages import BATCH_SECONDS
from .dispatch import Dispatcher, weighs_waiting
from .offer import SHORTLIST, Offer
from .opening import Opening
from .queue import FAIRNESS_SECONDS, TOLD_CLAIMS, Queue, by_rank
from .ticket import Claim, Ticket

# A request that has turned a gap down is offered another once its wait has grown by this much.
BACK_OFF = 1.25
DECLINES_AT_ONCE = 2  # each costs as much as a decision, and other work waits meanwhile
SHARE_OF_LATENESS = 0.25
NOTICE_SECONDS = 1.5 * BATCH_SECONDS  # the engine still has work meanwhile, as this is in its lead
_TICK = 1e-4  # so that a timer which is set for a moment finds it past


class Deal:
    def __init__(self, dispatcher: Dispatcher, queue: Queue, may_pace: bool, now: float) -> None:
        self.due = inf  # when a deal would come out differently, if nothing else happens
        self._dispatcher, self._queue, self._now = dispatcher, queue, now
        self._openings = {one: Opening(one, may_pace, now, None) for one in queue.replicas}
        self._is_contested = queue.is_contested(now)
        self._priority: int | None = None  # of the claims that are being dealt
        self._spare = inf  # the places that they may take
        self._left, queue.left_to_peers = queue.left_to_peers, {}
        self._is_pushed = True
        self._gaps = list(self._openings.values())
        self._most_room = inf
        self._sent: list[Ticket] = []
        self._moved: list[Offer] = []  # to a gap that their claims do not name yet
        self._declined: list[tuple[Offer, float]] = []

    def run(self, more: list[Claim], pushed: tuple[int, float]) -> list[Ticket]:
        """Returns the tickets that it has sent. Those ranked up to `pushed` need only room."""
        queue, openings = self._queue, self._openings
        for claim in queue.claims(more):
            if self._is_contested and claim.priority != self._priority:
                self._turn_to(claim.priority)
            if self._is_pushed and by_rank(claim) > pushed:
                self._stop_pushing(more)
            if not self._gaps or self._spare <= 0:
                break
            if len(self._declined) >= DECLINES_AT_ONCE:
                self.due = self._now
                break
            if (home := openings.get(claim.replica)) is None:  # type: ignore[arg-type]
                continue
            if claim.need <= home.room and (home.slack >= 0 or self._is_pushed):
                self._give(claim, home, home)
            elif claim.need_elsewhere <= self._most_room and (gap := self._better_gap(claim, home)):
                self._give(claim, home, gap)
            else:
                self._wait(claim, home, claim.need <= home.room)
        for offer, least_stay in self._declined:
            offer.book(queue, least_stay)
        for offer in self._moved:
            offer.book(queue)
        for ticket in self._sent:
            queue.remove(ticket)
            queue.newest_sent = max(queue.newest_sent, ticket.since)
        busy = [o.slack / o.replica.prefill.speed for o in openings.values() if o.slack < 0]
        self._wake_in(-max(busy, default=-inf))
        return self._sent

    def _turn_to(self, priority: int) -> None:
        self._priority = priority
        if allowance := self._queue.allowance(priority, self._now):
            self._spare = allowance.spare - sum([one.taken for one in self._openings.values()])
            for opening in self._openings.values():
                opening.allow(allowance, self._now)
            self._find_gaps()

    def _stop_pushing(self, more: list[Claim]) -> None:
        """When many are past their rank, no newcomer could go before them. Then little is lost by
        sending more at once, and fuller steps get an engine through more."""
        self._is_pushed = False
        last = next(islice(self._queue.claims(more), TOLD_CLAIMS - 1, None), None)
        if last and not self._is_contested and (late := self._now - last.rank) > 0:
            for opening in self._gaps:
                opening.widen(late * SHARE_OF_LATENESS)
        self._find_gaps()

    def _find_gaps(self) -> None:
        is_pushed = self._is_pushed
        self._gaps = [gap for gap in self._gaps if gap.room >= 0 and (gap.slack >= 0 or is_pushed)]
        self._most_room = max([gap.room for gap in self._gaps], default=-1)

    def _better_gap(self, claim: Claim, home: Opening) -> Opening | None:
        wait = home.ahead + home.replica.prefill.backlog(self._now)
        if claim.need > home.room and (self._is_pushed or home.slack == inf):
            wait = inf
        elif claim.need > home.room and isinstance(claim, Ticket):
            claim.blocked_since = min(claim.blocked_since, self._now)
            speed = home.replica.prefill.speed
            wait += (self._now - claim.blocked_since) * speed
            if wait <= claim.stay:
                self._wake_in((claim.stay - wait) / speed)
        best, least = None, wait - claim.stay if wait != inf else inf
        for gap in self._gaps if least > 0 else ():
            if gap.ahead < least and claim.need_elsewhere <= gap.room and gap is not home:
                there = gap.ahead + gap.replica.prefill.backlog(self._now)
                best, least = (gap, there) if there < least else (best, least)
        return best

    def _give(self, claim: Claim, home: Opening, gap: Opening) -> None:
        if isinstance(claim, Ticket):
            self._offer(claim, gap)
        elif gap is home:
            gap.take(claim.work, claim.need, self._now)
            self._spare -= 1
        elif self._may_leave(gap):
            gap.take(claim.work, claim.need_elsewhere, self._now)
            self._spare -= 1
        self._find_gaps()

    def _may_leave(self, gap: Opening) -> bool:
        """A peer's request may be unable to use a replica that it has not named."""
        since = self._left.get(gap.replica, -inf)
        if since <= gap.replica.began_at:
            since = self._now
        self._queue.left_to_peers[gap.replica] = since
        if (left := since + FAIRNESS_SECONDS - self._now) > 0:
            self._wake_in(left)
        return left > 0

    def _offer(self, ticket: Ticket, gap: Opening) -> None:
        eligible = self._dispatcher.eligible(ticket)
        if len(eligible) > 2 * SHORTLIST and weighs_waiting(ticket):
            gaps = [one.replica for one in (gap, *self._gaps[:SHORTLIST])]
            likely = {*ticket.shortlist, *gaps}
            eligible = [replica for replica in eligible if replica in likely]
        openings = [opening for one in eligible if (opening := self._openings.get(one))]
        if len(openings) < max(len(eligible), 1):  # they have changed since it was last weighed
            self._queue.stale[ticket] = None
            return
        offer = Offer(self._dispatcher.router, ticket, openings, self._is_pushed, self._now)
        if offer.can_go:
            if not self._is_pushed and self._yields_to_peers(offer, gap):
                offer.opening.take(offer.work, 0, self._now)
            else:
                self._dispatcher.accept(offer, self._now)
                self._sent.append(ticket)
            self._spare -= 1
            return
        home, fits = offer.opening, offer.fits[offer.chosen]
        wait = home.ahead + home.replica.prefill.backlog(self._now)
        if not fits:
            blocked = max(self._now - ticket.blocked_since, FAIRNESS_SECONDS / 10)
            wait += blocked * home.replica.prefill.speed
            self._wake_in((BACK_OFF - 1) * blocked)
        self._declined.append((offer, BACK_OFF * wait))
        self._wait(ticket, home, fits)

    def _yields_to_peers(self, offer: Offer, dealt: Opening) -> bool:
        """Until they have heard of it, and those of theirs that share its gap have gone."""
        ticket, gap = offer.ticket, offer.opening
        if self._queue.peers and ticket.streamed and gap.is_long(offer.work):
            # While the gap that it has named is open, it may still change its mind at no cost.
            if ticket.replica not in (dealt.replica, gap.replica):
                self._moved.append(offer)
                self._wake_in(NOTICE_SECONDS)
                return True
            if (left := ticket.claimed_at + NOTICE_SECONDS - self._now) > 0:
                self._wake_in(left)
                return True
        return gap.is_shut_by(offer.work)

    def _wait(self, claim: Claim, home: Opening, fits: bool) -> None:
        home.ahead += claim.work
        if not fits and claim.lets_pass < home.room:
            home.keep_room(claim.lets_pass)
            self._find_gaps()

    def _wake_in(self, seconds: float) -> None:
        self.due = min(self.due, self._now + seconds + _TICK)
