"""What `warmgate plan` shows: the controller's own placement, before anything starts."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import asdict

from ..config.spec import ModelSpec
from .changes import Change
from .fleet.swapping import rivals
from .models.data_parallel import as_run
from .models.facts import Inspection, parallelism_problem
from .placing.cluster import Node, NodeState, Part
from .placing.demand import Demand, demand_of
from .placing.explain import explain
from .placing.placement import place

_MOST_EXTRAS = 100  # of one model that are tried, however high its `max`

# For each part of a replica, given the nodes by name.
Commands = Callable[
    [ModelSpec, Inspection, Sequence[Part], Mapping[str, NodeState]], list[list[str]]
]


class PlannedPart(Part, frozen=True):
    command: tuple[str, ...] = ()


class PlannedReplica(Struct):
    model: str
    parts: tuple[PlannedPart, ...]


class Plan(Struct):
    fits: bool
    problems: list[str]
    replicas: list[PlannedReplica]
    notes: list[str]
    changes: list[Change] = []  # to what runs on a live cluster


def make_plan(
    specs: Sequence[ModelSpec],
    inspections: Mapping[str, Inspection],
    nodes: Sequence[NodeState],
    commands: Commands,
    *,
    is_live: bool,
) -> Plan:
    """A cluster that is only described may have folders and tokens that this machine lacks."""
    problems, notes, demands, asleep, extras = [], [], [], [], {}
    running = {spec.name: as_run(spec, inspections[spec.name].facts) for spec in specs}
    for written in specs:
        spec, found = running[written.name], inspections[written.name]
        notes += _about_data_parallel(written, spec, found)
        why = parallelism_problem(spec, found.facts)
        if found.problem and (is_live or found.is_certain):
            why = found.problem
        elif found.problem:
            notes.append(f"The size and shape of {spec.name} were not checked: {found.problem}")
        if why:
            problems.append(f"{spec.name} cannot be loaded: {why}")
            continue
        demand = demand_of(spec, found.facts, nodes)
        demands += [demand] * spec.scaling.min
        if extra := spec.scaling.max - spec.scaling.min:
            extras[demand] = min(extra, _MOST_EXTRAS)
        if not spec.scaling.min:
            asleep.append(demand)
            problems += explain([demand], nodes, place([demand], nodes)).values()
    placement = place(demands, nodes, asleep)
    problems += explain(demands, nodes, placement).values()
    notes += _swapping(extras, asleep, placement.after)
    replicas, by_name = [], {state.node.name: state for state in nodes}
    for index, parts in sorted(placement.placed.items()):
        name = demands[index].model
        pairs = zip(parts, commands(running[name], inspections[name], parts, by_name), strict=True)
        planned = (PlannedPart(**asdict(part), command=tuple(words)) for part, words in pairs)
        replicas.append(PlannedReplica(name, tuple(planned)))
        notes += doubts(demands[index], [by_name[part.node].node for part in parts])
        notes += _about_host_cache(running[name], parts, by_name)
    return Plan(not problems, problems, replicas, list(dict.fromkeys(notes)))


def doubts(demand: Demand, nodes: Sequence[Node]) -> list[str]:
    """A guess is no reason to refuse, so it is a warning."""
    found = [why for node in nodes if (why := demand.doubt(node))]
    return [f"{demand.model} is tried, but may not fit: by a guess, {why}." for why in found[:1]]


def _about_host_cache(
    spec: ModelSpec, parts: Sequence[Part], nodes: Mapping[str, NodeState]
) -> Iterator[str]:
    if not parts[0].host_cache_gib:
        return
    if len(parts) > spec.data_parallel:
        yield (
            f"An engine of {spec.name} spans nodes, so vLLM lets it pull from no other. Each "
            "replica keeps its `host_cache` to itself."
        )
    if not parts[0].gpus:
        yield f"{spec.name} has no GPU, and vLLM's CPU build refuses a `host_cache`. Leave it out."
    if any(nodes[part.node].node.shared_memory_gib is None for part in parts):
        yield (
            f"Each part of {spec.name} takes {parts[0].host_cache_gib:.4g} GiB of /dev/shm. "
            "To have that checked, give the nodes `shared_memory_gib`."
        )


def _about_data_parallel(written: ModelSpec, spec: ModelSpec, found: Inspection) -> list[str]:
    is_dense = bool(found.facts.layers) and not found.facts.has_experts
    if is_dense and spec.options.get("enable_expert_parallel") == "true":
        return [f"{spec.name} seems to have no experts. If so, drop `enable_expert_parallel`."]
    if written.data_parallel == spec.data_parallel:
        return []
    kind = "is dense" if is_dense else "is taken to be dense, unless its config shows experts"
    size = written.data_parallel
    return [f"{spec.name} {kind}, so `data_parallel: {size}` gives {size} independent replicas."]


def _swapping(
    extras: Mapping[Demand, int], asleep: Sequence[Demand], nodes: Sequence[NodeState]
) -> list[str]:
    """`nodes`: with what every model's `min` has left."""
    notes, found = [], rivals(extras, nodes)
    for demand in extras:
        name, others = demand.model, found.get(demand.model)
        what = "starts when it is asked for" if demand in asleep else "grows with its load"
        if others:
            who = f"{others[0]} gives way to it"
            if len(others) > 1:
                names = f"{', '.join(others[:-1])} and {others[-1]}"
                who = f"{names} give way to it, the longest idle first"
            notes.append(f"{name} {what}. If there is no room then, {who}.")
        elif demand in asleep and place([demand], nodes).placed:
            notes.append(f"{name} {what}.")
        elif demand in asleep:
            notes.append(
                f"{name} {what}, but would find no room, and no model gives up its `min`. "
                "Lower another model's `min`, or add a node."
            )
    return notes
