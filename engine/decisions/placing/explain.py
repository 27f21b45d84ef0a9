"""Why a replica does not fit: what it needs, what each node has, and a change that would do."""

from collections.abc import Sequence

from .cluster import WHOLE, NodeState, Part
from .demand import Demand
from .fixes import count, fixes
from .placement import Placement

_NODES_NAMED = 6


def explain(
    demands: Sequence[Demand],
    nodes: Sequence[NodeState],
    placement: Placement,
    running: Sequence[tuple[Demand, Part]] = (),
) -> dict[str, str]:
    """By model, for those with a replica left out."""
    waiting = [demands[index] for index in placement.left_out]
    if not waiting:
        return {}
    placed = [(demands[i], part) for i, parts in placement.placed.items() for part in parts]
    found = fixes(waiting, [*running, *placed], placement.after)
    first = {demand.model: demand for demand in reversed(waiting)}
    return {
        model: f"{_need(first[model])}{_obstacle(first[model], demands, nodes, placement.after)} "
        f"{_supply(first[model], placement.after)} To make it fit, {fix}."
        for model, fix in found.items()
    }


def _need(demand: Demand) -> str:
    wants = [count(demand.gpu * demand.ranks / WHOLE, "GPU")] if demand.gpu else []
    if demand.accelerator:
        wants[0] += f" ({demand.accelerator})"
    if demand.cpus:
        per = " per data-parallel rank" if demand.data_parallel > 1 else " per node"
        wants.append(count(demand.cpus / WHOLE, "CPU") + per * (demand.ranks > 1))
    if demand.host_cache_gib:
        wants.append(f"{demand.host_cache_gib * demand.ranks:.4g} GiB of /dev/shm")
    return f"A replica of {demand.model} needs {' and '.join(wants) or 'a node that can run it'}."


def _obstacle(
    demand: Demand,
    demands: Sequence[Demand],
    before: Sequence[NodeState],
    after: Sequence[NodeState],
) -> str:
    """What the list of nodes does not show."""
    usable = [state for state in before if not state.problem]
    gpus = sum(state.node.gpus for state in usable)
    taken = gpus - sum(sum(state.free_cards) for state in usable) / WHOLE
    asked = taken + sum(d.gpu * d.ranks for d in demands) / WHOLE
    if demand.gpu and round(asked, 4) > gpus:
        return f" In all, {count(asked, 'GPU')} asked, and the cluster has {gpus}."
    suitable = [s for s in after if s.free_cpus >= demand.cpus and not demand.objection(s)]
    cards = [free for state in suitable for free in state.free_cards]
    if 0 < demand.gpu <= sum(cards) and demand.ranks == 1:
        return " A share cannot span two cards." if demand.gpu < WHOLE else ""
    if demand.gpu and cards.count(WHOLE) >= demand.ranks:
        return " Each of its nodes must hold the same number of ranks, on the same vLLM."
    return ""


def _supply(demand: Demand, nodes: Sequence[NodeState]) -> str:
    # What is wrong with a node says more than that another is full.
    ranked = sorted(nodes, key=lambda s: (not (s.problem or s.note), -sum(s.free_cards)))
    lines = [f"{state.node.name}: {_has(demand, state)}" for state in ranked[:_NODES_NAMED]]
    if len(nodes) > _NODES_NAMED:
        lines.append(f"and {len(nodes) - _NODES_NAMED} more")
    return f"Nodes: {'; '.join(lines) or 'none'}."


def _has(demand: Demand, state: NodeState) -> str:
    if why := demand.objection(state):
        return why.rstrip(".")
    node, facts = state.node, []
    if demand.gpu and not node.gpus:
        facts.append("reports no GPU")
    elif demand.gpu >= WHOLE:
        facts.append(f"{state.free_cards.count(WHOLE)} of {count(node.gpus, 'GPU')} free")
    elif demand.gpu:
        left = " + ".join(f"{free / WHOLE:g}" for free in state.free_cards)
        facts.append(f"{left} left on its {count(node.gpus, 'card')}")
    if demand.cpus:
        facts.append(f"{state.free_cpus / WHOLE:g} of {count(node.cpus, 'CPU')} free")
    if demand.host_cache_gib and node.shared_memory_gib is not None:
        facts.append(
            f"{state.free_shared_gib:.1f} of {node.shared_memory_gib:.1f} GiB of /dev/shm free"
        )
    if demand.ranks > 1 and (version := state.engines.get(demand.model)):
        facts.append(f"vLLM {version}")
    return ", ".join(facts) + (f" ({state.note})" if state.note else "")
