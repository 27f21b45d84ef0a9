"""Why a replica does not fit: what it needs, what each node has, and a change that would do."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from .cluster import WHOLE, NodeState
from .demand import Demand
from .placement import Part, Placement, place

_NODES_NAMED = 6


def explain(
    demands: Sequence[Demand],
    nodes: Sequence[NodeState],
    placement: Placement,
    running: Sequence[tuple[Demand, Part]] = (),
) -> dict[str, str]:
    """By model, for those with a replica left out."""
    neighbours = [*running, *((demands[i], parts[0]) for i, parts in placement.placed.items())]
    reasons = {}
    for index in placement.left_out:
        demand = demands[index]
        if demand.model not in reasons:
            reasons[demand.model] = " ".join(
                [
                    _need(demand, demands, nodes),
                    _supply(demand, placement.after),
                    _cure(demand, demands, placement, neighbours),
                ]
            )
    return reasons


def _count(amount: float, thing: str) -> str:
    return f"{amount:g} {thing}{'s' if amount > 1 or amount == 0 else ''}"


def _need(demand: Demand, demands: Sequence[Demand], nodes: Sequence[NodeState]) -> str:
    usable = [state for state in nodes if not state.problem]
    wants = [_count(demand.gpu * demand.ranks / WHOLE, "GPU")] if demand.gpu else []
    if demand.accelerator:
        wants[0] += f" ({demand.accelerator})"
    if demand.cpus:
        wants.append(_count(demand.cpus / WHOLE, "CPU") + (" per node" if demand.ranks > 1 else ""))
    text = f"A replica of {demand.model} needs {' and '.join(wants) or 'a node that can run it'}."
    gpus = sum(state.node.gpus for state in usable)
    taken = gpus - sum(sum(state.free_cards) for state in usable) / WHOLE
    asked = taken + sum(d.gpu * d.ranks for d in demands) / WHOLE
    if demand.gpu and round(asked, 4) > gpus:
        return f"{text} In all, {_count(asked, 'GPU')} asked, and the cluster has {gpus}."
    if 0 < demand.gpu < WHOLE and any(sum(s.free_cards) > demand.gpu for s in usable):
        return f"{text} A share cannot span two cards."
    if demand.gpu and demand.ranks > 1:
        return f"{text} Each of its nodes must hold the same number of ranks, on the same vLLM."
    return text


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
        facts.append(f"{state.free_cards.count(WHOLE)} of {_count(node.gpus, 'GPU')} free")
    elif demand.gpu:
        left = " + ".join(f"{free / WHOLE:g}" for free in state.free_cards)
        facts.append(f"{left} left on its {_count(node.gpus, 'card')}")
    if demand.cpus:
        facts.append(f"{state.free_cpus / WHOLE:g} of {_count(node.cpus, 'CPU')} free")
    if demand.ranks > 1 and (version := state.engines.get(demand.model)):
        facts.append(f"vLLM {version}")
    return ", ".join(facts) + (f" ({state.note})" if state.note else "")


def _cure(
    demand: Demand,
    demands: Sequence[Demand],
    placement: Placement,
    neighbours: Sequence[tuple[Demand, Part]],
) -> str:
    """Changes to the file are offered only after they have been seen to fit."""
    waiting = sum(demands[i].model == demand.model for i in placement.left_out)
    for other, part in neighbours if waiting == 1 else ():
        if share := _share_to_yield(other, part, demand, placement.after):
            return f"To make it fit, lower `gpu` to {share / WHOLE:g} for {other.model}."
    for change, changed in _changes(demand, placement.after):
        if not place([changed] * waiting, placement.after).left_out:
            return f"To make it fit, {change} for {demand.model}."
    if all(demand.objection(state) for state in placement.after):
        return "To make it fit, mend one of these nodes, or add one that suits it."
    if any(state.hosts.get(demand.model) for state in placement.after):
        return f"To make it fit, lower `replicas` by {waiting} for {demand.model}, or add a node."
    per_node = demand.shapes(WHOLE)[0]
    gpus = [_count(math.ceil(demand.gpu * per_node / WHOLE), "GPU")] if demand.gpu else []
    like = next(state for state in placement.after if not demand.objection(state))
    for size in range(1, per_node) if demand.gpu else ():
        node = replace(like.node, name="", gpus=size, cpus=1e5)
        extra = replace(NodeState.empty(node), engines=like.engines)
        if not place([demand], [*placement.after, extra]).left_out:
            gpus = [_count(size, "GPU")]
            break
    cpus = [_count(demand.cpus / WHOLE, "CPU")] if demand.cpus else []
    return f"To make it fit, add a node with {' and '.join(gpus + cpus)}, or free as much."


def _changes(demand: Demand, nodes: Sequence[NodeState]) -> Iterator[tuple[str, Demand]]:
    usable = [state for state in nodes if not state.problem]
    for cpus in sorted({s.free_cpus // WHOLE for s in usable}, reverse=True)[:3]:
        if 0 < cpus * WHOLE < demand.cpus:
            yield f"lower `cpus` to {cpus}", replace(demand, cpus=cpus * WHOLE)
    largest = max((free for state in usable for free in state.free_cards), default=0)
    if demand.ranks == 1 and 100 <= largest < demand.gpu:
        yield f"lower `gpu` to {largest / WHOLE:g}", replace(demand, gpu=largest)
    if demand.accelerator:
        yield "drop `accelerator`", replace(demand, accelerator=None)
    memory = max((state.node.gpu_memory_gib or 0 for state in usable), default=0)
    if demand.gpu and memory:
        # A fifth more than the weights, so that there is room for a cache.
        cards = 1.2 * demand.weights_gib / (memory * demand.usable)
        if demand.ranks == 1 and demand.gpu < cards * WHOLE <= WHOLE:
            share = math.ceil(cards * 20) * WHOLE // 20
            yield f"raise `gpu` to {share / WHOLE:g}", replace(demand, gpu=share)
        elif cards > demand.ranks:
            stages = math.ceil(cards / demand.tensor_parallel)
            change = f"set `gpu: 1` and `pipeline_parallel: {stages}`"
            yield change, replace(demand, gpu=WHOLE, pipeline_parallel=stages)


def _share_to_yield(other: Demand, part: Part, demand: Demand, nodes: Sequence[NodeState]) -> int:
    """The share to which a larger neighbour could be lowered, so that both fit on its card."""
    if not 0 < demand.gpu < other.gpu < WHOLE or not part.cards:
        return 0
    state = next(state for state in nodes if state.node.name == part.node)
    share = other.gpu + state.free_cards[part.cards[0]] - demand.gpu
    fits = not demand.objection(state) and state.free_cpus >= demand.cpus
    still_fits = 100 <= share < other.gpu and not replace(other, gpu=share).objection(state)
    return share if fits and still_fits else 0
