"""Decides when each request goes to an engine, and to which. The caller owns the clock.

An engine's own queue is first come, first served, and a request in it cannot change its mind. So
requests wait here, cheapest first, and each engine gets just enough prefill never to run dry.

    try_now    for a new request. If it says no:
    enqueue    and then `serve`
    serve      after every event that may have made a gap, and at `due`
    review     when the replicas that requests may use have changed, and then `serve`
    tell/hear  between gateways, whenever `changes` has changed
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from ..balance.obvious import obvious_choice
from ..balance.replica import Flight, Replica
from ..balance.router import Router
from ..protocol.peer_messages import Share, Waiting
from ..protocol.table import Limits
from .contest import Contest
from .deal import Deal
from .dispatch import Dispatcher, Eligible, weighs_waiting
from .offer import Offer, shortlist
from .opening import Opening
from .overload import Overload
from .queue import Queue, first_come_claim
from .ticket import Cause, Claim, Decisions, Reason, Refused, Ticket


class Scheduler:
    def __init__(
        self,
        router: Router,
        eligible: Eligible,
        is_starting: Callable[[Any], bool] = lambda ticket: False,
    ) -> None:
        """`is_starting` says whether a ticket that has no eligible replica is to wait for one."""
        self.limits = Limits()
        self.queues: dict[str, Queue] = {}
        self.due = inf
        self._router, self._eligible, self._is_starting = router, eligible, is_starting
        self._dispatcher = Dispatcher(router, eligible)
        self._busy: dict[Queue, Overload] = {}  # those that have tickets
        # Peers of an older version. They hold nothing back, and would take every gap that we left.
        self._first_come_peers: dict[str, list[Claim]] = {}
        self._decisions = Decisions()
        router.accounts = lambda share, now: self._contest(share.queue, now)

    @property
    def changes(self) -> int:
        return sum(queue.changes for queue in self.queues.values())

    def try_now(self, ticket: Ticket, now: float) -> bool:
        """Sends it, if nobody waits and its best replica can take it."""
        queue, old_peers = self.queues.get(ticket.queue), self._first_come_peers
        if (queue and (queue.tickets or queue.peers)) or (old_peers and any(old_peers.values())):
            return False
        replicas, prompt, may_pace = self._eligible(ticket), ticket.prompt, self._may_pace(ticket)
        # One that may wait for its best replica is weighed against the full ones too.
        choice = replicas if may_pace else [one for one in replicas if one.has_room(prompt)]
        if not choice:
            return False
        matches, chosen = [replica.index.match(prompt) for replica in choice], None
        if may_pace and not (ticket.surcharge or ticket.is_explained):
            chosen = obvious_choice(self._router, prompt, choice, matches, now)
        if chosen is None:
            weighing = self._router.weigh(prompt, choice, now, matches)
            chosen, ticket.weighed = self._dispatcher.choose(ticket, weighing), weighing.candidates
        best = choice[chosen]
        if may_pace and not (best.has_room(prompt) and best.wants_prefill(now)):
            return False
        contest = queue.contest if queue else None
        is_shared = ticket.priority or (
            not contest.ignores(best, now) if contest else ticket.tenant
        )
        if is_shared and not self._allows(ticket, best, replicas, now):
            return False
        self._dispatcher.send(ticket, best, matches[chosen], now)
        return True

    def enqueue(self, ticket: Ticket, now: float) -> None:
        queue = self._queue(ticket.queue, now)
        if ticket.tenant or ticket.priority or queue.contest:
            self._enter_contest(ticket, now).stir(now)
        if queue not in self._busy:
            self._busy[queue] = Overload(queue, self.limits, now)
            self._router.on_begin = self._note_begin
        ticket.queued_at, ticket.deadline = now, now + self.limits.queue_seconds
        ticket.own_rank = ticket.blocked_since = inf
        ticket.is_overdue, ticket.work = False, 0
        queue.tickets[ticket] = None
        self._busy[queue].newcomers.append(ticket)
        self._book(queue, ticket, now)

    def cancel(self, ticket: Ticket) -> None:
        if (queue := self.queues.get(ticket.queue)) and ticket in queue.tickets:
            queue.remove(ticket)

    def serve(self, now: float) -> Decisions:
        self.due = inf
        for queue, overload in list(self._busy.items()):
            overload.limits = self.limits
            self._serve(queue, overload, now)
            if queue.tickets:
                self.due = min(self.due, now if queue.stale else overload.due)
            else:
                del self._busy[queue]
        if not self._busy:
            self.due, self._router.on_begin = inf, None
        decisions, self._decisions = self._decisions, Decisions()
        return decisions

    def review(self) -> None:
        for queue in self._busy:
            before, queue.replicas = queue.replicas, {}
            seen = None
            for ticket in queue.tickets:
                replicas = self._eligible(ticket)
                if replicas is not seen:
                    seen = replicas
                    queue.replicas |= dict.fromkeys(replicas)
                if ticket.replica not in replicas:
                    queue.unrank(ticket)
                    queue.stale[ticket] = None
            if queue.replicas.keys() - before.keys():
                queue.stale |= queue.tickets

    def discount(self, seconds: float, now: float) -> None:
        """The caller was paused for so long. That is no wait for room, and no measure of it."""
        for queue in self._busy:
            self._busy[queue] = Overload(queue, self.limits, now)
            for ticket in queue.tickets:
                if ticket.queued_at < now - seconds:
                    ticket.queued_at += seconds
                    ticket.deadline += seconds

    def tell(self, now: float) -> Waiting:
        seconds: dict[str, float] = {}
        for queue in self._busy if self._first_come_peers else ():
            if oldest := next(iter(queue.tickets), None):
                seconds |= {one.url: now - oldest.since for one in self._eligible(oldest)}
        told = {name: queue.tell(now) for name, queue in self.queues.items() if queue.changes}
        return Waiting(seconds, told)

    def hear(self, peer: str, message: Waiting, now: float) -> None:
        self.drop_peer(peer)
        replicas = self._router.replicas
        if message.queues is None:
            self._first_come_peers[peer] = [
                first_come_claim(replicas[url], now - seconds)
                for url, seconds in message.seconds.items()
                if url in replicas
            ]
        for name, told in (message.queues or {}).items():
            self._queue(name, now).hear(peer, told, replicas, now)
        for queue in self.queues.values():
            queue.reorder(now)

    def drop_peer(self, peer: str) -> None:
        self._first_come_peers.pop(peer, None)
        for queue in self.queues.values():
            queue.drop_peer(peer)

    def _queue(self, name: str, now: float) -> Queue:
        if name not in self.queues:
            self.queues[name] = Queue(now)
        return self.queues[name]

    def _contest(self, name: str, now: float) -> Contest:
        queue = self.queues.get(name) or self._queue(name, now)
        queue.contest = contest = queue.contest or Contest()
        return contest

    def _enter_contest(self, ticket: Ticket, now: float) -> Contest:
        contest = self._contest(ticket.queue, now)
        ticket.share = Share(ticket.queue, ticket.tenant, int(ticket.priority), ticket.weight)
        contest.note_demand(ticket.share, now)
        return contest

    def _allows(
        self, ticket: Ticket, replica: Replica, replicas: Sequence[Replica], now: float
    ) -> bool:
        contest = self._enter_contest(ticket, now)
        if contest.is_calm(replica, now):
            ticket.share = None  # it takes nothing from anybody, so its work is not counted
        if not (ticket.share and contest.is_open(now)):
            return True
        allowance = contest.allowance(ticket.priority, replicas, now)
        room = replica.free_bytes - allowance.kept_bytes(replica)
        return allowance.places(replica) > 0 and replica.fits(ticket.prompt, room)

    def _may_pace(self, ticket: Ticket) -> bool:
        return weighs_waiting(ticket) and not self._first_come_peers

    def _serve(self, queue: Queue, overload: Overload, now: float) -> None:
        if queue.stale:  # one at a time, as each costs as much as a decision
            self._book(queue, next(iter(queue.stale)), now)
        overload.push_overdue(now)
        queue.reorder(now)
        self._deal(queue, queue.pushed_anywhere(now), now)
        if excess := overload.push_excess(now):
            self._deal(queue, excess, now)
        self._decisions.refused += overload.refusals(now)
        queue.reorder(now)

    def _deal(self, queue: Queue, pushed: tuple[int, float], now: float) -> None:
        if queue.ranked:
            deal = Deal(self._dispatcher, queue, self._may_pace(queue.ranked[0]), now)
            more = [claim for claims in self._first_come_peers.values() for claim in claims]
            self._decisions.granted += deal.run(more, pushed)
            self.due = min(self.due, deal.due)

    def _book(self, queue: Queue, ticket: Ticket, now: float) -> None:
        queue.stale.pop(ticket, None)
        if replicas := self._eligible(ticket):
            queue.replicas |= dict.fromkeys(replicas)
            may_pace, allowance = self._may_pace(ticket), queue.allowance(ticket.priority, now)
            likely = shortlist(ticket, replicas, now)
            openings = [Opening(one, may_pace, now, allowance) for one in likely]
            Offer(self._router, ticket, openings, False, now).book(queue)
        elif self._is_starting(ticket):
            queue.unrank(ticket)
            ticket.was_held, ticket.cause = True, Cause.START
        else:
            queue.remove(ticket)
            self._decisions.refused.append(Refused(ticket, Reason.NO_REPLICA))

    def _note_begin(self, flight: Flight) -> None:
        for queue in self._busy:
            if flight.replica in queue.replicas:
                queue.note_begin(flight)
