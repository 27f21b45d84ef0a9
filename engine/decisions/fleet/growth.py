"""What to ask of Ray's autoscaler for the replicas that find no room.

Each replica is a request of its own, which the autoscaler meets whole or not at all. Ray only adds
up resources, so a request also rules out the nodes and the groups that placement would refuse.
"""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..placing.cards import take
from ..placing.cluster import Bundle, Node, NodeState, bundle, units
from ..placing.demand import Demand, is_kind
from ..placing.placement import place

# A bundle cannot say "not in this group". So the chart gives this resource to every other group.
_NOT_IN_GROUP = "warmgate-not:{}"
_A_LITTLE = 0.001


class Group(Struct, frozen=True):
    """Workers that are alike, as the chart describes them."""

    name: str
    max: int
    cpus: float
    gpus: int = 0
    accelerator: str | None = None

    def pod(self) -> NodeState:
        return NodeState.empty(Node(self.name, self.cpus, self.gpus, accelerator=self.accelerator))


class Request(Struct, frozen=True):
    bundles: tuple[Bundle, ...]
    not_on: tuple[str, ...]  # nodes


class Limit(enum.Enum):
    GROUPS_FULL = enum.auto()
    NO_GROUP_SUITS = enum.auto()


class NoGrowth(Struct, frozen=True):
    limit: Limit
    groups: str  # in words


def requests_for(demands: Sequence[Demand], nodes: Sequence[NodeState]) -> list[Request]:
    """Where nothing is known of the nodes that could be added."""
    requests = []
    for demand in demands:
        bundles = demand.bundles([state for state in nodes if not demand.objection(state)] or nodes)
        requests.append(_request(demand, bundles, nodes))
    return requests


def requests_in_groups(
    demands: Sequence[Demand],
    nodes: Sequence[NodeState],
    groups: Sequence[Group],
    sizes: Mapping[str, int],
    seen: Mapping[str, NodeState],
) -> list[Request | NoGrowth]:
    """`sizes`: each group's pods now. `seen`: an empty pod of each group that has had one."""
    pods = _pods(demands, nodes, groups, seen)
    most = sum(demand.ranks for demand in demands)
    room = {group.name: min(most, group.max - sizes.get(group.name, 0)) for group in groups}
    placed = place(demands, [*nodes, *_copies(pods, room)]).placed
    answers: list[Request | NoGrowth] = []
    for index, demand in enumerate(demands):
        if index not in placed:
            answers.append(_why_not(demand, groups, pods))
            continue
        unfit = (name for name, pod in pods.items() if demand.objection(pod))
        elsewhere = {_NOT_IN_GROUP.format(name): _A_LITTLE for name in unfit}
        bundles = [bundle(part.cpus, part.gpus) for part in placed[index]]
        answers.append(_request(demand, bundles, nodes, elsewhere))
    return answers


def _pods(
    demands: Sequence[Demand],
    nodes: Sequence[NodeState],
    groups: Sequence[Group],
    seen: Mapping[str, NodeState],
) -> dict[str, NodeState]:
    """A new pod of each group. Cards of no stated kind may be of any that no group states."""
    pods = {group.name: seen.get(group.name) or group.pod() for group in groups}
    stated = [pod.node.accelerator for pod in pods.values()]
    wanted = sorted({demand.accelerator for demand in demands if demand.accelerator})
    guess = " ".join(kind for kind in wanted if not any(is_kind(one, kind) for one in stated))
    # All pods have one image, and so one vLLM.
    engines = {model: version for state in nodes for model, version in state.engines.items()}
    for name, pod in pods.items():
        kind = pod.node.accelerator or (None if name in seen else guess or None)
        pods[name] = replace(pod, node=replace(pod.node, accelerator=kind), engines=engines)
    return pods


def _copies(pods: Mapping[str, NodeState], counts: Mapping[str, int]) -> list[NodeState]:
    names = enumerate(Counter(counts).elements())
    return [replace(pods[name], node=replace(pods[name].node, name=f"+{n}")) for n, name in names]


def _request(
    demand: Demand,
    bundles: Sequence[Bundle],
    nodes: Sequence[NodeState],
    more: Bundle | None = None,
) -> Request:
    cpus, gpus = units(bundles[0].get("CPU", 0)), units(bundles[0].get("GPU", 0))

    def holds_a_part(state: NodeState) -> bool:
        has_gpus = not gpus or take(state.free_cards, gpus) is not None
        return has_gpus and state.free_cpus >= cpus and not demand.objection(state)

    not_on = (state.node.name for state in nodes if len(bundles) == 1 or not holds_a_part(state))
    # A model that reserves nothing still needs a node with CPUs.
    full = ((one or {"CPU": _A_LITTLE}) | (more or {}) for one in bundles)
    return Request(tuple(full), tuple(not_on))


def _why_not(demand: Demand, groups: Sequence[Group], pods: Mapping[str, NodeState]) -> NoGrowth:
    full, unfit = [], []
    for group in groups:
        pod = pods[group.name]
        if place([demand], _copies(pods, {group.name: demand.ranks})).placed:
            full.append(f"{group.name} has {group.max}")
        else:
            size = f"a pod has {pod.node.gpus} GPU and {pod.node.cpus:g} CPU"
            unfit.append(f"{group.name}: {(demand.objection(pod) or size).rstrip('.')}")
    if full:
        return NoGrowth(Limit.GROUPS_FULL, ", ".join(full))
    return NoGrowth(Limit.NO_GROUP_SUITS, "; ".join(unfit))
