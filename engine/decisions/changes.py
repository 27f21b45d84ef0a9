"""What putting a file in force would do to the replicas that run."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ..config.spec import ModelSpec
from .cluster import NodeState, freed
from .demand import Demand
from .placement import Part, place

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
    found = [
        _change(spec, demand, [one for one in running if one[0].name == spec.name], nodes)
        for spec, demand in wanted
    ]
    for name in {spec.name for spec, _ in running} - {spec.name for spec, _ in wanted}:
        found.append(Change(name, "stop", 0, False, "stops, once its requests have finished."))
    return found


def _change(spec: ModelSpec, demand: Demand, own: list[Running], nodes: list[NodeState]) -> Change:
    count = max(spec.scaling.min, min(spec.scaling.max, len(own)))
    stale = [parts for old, parts in own if not old.runs_like(spec)]
    if not stale and count == len(own):
        return Change(spec.name, "none", 0, False, "stays as it is.")
    if not stale:
        text = f"goes from {len(own)} to {count} replicas. None restarts."
        return Change(spec.name, "scale" if own else "start", 0, False, text)
    keys = dict.fromkeys(key for old, _ in own for key in spec.differences(old))
    text = f"rolls {len(stale)} of its replicas, one at a time, for {', '.join(keys)}. "
    for stopped in range(len(stale) + 1):
        if not place(
            [demand], freed(nodes, [p for parts in stale[:stopped] for p in parts])
        ).left_out:
            break
    else:
        text = "stays as it is: its new version would not fit, even in place of the old one."
        return Change(spec.name, "none", 0, False, text)
    waits = stopped == len(own)
    if not stopped:
        text += "Each new one starts before an old one stops, so no client waits."
    elif waits:
        text += "There is no spare room, so clients wait while the first new one loads."
    else:
        text += "There is no spare room, so fewer replicas serve meanwhile. No client waits."
    return Change(spec.name, "roll", len(stale), waits, text)
