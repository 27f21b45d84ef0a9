"""Finds room for the replicas that wait, reserves it in the plan's order, or says why not."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from . import ray_calls
from .cluster import WHOLE, NodeState
from .cpu_defaults import memory_needed, memory_problem
from .demand import Demand, demand_of
from .explain import explain
from .inspections import Inspections
from .machine import node_environment
from .model_facts import Inspection
from .nodes import Nodes
from .placement import Part, Placement, place
from .ray_calls import CallFailed
from .replica_life import ReplicaLife
from .replica_run import Run
from .spec import ModelSpec


class CannotWork(Exception):
    pass


class Placer:
    def __init__(self, nodes: Nodes, inspections: Inspections) -> None:
        self._nodes = nodes
        self._inspections = inspections
        self._last: tuple[object, Placement, dict[str, str]] | None = None
        self._asked_of_autoscaler: object = None

    def states(
        self, specs: Sequence[ModelSpec], held: Sequence[tuple[ModelSpec, Part]]
    ) -> list[NodeState]:
        nodes = self._nodes.by_name.values()
        bare = [node.state((), set()) for node in nodes]
        on_cpu = {spec.name for spec in specs if not self.demand(spec, bare).gpu}
        by_node = defaultdict(list)
        for spec, part in held:
            by_node[part.node].append((spec.name, part))
        return [node.state(by_node[node.name], on_cpu) for node in nodes]

    def demand(self, spec: ModelSpec, states: Sequence[NodeState]) -> Demand:
        return demand_of(spec, (self._inspections.get(spec) or Inspection()).facts, states)

    async def place_waiting(self, replicas: Sequence[ReplicaLife], *, all_or_none: bool) -> None:
        """With `all_or_none`, raises CannotWork rather than leave a replica waiting."""
        waiting = []
        for replica in [replica for replica in replicas if replica.needs_room]:
            if problem := self._inspections.problem(replica.spec):
                replica.reason = problem
                if all_or_none:
                    raise CannotWork(problem)
            else:
                waiting.append(replica)
        if not waiting:
            return
        held = [(r.spec, part) for r in replicas if r.run for part in r.run.held]
        states = self.states([replica.spec for replica in waiting], held)
        demands = [replace(self.demand(r.spec, states), avoid=r.avoid) for r in waiting]
        if self._last is None or self._last[0] != (demands, states):
            placement = place(demands, states)
            running = [(self.demand(spec, states), part) for spec, part in held]
            self._last = (demands, states), placement, explain(demands, states, placement, running)
        _, placement, reasons = self._last
        if all_or_none:
            problems = [*reasons.values(), *self._memory_problems(waiting, demands)]
            if problems:
                raise CannotWork("\n".join(problems))
        for index in placement.left_out:
            waiting[index].reason = reasons[demands[index].model]
        sharing = [part for _, part in held]
        sharing += [part for parts in placement.placed.values() for part in parts]
        for index, parts in placement.placed.items():
            replica = waiting[index]
            inspection = self._inspections.get(replica.spec)
            if inspection is None:
                replica.reason = "Its model is being looked up."
                continue
            try:
                run = await Run.reserve(replica.id, replica.spec, parts, self._nodes)
            except CallFailed as error:
                names = ", ".join(part.node for part in parts)
                replica.refused(f"Ray did not grant its room on {names}: {error}.", parts)
                return  # the rest are planned anew without it
            replica.begin(run, inspection, [self._threads(part, sharing) for part in parts])

    async def tell_autoscaler(self, replicas: Sequence[ReplicaLife]) -> None:
        states = self.states((), ())
        most_gpus = max((state.node.gpus for state in states), default=0)
        bundles: list[tuple[dict[str, float], str | None]] = []
        for replica in replicas:
            if replica.run:
                bundles += [(ray_calls.bundle(p.cpus, p.gpus), None) for p in replica.run.parts]
            elif not self._inspections.problem(replica.spec):
                # New nodes are taken to be like the largest that there is.
                demand = self.demand(replica.spec, states)
                shapes = demand.shapes(demand.cpus or demand.ranks * WHOLE)
                per_node = next(n for n in shapes if n <= (most_gpus or n) or not demand.gpu)
                one = ray_calls.bundle(demand.cpus / WHOLE, demand.gpu * per_node / WHOLE)
                bundles += [(one, demand.accelerator)] * (demand.ranks // per_node)
        bundles = [pair for pair in bundles if pair[0]]
        if bundles != self._asked_of_autoscaler:
            with contextlib.suppress(CallFailed):
                await ray_calls.ask_autoscaler(bundles)
                self._asked_of_autoscaler = bundles

    def _threads(self, part: Part, sharing: Sequence[Part]) -> int:
        node = self._nodes.by_name[part.node]
        if part.cpus:
            return max(1, int(part.cpus) // part.ranks)
        here = [other for other in sharing if other.node == part.node]
        cores = min(node.report.cores if node.report else 1, node.ray.cpus or 1)
        left = cores - sum(other.cpus for other in here)
        return max(1, int(left) // sum(other.ranks for other in here if not other.cpus))

    def _memory_problems(
        self, replicas: Sequence[ReplicaLife], demands: Sequence[Demand]
    ) -> list[str]:
        """For a private Ray, whose one node is this machine."""
        needs: dict[str, tuple[str, int, int]] = {}
        for replica, demand in zip(replicas, demands, strict=True):
            spec = replica.spec
            if spec.engine == "vllm" and not demand.gpu:
                facts = (self._inspections.get(spec) or Inspection()).facts
                size = memory_needed(spec, facts, {**node_environment(), **spec.env})
                needs[spec.name] = spec.name, needs.get(spec.name, ("", 0))[1] + 1, size
        memory = sum(node.report.memory for node in self._nodes.by_name.values() if node.report)
        return list(filter(None, [memory_problem(list(needs.values()), memory)]))
