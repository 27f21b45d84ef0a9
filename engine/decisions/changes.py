"""What putting a file in force would do to the replicas that run."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ..config.spec import ModelSpec
from .fleet.rollout import make_room
from .placing.cluster import NodeState, Part, freed
from .placing.demand import Demand
from .placing.placement import place

Running = tuple[ModelSpec, Sequence[Part]]


class Change(Struct, frozen=True):
    model: str
    action: Literal["none", "start", "scale", "roll", "stop"]
    restarts: int
    clients_wait: bool
    text: str


def changes(
    wanted: Sequence[tuple[ModelSpec, Demand]], running: Sequence[Running], nodes: list[NodeState]
) -> list[Change]:
    """`nodes`: with what is free on them now."""
    own = {spec.name: [one for one in running if one[0].name == spec.name] for spec, _ in wanted}
    removed = [one for one in running if one[0].name not in own]
    later, found = freed(nodes, _parts(removed)), dict[str, Change]()
    # One model's change may free the room that another's needs.
    for _ in wanted:
        for spec, demand in (pair for pair in wanted if pair[0].name not in found):
            its = own[spec.name]
            if change := _change(spec, demand, its, nodes) or _change(spec, demand, its, later):
                found[spec.name] = change
                if change.action != "none":
                    later = place([demand] * _count(spec, its), freed(later, _parts(its))).after
    unfit = "stays as it is: its new version would not fit, even in place of the old one."
    stops = "stops, once its requests have finished."
    return [
        *(found.get(name) or Change(name, "none", 0, False, unfit) for name in own),
        *(Change(name, "stop", 0, False, stops) for name in sorted({s.name for s, _ in removed})),
    ]


def _parts(running: Sequence[Running]) -> list[Part]:
    return [part for _, parts in running for part in parts]


def _count(spec: ModelSpec, own: list[Running]) -> int:
    return max(spec.scaling.min, min(spec.scaling.max, len(own)))


def _change(
    spec: ModelSpec, demand: Demand, own: list[Running], nodes: list[NodeState]
) -> Change | None:
    """None if the new version would not fit."""
    count = _count(spec, own)
    stale = [one for one in own if not one[0].runs_like(spec)]
    if not stale and count == len(own):
        return Change(spec.name, "none", 0, False, "stays as it is.")
    if not stale:
        text = f"goes from {len(own)} to {count} replicas. None restarts."
        return Change(spec.name, "scale" if own else "start", 0, False, text)
    keys = dict.fromkeys(key for old, _ in own for key in old.differences(spec))
    text = f"rolls {len(stale)} of its replicas, one at a time, for {', '.join(keys)}. "
    stopped = 0
    if place([demand], nodes).left_out:
        stopped = len(make_room(demand, nodes, [parts for _, parts in stale])[0])
        if not stopped:
            return None
    waits = stopped == len(own)
    if not stopped:
        text += "Each new one starts before an old one stops, so no client waits."
    elif waits:
        text += "There is no spare room, so clients wait while the first new one loads."
    else:
        text += "There is no spare room, so fewer replicas serve meanwhile. No client waits."
    return Change(spec.name, "roll", len(stale), waits, text)
