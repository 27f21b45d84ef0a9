"""Weighs one waiting request against the replicas: where it is best off, and what rank it has."""

from collections.abc import Sequence
from math import inf

from ..balance.prefix_policy import PREFIX, cheapest
from ..balance.replica import Replica
from ..balance.router import Router, Weighing
from .opening import Opening
from .queue import Queue
from .ticket import LONG_AGO, Cause, Ticket

# A request ranks as if it had come later, by so many times its own prefill.
HANDICAP = 30.0
# Of a request that waits for room, the share of its need that another may have and overtake it.
TINY = 1 / 16
# A request follows the one that computes its prefix, if that has so many times its own prefill.
FOLLOWS_AT = 4
# Of the time that a request has waited, the share that it would now give for a gap that is
# as warm as any.
IMPATIENCE = 0.25
# In a large fleet, a waiting request is weighed against only twice so many replicas.
SHORTLIST = 6


def shortlist(ticket: Ticket, replicas: Sequence[Replica], now: float) -> Sequence[Replica]:
    """The warmest and the least busy."""
    if len(replicas) <= 2 * SHORTLIST:
        return replicas
    calm = sorted(replicas, key=lambda one: (max(one.prefill.dry_at, now), one.owned + one.unowned))
    prompt = ticket.prompt
    warm = sorted(calm[SHORTLIST:], key=lambda one: -one.index.match(prompt))
    return calm[:SHORTLIST] + warm[:SHORTLIST]


def costs(ticket: Ticket, weighing: Weighing) -> list[float]:
    each = PREFIX.costs(weighing.request, weighing.candidates)
    if surcharge := ticket.surcharge:
        return [cost + surcharge(one) for cost, one in zip(each, weighing.replicas, strict=True)]
    return each


class Offer:
    """The cheapest replica for a ticket, counting the wait there. A pushed one does not wait."""

    def __init__(
        self, router: Router, ticket: Ticket, openings: list[Opening], is_pushed: bool, now: float
    ) -> None:
        prompt, replicas = ticket.prompt, [opening.replica for opening in openings]
        self.ticket, self.openings, self._now = ticket, openings, now
        self.weighing = weighing = router.weigh(prompt, replicas, now)
        self._costs = costs(ticket, weighing)
        size, per_byte = prompt.size, 1 / replicas[0].scale.bytes_per_token
        self.fits = fits = [
            size <= o.room or (o.room >= 0 and o.replica.fits(prompt, o.room)) for o in openings
        ]
        has_choice, blocked = any(fits), max(0, now - ticket.blocked_since)
        impatience, totals = IMPATIENCE * (now - ticket.queued_at), []
        blocks, best = weighing.cached_blocks, max(weighing.cached_blocks)
        for opening, cost, fit, cached in zip(openings, self._costs, fits, blocks, strict=True):
            wait: float = opening.ahead
            if fit and now < opening.replica.failing_until:  # it always has a gap
                wait = max([other.ahead for other in openings])
            elif fit and opening.slack >= 0:
                wait -= impatience * opening.replica.prefill.speed if cached == best else 0
            elif not fit and has_choice:
                # Nobody knows when room will come, so it is taken to be as far off as it has been.
                may_wait = opening.slack != inf and not is_pushed
                wait += blocked * opening.replica.prefill.speed if may_wait else inf
            totals.append(cost + wait * per_byte)
        self.chosen = chosen = cheapest(weighing.request, weighing.candidates, totals)
        self.opening = openings[chosen]
        self.work = size - prompt.size_of(blocks[chosen])
        self.can_go = fits[chosen] and (is_pushed or self.opening.slack >= 0)

    def book(self, queue: Queue, least_stay: float = 0.0) -> None:
        """Writes the ticket's claim. Its own rank never gets worse, so its turn must come."""
        ticket, prompt, replica = self.ticket, self.ticket.prompt, self.opening.replica
        if queue.unrank(ticket) is not replica:
            ticket.claimed_at = self._now
        blocks, best = self.weighing.cached_blocks, max(self.weighing.cached_blocks)
        ticket.replica, ticket.work = replica, self.work
        ticket.need = replica.index.unpinned_bytes(prompt)
        ticket.need_elsewhere = prompt.size - prompt.size_of(min(blocks))
        if replica.is_too_short_for(prompt.size):
            ticket.need = ticket.need_elsewhere = 0
        ticket.lets_pass = -1 if ticket.is_overdue else TINY * ticket.need
        ticket.stay = max(least_stay, self._lead() * replica.scale.bytes_per_token)
        by_cost = sorted(range(len(blocks)), key=self._costs.__getitem__)[:SHORTLIST]
        ticket.shortlist = [replica, *[self.openings[index].replica for index in by_cost]]
        ticket.next_block = prompt.hashes[best] if best < len(prompt.hashes) else None
        ticket.own_rank = min(ticket.own_rank, self._rank(prompt.size - prompt.size_of(best)))
        ticket.cause = Cause.START if ticket.was_held else self._cause()
        queue.rank(ticket)

    def _lead(self) -> float:
        """How much cheaper the chosen replica is than the next, if neither had prefill to do."""
        pairs = zip(self._costs, self.weighing.candidates, strict=True)
        others = [cost - candidate.queued_tokens for cost, candidate in pairs]
        here = others.pop(self.chosen)
        return min(others, default=inf) - here

    def _rank(self, uncached: int) -> float:
        ticket, prompt, replica = self.ticket, self.ticket.prompt, self.opening.replica
        takes_no_prefill = not prompt.size or replica.is_too_short_for(prompt.size)
        # A burst with a new prefix is spread by the policy, which sees only what has been sent.
        shared = replica.prefills_for(prompt, self.weighing.cached_blocks[self.chosen])
        goes_along = takes_no_prefill or FOLLOWS_AT * ticket.work < shared
        may_go_along = self.opening.slack != inf and not self.opening.allowance
        if ticket.is_retry or (goes_along and may_go_along):
            return ticket.since + LONG_AGO
        speed = sum([o.replica.prefill.speed for o in self.openings]) / len(self.openings)
        return min(ticket.since + HANDICAP * uncached / speed, ticket.deadline)

    def _cause(self) -> Cause:
        if not any(self.fits):
            return Cause.ROOM
        pairs = zip(self.openings, self.fits, strict=True)
        has_gap = not self.can_go and any(fit and o.slack >= 0 for o, fit in pairs)
        return Cause.WARM_REPLICA if has_gap else Cause.PREFILL
