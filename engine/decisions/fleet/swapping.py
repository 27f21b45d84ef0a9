"""Which replicas give way to those that lack room.

A model gives up only what it has above its `min`. An idle replica goes first. Then goes one of a
busy model that has several, and last a busy model's only one, once it has had its turn.
"""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from ..placing.cluster import NodeState, Part, booked, freed
from ..placing.demand import Demand
from ..placing.placement import place

IDLE_SECONDS = 3.0  # the least. A shorter pause lies between two requests of one client
_TURN_SECONDS = 15.0  # the least, unless requests cannot be held for so long
_STARTS_IN_A_TURN = 3  # so a card that busy models share serves three quarters of the time
_REPORT_SECONDS = 1.0  # load is seen no more finely than this


class Holder(Struct, frozen=True):
    """A replica that has room."""

    id: str
    parts: tuple[Part, ...]
    served_seconds: float | None = None  # None while it starts
    start_seconds: float = 0.0  # what it would cost to bring it back
    warmth: float = 0.0


class Usage(Struct, frozen=True):
    """A model that has more replicas than its `min`."""

    min: int
    holders: tuple[Holder, ...]
    idle_seconds: tuple[float, ...]  # since its load last needed a first replica, a second, ...


class Claim(Struct, frozen=True):
    """A replica that waits for room."""

    id: str
    demand: Demand
    ahead: int = 0  # replicas of its model that have room, or get it before this one
    min: int = 0
    since: float = 0.0
    is_pressing: bool = True  # placement has found no room, and there is load for it now
    is_broken: bool = False
    expects_node: bool = False  # so soon that no busy model need be disturbed

    @property
    def is_urgent(self) -> bool:
        """It may take from busy models. One that keeps failing would only disturb them."""
        return self.ahead < max(1, self.min) and not self.is_broken


class Swap(Struct, frozen=True):
    """Room that a claim will get. With no `parts`, it is yet to be said where."""

    parts: tuple[Part, ...] = ()
    giving_way: tuple[str, ...] = ()
    is_due: bool = False  # those may go now


class _Loss(enum.IntEnum):
    IDLE = 0
    ONE_OF_SEVERAL = 1
    THE_LAST = 2


class _Offer(Struct, frozen=True):
    holder: Holder
    loss: _Loss
    order: float  # among equal losses
    is_due: bool


def plan_swaps(
    claims: Sequence[Claim],
    models: Mapping[str, Usage],
    nodes: Sequence[NodeState],
    hold_seconds: float,
) -> dict[str, Swap]:
    """By claim, in the order of their rights. One that is missing cannot count on any room.

    `nodes`: as they will be once the replicas that are leaving have gone.
    `hold_seconds`: for how long gateways hold a request.
    """
    rounds = math.ceil(sum(c.is_urgent and c.is_pressing for c in claims) / max(1, len(models)))
    # A request waits through the turns before its own, and through their starts and drains.
    longest_turn = max(IDLE_SECONDS, hold_seconds / 4 / max(1, rounds))
    swaps, left, taken, unlucky = {}, list(nodes), set[str](), set[str]()
    for claim in sorted(claims, key=_right):
        swap = None
        if claim.is_pressing and claim.demand.model not in unlucky:
            swap = _swap(claim, _offers(claim, models, left, taken, longest_turn), left)
        if swap:
            swaps[claim.id] = swap
            taken.update(swap.giving_way)
            gone = (h for m in models.values() for h in m.holders if h.id in swap.giving_way)
            left = booked(freed(left, [part for h in gone for part in h.parts]), swap.parts)
            continue
        unlucky.add(claim.demand.model)
        if claim.is_urgent and _swap(claim, _offers(claim, models, nodes, set(), 0), nodes):
            swaps[claim.id] = Swap()
    return swaps


def _right(claim: Claim) -> tuple[bool, int, float]:
    """Each model's `min`, large replicas first. Then who has fewest, and has waited longest."""
    if claim.ahead < claim.min:
        return False, claim.ahead, -claim.demand.gpu * claim.demand.ranks
    return True, claim.ahead, claim.since


def _swap(claim: Claim, offers: Sequence[_Offer], nodes: Sequence[NodeState]) -> Swap | None:
    def room_without(some: Sequence[_Offer]) -> tuple[Part, ...]:
        after = freed(nodes, [part for offer in some for part in offer.holder.parts])
        return place([claim.demand], after).placed.get(0, ())

    if not room_without(offers):
        return None
    chosen = next(list(offers[:n]) for n in range(len(offers) + 1) if room_without(offers[:n]))
    for offer in chosen[-2::-1]:  # an idler replica may have freed nothing that is of use
        if room_without(fewer := [other for other in chosen if other is not offer]):
            chosen = fewer
    ids = tuple(offer.holder.id for offer in chosen)
    return Swap(room_without(chosen), ids, all(offer.is_due for offer in chosen))


def _offers(
    claim: Claim,
    models: Mapping[str, Usage],
    nodes: Sequence[NodeState],
    taken: set[str],
    longest_turn: float,
) -> list[_Offer]:
    """The replicas that could give way to it, those that should first."""
    suitable = {state.node.name: state for state in nodes if not claim.demand.objection(state)}

    def drawbacks(holder: Holder) -> tuple[bool, bool, float]:
        parts = [part for part in holder.parts if part.node in suitable]
        after = freed([suitable[part.node] for part in parts], parts)
        is_too_little = bool(place([claim.demand], after).left_out)
        return is_too_little, holder.served_seconds is not None, holder.warmth

    offers = []
    for name, usage in models.items():
        if name == claim.demand.model:
            continue
        staying = [holder for holder in usage.holders if holder.id not in taken]
        useful = [h for h in staying if any(part.node in suitable for part in h.parts)]
        counts = range(len(staying), usage.min, -1)
        for count, holder in zip(counts, sorted(useful, key=drawbacks), strict=False):
            offer = _offer(claim, holder, count, usage.idle_seconds[count - 1], longest_turn)
            # Only an urgent claim keeps room from others while it waits.
            if not (offer and (offer.is_due or claim.is_urgent)):
                break
            offers.append(offer)
    return sorted(offers, key=lambda offer: (offer.loss, offer.order))


def _offer(
    claim: Claim, holder: Holder, count: int, idle: float, longest_turn: float
) -> _Offer | None:
    """`count`: the replicas that its model has before this one goes."""
    if holder.served_seconds is None and count == 1:
        # Or clients that give up and come back would keep any model from ever loading.
        return _Offer(holder, _Loss.THE_LAST, math.inf, False) if claim.is_urgent else None
    turn = min(longest_turn, max(_TURN_SECONDS, _STARTS_IN_A_TURN * holder.start_seconds))
    turn_left = turn - (holder.served_seconds or 0.0)
    if claim.expects_node:
        must_yield = False
    elif claim.is_urgent:
        must_yield = count > 1 or turn_left <= 0
    else:  # until the numbers are even, so that it is never taken back for the same reason
        must_yield = count - 1 > claim.ahead and turn_left <= 0 and not claim.is_broken
    if idle > _REPORT_SECONDS:
        enough = max(IDLE_SECONDS, holder.start_seconds / 4) * (1 if claim.is_urgent else 3)
        return _Offer(holder, _Loss.IDLE, -idle, idle >= enough or must_yield)
    if count > 1:
        return _Offer(holder, _Loss.ONE_OF_SEVERAL, -count, must_yield)
    return _Offer(holder, _Loss.THE_LAST, turn_left, must_yield)


def rivals(extras: Mapping[Demand, int], nodes: Sequence[NodeState]) -> dict[str, list[str]]:
    """By model, those that it may have to take room from. Nothing, if there is room for all.

    `extras`: the replicas that each may have above its `min`. `nodes`: what every `min` has left.
    """
    able = {demand: extra for demand, extra in extras.items() if place([demand], nodes).placed}
    if not place(list(Counter(able).elements()), nodes).left_out:
        return {}
    users = defaultdict[tuple[str, str], set[str]](set)  # by node and resource
    for demand in able:
        for state in nodes:
            if not demand.objection(state) and (state.node.gpus or not demand.gpu):
                for resource, amount in (("GPU", demand.gpu), ("CPU", demand.cpus)):
                    users[state.node.name, resource] |= {demand.model} if amount else set()
    names = [demand.model for demand in able]
    together = {(a, b) for some in users.values() for a in some for b in some if a != b}
    return {name: [other for other in names if (name, other) in together] for name in names}
