"""Decides when each request goes to an engine, and to which. The caller owns the clock.

An engine's own queue is first come, first served, and a request in it cannot move. So requests
wait here, the cheapest first, and each engine gets just enough prefill never to run dry.

    ticket --try_now--> lease --release--> done
       `--enqueue--> waiting --serve--> a lease, or refused

Call `serve` after `enqueue`, after every event that may have freed a replica, and at `due`. It
takes these steps for each queue that has requests:

    score.py      gives a request its home replica and its rank
    queue.py      keeps the order, over all gateways
    fairness.py   delays tenants that are ahead, and keeps room for higher priorities
    dispatch.py   sends the requests whose turn it is
    overload.py   refuses those that would wait too long

Where replicas share their caches, `handover.py` gives the costs, and a lease may be only for the
prefill. `hand_over` then turns it into one for the answer.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from ..balance.replica import Lease, Replica
from ..balance.router import Router, Weighing
from ..protocol.peer_messages import Began, Ended, Flow, PeerMessage, QueueState, Stage
from ..protocol.table import Limits
from .dispatch import Cycle
from .handover import SMALLEST_PULL, pick_decoder
from .overload import Overload
from .queue import Queue, Waiting
from .score import Capacity, Score, is_paced, pick, shortlist, weigh
from .ticket import Cause, Reason, Ticket


class Scheduler:
    def __init__(
        self,
        router: Router,
        eligible: Callable[[Any, bool], Sequence[Replica]],
        is_starting: Callable[[Any], bool] = lambda ticket: False,
    ) -> None:
        """`eligible` gets a ticket, and whether it has been held for its model's start.

        `is_starting` says whether a ticket that has no eligible replica is to be held so.
        """
        self.limits = Limits()
        self.queues: dict[str, Queue] = {}
        self.untold: dict[Queue, None] = {}  # These have news for the peers.
        self.due = inf
        self._router, self._eligible, self._is_starting = router, eligible, is_starting
        # The queues in which requests wait, here and at peers. An idle model costs nothing.
        self._busy: dict[Queue, Overload] = {}
        self._busy_at_peers: set[Queue] = set()
        self._done: list[Waiting] = []

    def try_now(self, ticket: Ticket, now: float) -> Lease | None:
        """Sends it, if nobody waits and its best replica can take it."""
        queue = self.queues.get(ticket.queue)
        if queue and (queue.waiting or queue.peers):
            return None
        replicas, prompt = self._eligible(ticket, ticket.was_held), ticket.prompt
        # One that may wait for its best replica is weighed against the full ones too.
        paced = is_paced(ticket)
        if not (choice := replicas if paced else [one for one in replicas if one.has_room(prompt)]):
            return None
        weighing = weigh(self._router, ticket, choice, now)
        best = choice[chosen := pick(ticket, weighing)]
        if paced and not (best.has_room(prompt) and best.wants_prefill(now)):
            return None
        flow = self._flow_of(ticket, queue, now)
        headroom = flow and self.queues[flow.queue].headroom(flow.priority, replicas, now)
        if headroom and not (
            headroom.places(best) > 0 and best.fits(prompt, headroom.free_bytes(best))
        ):
            return None
        return self._send(ticket, flow, weighing, chosen, now)

    def enqueue(self, ticket: Ticket, now: float) -> Waiting:
        queue, deadline = self._queue(ticket.queue, now), now + self.limits.queue_seconds
        one = Waiting(ticket, now, deadline, ticket.was_held, priority=ticket.priority)
        one.flow, queue.waiting[one] = self._flow_of(ticket, queue, now), None
        if queue not in self._busy:
            self._busy[queue] = Overload(queue, self.limits, now)
        self._busy[queue].newcomers.append(one)
        self._score(queue, one, now)
        return one

    def cancel(self, one: Waiting) -> None:
        if one in (queue := self.queues[one.ticket.queue]).waiting:
            queue.remove(one)

    def release(self, lease: Lease, reply_bytes: int, now: float) -> None:
        """A reply of no bytes means that the request failed or was given up."""
        self._router.release(lease, reply_bytes, now, is_awaited=bool(self._busy_at_peers))
        self._note_end(lease, reply_bytes, now)

    def hand_over(self, ticket: Ticket, lease: Lease, now: float) -> Lease:
        """Releases a lease whose prefill is done, and gives the one for the answer at once."""
        prefiller, prompt, flow = lease.replica, ticket.prompt, lease.flow
        self._router.first_token(lease, now)
        self.release(lease, 0, now)
        replicas = self._eligible(ticket, True)
        headroom = self.queues[flow.queue].headroom(flow.priority, replicas, now) if flow else None
        capacities = [Capacity(one, False, headroom, now) for one in replicas]
        able = [c.replica for c in capacities if c.room >= 0 and c.replica.fits(prompt, c.room)]
        decoder = pick_decoder(ticket, prefiller, able, now) if ticket.decodes else prefiller
        blocks, own = len(prompt.hashes), decoder.index.match(prompt)
        pulled = (blocks - own) * (prompt.size - prompt.size_of(own) >= SMALLEST_PULL)
        pulled *= decoder is not prefiller
        is_trial = pulled and not lease.pulled and _is_trial(ticket, decoder, now)
        stage = Stage.PREFILL if is_trial else Stage.DECODE
        after = self._begin(ticket, flow, decoder, blocks, pulled, stage, now)
        after.candidates, after.source = lease.candidates, prefiller if pulled else None
        return after

    def serve(self, now: float) -> list[Waiting]:
        """Returns those that have left their queue."""
        self.due = inf
        for queue, overload in list(self._busy.items()):
            overload.limits = self.limits
            if queue.stale:  # One is enough for a turn, since each costs as much as a decision.
                self._score(queue, next(iter(queue.stale)), now)
            overload.push_overdue(now)
            queue.reorder(now)
            self._dispatch(queue, queue.pushed_anywhere(now), now)
            if excess := overload.push_excess(now):
                self._dispatch(queue, excess, now)
            self._done += overload.refusals(now)
            queue.reorder(now)
            if queue.waiting:
                self.due = min(self.due, now if queue.stale else overload.due)
            else:
                del self._busy[queue]
        done, self._done, self.due = self._done, [], self.due if self._busy else inf
        return done

    def review(self) -> None:
        """Call this when the replicas that requests may use have changed, and then `serve`."""
        for queue in self._busy:
            before, queue.replicas, seen = queue.replicas, {}, None
            for one in queue.waiting:
                if (replicas := self._eligible_for(one)) is not seen:
                    queue.replicas |= dict.fromkeys(seen := replicas)
                if one.replica not in replicas:
                    queue.unrank(one)
                    queue.stale[one] = None
            if queue.replicas.keys() - before.keys():
                queue.stale |= queue.waiting

    def discount(self, seconds: float, now: float) -> None:
        """The caller was paused for so long. That is no wait for room, and no measure of it."""
        for queue in self._busy:
            self._busy[queue] = Overload(queue, self.limits, now)
            for one in queue.waiting:
                if one.queued_at < now - seconds:
                    one.queued_at += seconds
                    one.deadline += seconds

    def news(self, now: float) -> list[PeerMessage]:
        """For all peers. Call this soon after `untold` has an entry."""
        states: list[PeerMessage] = [queue.tell(now) for queue in self.untold]
        self.untold.clear()
        return states

    def greeting(self, now: float) -> list[PeerMessage]:
        """What runs and what waits here, for a peer that has just linked."""
        return [*self._router.running(now), *[queue.tell(now) for queue in self._busy]]

    def hear(self, peer: str, message: PeerMessage, now: float) -> None:
        if type(message) is QueueState:
            queue = self._queue(message.queue, now)
            queue.hear(peer, message, self._router.replicas, now)
            (self._busy_at_peers.add if queue.peers else self._busy_at_peers.discard)(queue)
        elif lease := self._router.hear(peer, message, now):
            if type(message) is Began:
                self._note_begin(lease, now)
            elif type(message) is Ended:
                self._note_end(lease, message.reply_bytes, now)

    def drop_peer(self, peer: str, now: float) -> None:
        for lease in self._router.drop_peer(peer, now):
            self._note_end(lease, 0, now)
        for queue in self._busy_at_peers:
            queue.drop_peer(peer)
        self._busy_at_peers = {queue for queue in self._busy_at_peers if queue.peers}

    def _queue(self, name: str, now: float) -> Queue:
        if name not in self.queues:
            self.queues[name] = Queue(name, self.untold, now)
        return self.queues[name]

    def _eligible_for(self, one: Waiting) -> Sequence[Replica]:
        return self._eligible(one.ticket, one.was_held)

    def _flow_of(self, ticket: Ticket, queue: Queue | None, now: float) -> Flow | None:
        if not (ticket.tenant or ticket.priority or (queue and queue.fairness)):
            return None
        flow = Flow(ticket.queue, ticket.tenant, int(ticket.priority), ticket.weight)
        (queue or self._queue(ticket.queue, now)).with_flows().note_demand(flow, now)
        return flow

    def _score(self, queue: Queue, one: Waiting, now: float) -> None:
        queue.stale.pop(one, None)
        if replicas := self._eligible_for(one):
            queue.replicas |= dict.fromkeys(replicas)
            paced, headroom = (
                is_paced(one.ticket),
                queue.headroom(one.priority, queue.replicas, now),
            )
            likely = shortlist(one.ticket, replicas, now)
            capacities = [Capacity(replica, paced, headroom, now) for replica in likely]
            Score(self._router, one, capacities, False, now).enter(queue)
        elif self._is_starting(one.ticket):
            queue.unrank(one)
            one.was_held, one.cause = True, Cause.START
        else:
            queue.remove(one)
            one.refused = Reason.NO_REPLICA
            self._done.append(one)

    def _dispatch(self, queue: Queue, pushed: tuple[int, float], now: float) -> None:
        if not queue.ranked:
            return
        cycle, sent = Cycle(queue, self._router, self._eligible_for, now), []
        for score in cycle.run(pushed):
            one, capacities = score.waiting, score.capacities
            weighing, chosen = score.weighing, score.chosen
            if not is_paced(one.ticket):
                capacities = [c for c, fits in zip(capacities, score.fits, strict=True) if fits]
                replicas = [capacity.replica for capacity in capacities]
                weighing = self._router.weigh(one.ticket.prompt, replicas, now)
                chosen = pick(one.ticket, weighing)
            one.lease = self._send(one.ticket, one.flow, weighing, chosen, now)
            capacities[chosen].read(now)
            sent.append(one)
        for one in sent:
            queue.remove(one)
            queue.newest_sent = max(queue.newest_sent, one.ticket.since)
        self._done += sent
        self.due = min(self.due, cycle.due)

    def _send(
        self, ticket: Ticket, flow: Flow | None, weighing: Weighing, chosen: int, now: float
    ) -> Lease:
        replica, blocks = weighing.replicas[chosen], weighing.cached_blocks[chosen]
        pulled, stage = 0, Stage.WHOLE
        if weighing.costs:
            pulled = blocks - weighing.own_blocks[chosen]
            if replica not in weighing.decoders or (pulled and _is_trial(ticket, replica, now)):
                stage = Stage.PREFILL
        lease = self._begin(ticket, flow, replica, blocks, pulled, stage, now)
        lease.candidates, lease.source = weighing.candidates, weighing.source if pulled else None
        return lease

    def _begin(
        self,
        ticket: Ticket,
        flow: Flow | None,
        replica: Replica,
        blocks: int,
        pulled: int,
        stage: Stage,
        now: float,
    ) -> Lease:
        is_timed = ticket.streamed or stage is Stage.PREFILL
        lease = self._router.begin(
            ticket.prompt, is_timed, replica, blocks, now, flow, pulled, stage
        )
        self._note_begin(lease, now)
        return lease

    def _note_begin(self, lease: Lease, now: float) -> None:
        for queue in self._busy:
            queue.rescore_after(lease)
        if flow := lease.flow:
            self._queue(flow.queue, now).count_begin(flow, lease, now)

    def _note_end(self, lease: Lease, reply_bytes: int, now: float) -> None:
        if flow := lease.flow:
            self.queues[flow.queue].count_end(flow, lease, reply_bytes, now)


def _is_trial(ticket: Ticket, replica: Replica, now: float) -> bool:
    """An answer that is not streamed cannot show how long its pull took. A prefill's token can."""
    return not ticket.streamed and bool(replica.shared and replica.shared.needs_measuring(now))
