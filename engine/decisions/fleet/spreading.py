"""Whether moving a replica would spread a model over more nodes."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..placing.cluster import NodeState, Part
from ..placing.demand import Demand
from ..placing.placement import place


def find_move(
    demand: Demand,
    replicas: Sequence[Sequence[Part]],
    nodes: Sequence[NodeState],
    asleep: Sequence[Demand] = (),
) -> tuple[int, tuple[Part, ...]] | None:
    """Which of a model's replicas should move, and the spare room that it would move to.

    Of those that are equally crowded, the first. Each move leaves fewer of the replicas sharing a
    node, so moving comes to an end.
    """
    counts = Counter(part.node for parts in replicas for part in parts)
    neighbours = [sum(counts[part.node] - 1 for part in parts) for parts in replicas]
    if not any(neighbours):
        return None
    index = neighbours.index(max(neighbours))
    own = {part.node for part in replicas[index]}
    new = place([replace(demand, avoid=demand.avoid | own)], nodes, asleep).placed.get(0, ())
    # Spread over more nodes than before, a replica would be slower.
    if not 0 < len(new) <= len(own) or any(part.node in demand.avoid for part in new):
        return None
    after = sum(counts[part.node] - (part.node in own) for part in new)
    return (index, new) if after < neighbours[index] else None
