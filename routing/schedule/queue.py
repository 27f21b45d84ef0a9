"""The order of the requests that wait for one model: ours, and the first of each peer's.

A request's rank is the time at which it counts as having arrived. Every gateway sorts by priority
and then by rank, so all agree on who is next without asking each other.
"""

import heapq
from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from math import inf
from operator import attrgetter

from msgspec import Struct

from ..balance.replica import Lease, Replica
from ..protocol.peer_messages import Flow, QueueState, WaitingRequest
from .fairness import Fairness, Headroom
from .ticket import Cause, Priority, Reason, Ticket

LONG_AGO = -1e6  # Added to a rank, it puts a request before all others of its priority.
# Where requests go as fast as places come free, strict order would cost a message's delay each.
PEER_SECONDS = 0.1
_TOLD_REQUESTS, _TOLD_FLOWS = 16, 48
# Sorting by tenants' leads costs a look at each, so among many it waits for a few changes.
_FLOWS_PER_CHANGE = 16

by_rank = attrgetter("priority", "rank")


class Entry(Struct, kw_only=True, eq=False):
    """What all gateways know of a waiting request. Sizes are in bytes of prompt."""

    priority: int = Priority.NORMAL
    flow: Flow | None = None  # It is None until some request names a tenant or a priority.
    rank: float = inf
    replica: Replica | None = None  # Its home: where it would go, as things last stood.
    work: int = 0  # The prefill that it needs at home.
    need: int = 0  # The KV cache that it takes at home.
    need_elsewhere: int = 0
    stay: float = inf  # How much more prefill it accepts ahead of it at home than elsewhere.
    lets_pass: float = inf  # While it does not fit at home, the largest need that may overtake it.


class Waiting(Entry):
    """The scheduler's record of one of this gateway's requests. Others only read it."""

    ticket: Ticket
    queued_at: float
    deadline: float
    was_held: bool  # It has waited for its model to start.
    cause: Cause | None = None
    own_rank: float = inf
    delay: float = 0.0  # For its tenant's lead. This and `own_rank` add up to its rank.
    home_since: float = 0.0
    is_overdue: bool = False
    blocked_since: float = inf  # Since then it has been its turn at a replica with no room for it.
    shortlist: Sequence[Replica] = ()  # Its cheapest replicas, when it was last scored.
    next_block: int | None = None  # The first block of its prompt that no replica holds.
    # When it leaves the queue, it has a lease or a reason for being refused.
    lease: Lease | None = None
    refused: Reason | None = None
    retry_after: float = 0.0


class _PeerQueue(Struct):
    entries: list[Entry]
    requests: int
    need: int


class Queue:
    def __init__(self, name: str, untold: dict["Queue", None], now: float) -> None:
        """It enters itself in `untold` whenever it has news for the peers."""
        self.name = name
        self.waiting: dict[Waiting, None] = {}  # In the order of arrival.
        self.ranked: list[Waiting] = []  # Those that have a home.
        self.need = 0  # The sum over `ranked`.
        self.stale: dict[Waiting, None] = {}  # These are to be scored again.
        self.replicas: dict[Replica, None] = {}  # All that any of ours may use.
        self.peers: dict[str, _PeerQueue] = {}
        self.left_to_peers: dict[Replica, float] = {}  # Since when each has stood free for them.
        self.pushed = now + LONG_AGO / 2  # Requests up to this rank wait for nothing but room.
        self.newest_sent = now + LONG_AGO  # When the youngest request to have left it came.
        # The peers' two are kept apart. If we passed them on, they would grow with each delay.
        self._peers_pushed, self._peers_newest_sent = self.pushed, self.newest_sent
        self.fairness: Fairness | None = None
        self._untold = untold
        self._delays: dict[Flow, float] = {}  # Of the flows that wait.
        self._changes = 0  # Since the last `reorder`.
        self._by_next_block: dict[int, dict[Waiting, None]] = {}

    def in_order(self) -> Iterable[Entry]:
        if not self.peers:
            return self.ranked
        return heapq.merge(self.ranked, sorted(self._theirs(), key=by_rank), key=by_rank)

    def pushed_anywhere(self, now: float) -> tuple[int, float]:
        """The priority and rank up to which requests are sent on to wait in an engine.

        Where flows compete, none is: one's overdue requests would get in the others' way.
        """
        if self.is_contested(now) or not self.ranked:
            return Priority.HIGH, -inf
        return self.ranked[0].priority, max(self.pushed, self._peers_pushed)

    def is_contested(self, now: float) -> bool:
        return self.fairness is not None and now < self.fairness.contested_until

    def headroom(self, priority: int, replicas: Iterable[Replica], now: float) -> Headroom | None:
        if self.fairness and now < self.fairness.contested_until:
            return self.fairness.headroom(priority, replicas, now)
        return None

    def was_overtaken(self, one: Waiting) -> bool:
        return max(self.newest_sent, self._peers_newest_sent) > one.ticket.since

    def at_peers(self) -> tuple[int, int]:
        """The requests that wait there, and the KV cache that they need."""
        peers = self.peers.values()
        return sum(peer.requests for peer in peers), sum(peer.need for peer in peers)

    def rank(self, one: Waiting) -> None:
        """Its entry must not change until it is unranked."""
        one.delay = self._delays.get(one.flow, 0.0) if one.flow else 0.0
        one.rank = one.own_rank + one.delay
        insort(self.ranked, one, key=by_rank)
        self.need += one.need
        self._changes, self._untold[self] = self._changes + 1, None
        if one.next_block is not None:
            self._by_next_block.setdefault(one.next_block, {})[one] = None

    def unrank(self, one: Waiting) -> Replica | None:
        """Returns the home that it had."""
        replica, one.replica = one.replica, None
        if replica:
            self.ranked.remove(one)
            self.need -= one.need
            self._changes, self._untold[self] = self._changes + 1, None
        if (block := one.next_block) is not None and (alike := self._by_next_block.get(block)):
            alike.pop(one, None)
            if not alike:
                del self._by_next_block[block]
        return replica

    def remove(self, one: Waiting) -> None:
        self.unrank(one)
        self.stale.pop(one, None)
        del self.waiting[one]
        if not self.waiting:
            self.replicas.clear()

    def reorder(self, now: float) -> None:
        """Sorts again by the tenants' leads, if those or the tenants that wait have changed."""
        if not self.fairness or self._changes <= len(self._delays) // _FLOWS_PER_CHANGE:
            return
        firsts: dict[Flow, float] = {}
        for entry in chain(self.ranked, self._theirs()):
            rank = entry.rank if entry.rank > now + LONG_AGO / 2 else now
            if (flow := entry.flow) and rank < firsts.get(flow, inf):
                firsts[flow] = rank
        delays = self.fairness.set_waiting(firsts, now)
        if delays != self._delays and self.ranked:
            for one in self.ranked:
                one.delay = delays.get(one.flow, 0.0) if one.flow else 0.0
                one.rank = one.own_rank + one.delay
            self.ranked.sort(key=by_rank)
            self._untold[self] = None
        self._delays, self._changes = delays, 0

    def with_flows(self) -> Fairness:
        self.fairness = self.fairness or Fairness()
        return self.fairness

    def count_begin(self, flow: Flow, lease: Lease, now: float) -> None:
        self._changes += 1
        self.with_flows().begin(flow, lease, now)

    def count_end(self, flow: Flow, lease: Lease, reply_bytes: int, now: float) -> None:
        self._changes += 1
        self.with_flows().end(flow, lease, reply_bytes, now)

    def rescore_after(self, lease: Lease) -> None:
        """A request that is sent makes others cheaper, such as its conversation's next turn."""
        if self._by_next_block and lease.replica in self.replicas:
            for block in self._by_next_block.keys() & lease.hashes[lease.cached :]:
                self.stale |= self._by_next_block.pop(block)

    def tell(self, now: float) -> QueueState:
        first = [
            WaitingRequest(
                one.replica.url,
                one.rank - now,
                one.work,
                one.need,
                one.need_elsewhere,
                one.stay,
                one.lets_pass,
                one.flow,
                one.delay,
            )
            for one in self._to_tell()
            if one.replica
        ]
        times = self.pushed - now, self.newest_sent - now
        return QueueState(self.name, first, len(self.ranked), self.need, *times)

    def hear(
        self, peer: str, told: QueueState, replicas: Mapping[str, Replica], now: float
    ) -> None:
        entries, delays = [], {}
        for request in told.first:
            if replica := replicas.get(request.replica):
                entries.append(entry := Entry(replica=replica, work=request.work))
                entry.rank = now + request.rank + (0 if replica.is_paced else PEER_SECONDS)
                entry.need, entry.need_elsewhere = request.need, request.need_elsewhere
                entry.stay, entry.lets_pass = request.stay, request.lets_pass
                if flow := request.flow:
                    entry.priority, entry.flow, delays[flow] = flow.priority, flow, request.delay
        for flow, delay in delays.items():
            self.with_flows().hear(flow, delay)
        self.drop_peer(peer)
        if entries:
            self.peers[peer] = _PeerQueue(entries, told.requests, told.need)
        self._peers_pushed = max(self._peers_pushed, now + min(told.pushed, 0))
        self._peers_newest_sent = max(self._peers_newest_sent, now + told.newest_sent)
        self.reorder(now)

    def drop_peer(self, peer: str) -> None:
        self.peers.pop(peer, None)
        self._changes += 1

    def _theirs(self) -> list[Entry]:
        return [entry for peer in self.peers.values() for entry in peer.entries]

    def _to_tell(self) -> list[Waiting]:
        """The first requests, and each further flow's first, or a peer would take it for idle."""
        told = self.ranked[:_TOLD_REQUESTS]
        flows = {one.flow for one in told}
        most = min(len(self._delays), len(flows) + _TOLD_FLOWS)
        for one in islice(self.ranked, _TOLD_REQUESTS, None):
            if len(flows) >= most:
                break
            if one.flow not in flows:
                flows.add(one.flow)
                told.append(one)
        return told
