"""Scores the replicas for one request: where it is best off, and what rank that gives it."""

import functools
import logging
from collections.abc import Sequence
from math import inf

from ..balance.prefix_policy import PREFIX, PrefixPolicy, cheapest
from ..balance.replica import Replica
from ..balance.router import Router, Weighing
from . import handover
from .fairness import Headroom
from .queue import LONG_AGO, Queue, Waiting
from .ticket import Cause, Ticket

# A request ranks as if it had come later, by so many times its own prefill.
HANDICAP = 30.0
# While a request waits for KV cache, only one with this part of its need may overtake it.
TINY = 1 / 16
# A request goes right after the one that computes its prefix, if that has so many times its work.
FOLLOWS_AT = 4
# A request gives this part of the time that it has waited for a free replica as warm as any.
IMPATIENCE = 0.25
# In a large fleet, a waiting request is scored against only twice so many replicas.
SHORTLIST = 6

log = logging.getLogger(__name__)


def is_paced(ticket: Ticket) -> bool:
    """Only the default policy can weigh a wait. Any other is asked once, when there is room."""
    return type(ticket.policy) is PrefixPolicy


def weigh(router: Router, ticket: Ticket, replicas: Sequence[Replica], now: float) -> Weighing:
    weighing = router.weigh(ticket.prompt, replicas, now)
    if replicas[0].shared and is_paced(ticket):
        handover.plan(ticket, weighing, now)
    return weighing


def pick(ticket: Ticket, weighing: Weighing) -> int:
    """The position of the replica that the ticket's policy chooses, if it is to go now."""
    request, candidates = weighing.request, weighing.candidates
    if is_paced(ticket):
        return cheapest(request, candidates, _costs(ticket, weighing)) if candidates[1:] else 0
    try:
        return candidates.index(ticket.policy.choose(request, candidates.copy()))  # It may sort.
    except (Exception, SystemExit):
        _log_once(type(ticket.policy))
        return candidates.index(PREFIX.choose(request, candidates))


@functools.cache
def _log_once(policy: type) -> None:
    log.exception("The policy failed. `prefix` decides whenever it does.")


def shortlist(ticket: Ticket, replicas: Sequence[Replica], now: float) -> Sequence[Replica]:
    """The least busy and the warmest."""
    if len(replicas) <= 2 * SHORTLIST:
        return replicas
    calm = sorted(replicas, key=lambda one: (max(one.prefill.dry_at, now), one.requests))
    warm = sorted(calm[SHORTLIST:], key=lambda one: -one.index.match(ticket.prompt))
    return calm[:SHORTLIST] + warm[:SHORTLIST]


def _costs(ticket: Ticket, weighing: Weighing) -> list[float]:
    each = weighing.costs or PREFIX.costs(weighing.request, weighing.candidates)
    if surcharge := ticket.surcharge:
        return [cost + surcharge(one) for cost, one in zip(each, weighing.replicas, strict=True)]
    return each


class Capacity:
    """What one replica can take at this moment. Sizes are in bytes of prompt."""

    ahead = 0  # The prefill of the requests so far that wait for it, or are on their way.
    promised = _promised_need = _promised_work = 0  # To peers' requests that are about to go.
    _largest = inf

    def __init__(
        self, replica: Replica, paced: bool, headroom: Headroom | None, now: float
    ) -> None:
        self.replica, self._paced, self.headroom = replica, paced, headroom
        self.read(now)

    def read(self, now: float) -> None:
        replica, prefill = self.replica, self.replica.prefill
        places: float = replica.max_requests - replica.owned - replica.unowned
        free, paced = replica.free_bytes, self._paced and replica.is_paced
        if headroom := self.headroom:
            places, free = min(places, headroom.places(replica)), headroom.free_bytes(replica)
            paced = paced and headroom.waits_for_prefill(replica)
        # The largest need that it has room for. It is negative if the replica has no place.
        room = max(free - self._promised_need, 0) if places > self.promised else -1
        self.room = self._largest if self._largest < room else room
        # The prefill that it wants now. It is negative while the engine has enough.
        self.budget = inf
        if paced:
            busy = prefill.dry_at - now if prefill.dry_at > now else 0
            self.budget = (prefill.lead - busy) * prefill.speed - self._promised_work

    def wait(self, now: float) -> float:
        return self.ahead + self.replica.prefill.backlog(now)

    def promise(self, work: int, need: int, now: float) -> None:
        self.promised += 1
        self._promised_need += need
        self._promised_work += work
        self.ahead += work
        self.read(now)

    def keep_room(self, largest: float) -> None:
        self._largest = min(self._largest, largest)
        self.room = min(self.room, largest)


class Score:
    """The cheapest replica for a request, counting the wait there. A pushed one does not wait."""

    def __init__(
        self, router: Router, one: Waiting, capacities: list[Capacity], is_pushed: bool, now: float
    ) -> None:
        prompt, replicas = one.ticket.prompt, [each.replica for each in capacities]
        self.waiting, self.capacities, self._now = one, capacities, now
        self.weighing = weighing = weigh(router, one.ticket, replicas, now)
        self._costs = _costs(one.ticket, weighing)
        size, per_byte = prompt.size, 1 / replicas[0].scale.bytes_per_token
        self.fits = fits = [
            size <= c.room or (c.room >= 0 and c.replica.fits(prompt, c.room)) for c in capacities
        ]
        has_choice, blocked, totals = any(fits), max(0, now - one.blocked_since), []
        blocks, best = weighing.cached_blocks, max(weighing.cached_blocks)
        for capacity, cost, fit, cached in zip(capacities, self._costs, fits, blocks, strict=True):
            wait: float = capacity.ahead
            if fit and now < capacity.replica.failing_until:  # It is free because it fails.
                wait = max([other.ahead for other in capacities])
            elif fit and capacity.budget >= 0 and cached == best:
                wait -= IMPATIENCE * (now - one.queued_at) * capacity.replica.prefill.speed
            elif not fit and has_choice:
                # Nobody knows when room will come, so it is taken to be as far off as it has been.
                may_wait = capacity.budget != inf and not is_pushed
                wait += blocked * capacity.replica.prefill.speed if may_wait else inf
            totals.append(cost + wait * per_byte)
        self.chosen = chosen = cheapest(weighing.request, weighing.candidates, totals)
        self.home, self.work = capacities[chosen], size - prompt.size_of(blocks[chosen])
        self.can_go = fits[chosen] and (is_pushed or self.home.budget >= 0)

    def enter(self, queue: Queue, least_stay: float = 0.0) -> None:
        """Writes the request's entry. Its own rank never gets worse, so its turn must come."""
        one, prompt, replica = self.waiting, self.waiting.ticket.prompt, self.home.replica
        blocks, best = self.weighing.cached_blocks, max(self.weighing.cached_blocks)
        if queue.unrank(one) is not replica:
            one.home_since = self._now
        one.replica, one.work = replica, self.work
        one.need = replica.index.unpinned_bytes(prompt)
        one.need_elsewhere = prompt.size - prompt.size_of(min(self.weighing.own_blocks or blocks))
        if replica.is_too_short_for(prompt.size):
            one.need = one.need_elsewhere = 0
        one.lets_pass = -1 if one.is_overdue else TINY * one.need
        one.stay = max(least_stay, self._advantage() * replica.scale.bytes_per_token)
        by_cost = sorted(range(len(blocks)), key=self._costs.__getitem__)[:SHORTLIST]
        one.shortlist = [replica, *[self.capacities[index].replica for index in by_cost]]
        one.next_block = prompt.hashes[best] if best < len(prompt.hashes) else None
        one.own_rank = min(one.own_rank, self._rank(prompt.size - prompt.size_of(best)))
        one.cause = Cause.START if one.was_held else self._cause()
        queue.rank(one)

    def _advantage(self) -> float:
        """How much cheaper its home is than the next replica, if neither had prefill to do."""
        pairs = zip(self._costs, self.weighing.candidates, strict=True)
        others = [cost - candidate.queued_tokens for cost, candidate in pairs]
        here = others.pop(self.chosen)
        return min(others, default=inf) - here

    def _rank(self, uncached: int) -> float:
        one, ticket, replica = self.waiting, self.waiting.ticket, self.home.replica
        takes_no_prefill = not ticket.prompt.size or replica.is_too_short_for(ticket.prompt.size)
        # The policy spreads a burst with a new prefix, but it sees only what has been sent.
        shared = replica.prefills_for(ticket.prompt, self.weighing.cached_blocks[self.chosen])
        follows = takes_no_prefill or FOLLOWS_AT * one.work < shared
        if ticket.is_retry or (follows and self.home.budget != inf and not self.home.headroom):
            return ticket.since + LONG_AGO
        speed = sum([c.replica.prefill.speed for c in self.capacities]) / len(self.capacities)
        return min(ticket.since + HANDICAP * uncached / speed, one.deadline)

    def _cause(self) -> Cause:
        if not any(self.fits):
            return Cause.ROOM
        pairs = zip(self.capacities, self.fits, strict=True)
        has_other = not self.can_go and any(fit and c.budget >= 0 for c, fit in pairs)
        return Cause.WARM_REPLICA if has_other else Cause.PREFILL
