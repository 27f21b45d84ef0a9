"""Which replicas of one model to start and which to retire, next.

Scaling, a changed model, a drained node, an outlier and a crowded node are one problem: replicas
that should go, and a number that should serve.
"""

from collections.abc import Sequence

from msgspec import Struct

from ..placing.cluster import NodeState, Part, freed
from ..placing.demand import Demand
from ..placing.placement import place


class Member(Struct, frozen=True):
    id: str
    is_serving: bool = False
    is_stale: bool = False  # it runs another version than the one wanted
    can_recover: bool = False  # it has served, and nothing is known to keep it from serving again
    is_drained: bool = False  # a node of it is
    is_outlier: bool = False  # and has been for so long that it is to be replaced
    is_moving: bool = False  # to spread the model, which is worth no loss of a replica
    must_go: bool = False  # a node of it is about to leave
    is_leaving: bool = False
    lacks_room: bool = False
    frees_room: bool = False  # without it, one that lacks room would have some
    warmth: float = 0.0

    @property
    def is_displaced(self) -> bool:
        return self.is_drained or self.is_outlier

    @property
    def is_old(self) -> bool:
        return self.is_stale or self.is_displaced or self.is_moving


class Step(Struct, frozen=True):
    start: int = 0
    retire: tuple[str, ...] = ()


def decide(count: int, members: Sequence[Member]) -> Step:
    """New before old, and one at a time. Without room, old before new."""
    staying = [m for m in members if not m.is_leaving]
    # The first to go come first.
    staying.sort(key=lambda m: (m.is_serving, not m.lacks_room, not m.is_displaced, m.warmth))
    # Until the new version has shown that it works, the old one is all that the model has.
    is_proven = any(m.is_serving and not m.is_stale for m in staying)
    spared = [m for m in staying if m.can_recover and not (is_proven or m.is_drained)]
    idle = [m for m in staying if m.is_old and not m.is_serving and m not in spared]
    retire = [m for m in staying if m.must_go or m in idle]
    old = [m for m in staying if m.is_old and m not in retire]
    fresh = [m for m in staying if not m.is_old and m not in retire]

    def drop(group: list[Member], number: int) -> None:
        retire.extend(group[: max(0, number)])
        del group[: max(0, number)]

    drop(fresh, len(fresh) - count)
    drop(old, len(old) + sum(m.is_serving for m in fresh) - count)
    pending = [m for m in fresh if not m.is_serving]
    start = max(0, count - len(fresh) - len(old))
    is_calm = not (start or retire or any(m.is_leaving for m in members))
    if old and is_calm and not pending:
        start = 1
    elif old and is_calm and all(m.lacks_room for m in pending):
        # One that has nowhere to go is given up, but never a model's last.
        others_serve = sum(m.is_serving for m in staying) > 1
        retire += [m for m in old if m.frees_room or (m.is_displaced and others_serve)][:1]
    return Step(start, tuple(m.id for m in retire))


def make_room(
    demand: Demand,
    nodes: Sequence[NodeState],
    old: Sequence[Sequence[Part]],
    asleep: Sequence[Demand] = (),
) -> tuple[Sequence[int], tuple[Part, ...]]:
    """Which of the `old` replicas must stop for a new one, and where it goes then. Or nothing."""
    alone = [[index] for index in range(len(old))]
    for group in (*alone, *(range(count) for count in range(2, len(old) + 1))):
        after = freed(nodes, [part for index in group for part in old[index]])
        if parts := place([demand], after, asleep).placed.get(0):
            return group, parts
    return (), ()
