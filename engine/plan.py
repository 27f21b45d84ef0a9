"""What `warmgate plan` shows: the controller's own placement, before anything starts."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from .cluster import NodeState
from .demand import demand_of
from .explain import explain
from .model_facts import Inspection, parallelism_problem
from .placement import Part, place
from .spec import ModelSpec


class PlannedReplica(Struct):
    model: str
    parts: tuple[Part, ...]


class Plan(Struct):
    fits: bool
    problems: list[str]
    replicas: list[PlannedReplica]
    notes: list[str]


def make_plan(
    specs: Sequence[ModelSpec],
    inspections: Mapping[str, Inspection],
    nodes: Sequence[NodeState],
    *,
    is_live: bool,
) -> Plan:
    """A cluster that is only described may have folders and tokens that this machine lacks."""
    problems, notes, demands = [], [], []
    for spec in specs:
        found = inspections[spec.name]
        why = parallelism_problem(spec, found.facts)
        if found.problem and (is_live or found.is_certain):
            why = found.problem
        elif found.problem:
            notes.append(f"The size and shape of {spec.name} were not checked: {found.problem}")
        if why:
            problems.append(f"{spec.name} cannot be loaded: {why}")
        else:
            demands += [demand_of(spec, found.facts, nodes)] * spec.replicas
    placement = place(demands, nodes)
    problems += explain(demands, nodes, placement).values()
    replicas = [
        PlannedReplica(demands[index].model, parts)
        for index, parts in sorted(placement.placed.items())
    ]
    return Plan(not problems, problems, replicas, notes)
