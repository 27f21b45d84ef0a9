"""Sends a request on its way: the policy's choice, and the booking of its flight."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ..balance.prefix_policy import PREFIX, PrefixPolicy, cheapest
from ..balance.replica import Replica
from ..balance.router import Router, Weighing
from .offer import Offer, costs
from .ticket import Ticket

Eligible = Callable[[Any], Sequence[Replica]]  # given a ticket

log = logging.getLogger(__name__)


def weighs_waiting(ticket: Ticket) -> bool:
    """Any other policy knows nothing of waiting, and is asked once, when there is room."""
    return type(ticket.policy) is PrefixPolicy


class Dispatcher:
    def __init__(self, router: Router, eligible: Eligible) -> None:
        self.router = router
        self.eligible = eligible
        self._failed_policies: set[type] = set()

    def choose(self, ticket: Ticket, weighing: Weighing) -> int:
        request, candidates, policy = weighing.request, weighing.candidates, ticket.policy
        if weighs_waiting(ticket):
            return cheapest(request, candidates, costs(ticket, weighing)) if candidates[1:] else 0
        try:
            return candidates.index(policy.choose(request, candidates.copy()))  # it may sort them
        except (Exception, SystemExit):
            if type(policy) not in self._failed_policies:
                self._failed_policies.add(type(policy))
                log.exception("The policy failed. `prefix` decides whenever it does.")
            return candidates.index(PREFIX.choose(request, candidates))

    def send(self, ticket: Ticket, replica: Replica, blocks: int, now: float) -> None:
        ticket.flight = self.router.begin(
            ticket.prompt, ticket.streamed, replica, blocks, now, ticket.share
        )

    def accept(self, offer: Offer, now: float) -> None:
        ticket, openings = offer.ticket, offer.openings
        weighing, chosen = offer.weighing, offer.chosen
        if not weighs_waiting(ticket):
            openings = [one for one, fits in zip(openings, offer.fits, strict=True) if fits]
            weighing = self.router.weigh(ticket.prompt, [one.replica for one in openings], now)
            chosen = self.choose(ticket, weighing)
        ticket.weighed = weighing.candidates
        self.send(ticket, weighing.replicas[chosen], weighing.cached_blocks[chosen], now)
        openings[chosen].read(now)
