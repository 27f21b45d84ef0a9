"""Finds room for the replicas that wait, reserves it in the plan's order, or says why not."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..decisions.cluster import WHOLE, NodeState, freed
from ..decisions.cpu_defaults import memory_needed, memory_problem
from ..decisions.demand import Demand, demand_of
from ..decisions.explain import explain
from ..decisions.model_facts import Inspection
from ..decisions.placement import Part, Placement, place
from ..node.machine import node_environment
from . import ray_calls
from .errors import CannotWork
from .inspections import Inspections
from .nodes import Nodes
from .ray_calls import CallFailed
from .replica_life import ReplicaLife
from .replica_run import Run


def _held(replicas: Sequence[ReplicaLife]) -> list[tuple[ModelSpec, Part]]:
    return [(r.spec, part) for r in replicas if r.run for part in r.run.held]


class Placer:
    def __init__(self, nodes: Nodes, inspections: Inspections) -> None:
        self.asleep: Sequence[ModelSpec] = ()
        self._nodes = nodes
        self._inspections = inspections
        self._last: dict[bool, tuple[object, Placement, dict[str, str]]] = {}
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

    def room_without(
        self, spec: ModelSpec, stopped: Sequence[ReplicaLife], replicas: Sequence[ReplicaLife]
    ) -> tuple[Part, ...]:
        """Where a replica would go if those were stopped. Empty if nowhere."""
        states = freed(self.states([spec], _held(replicas)), [part for _, part in _held(stopped)])
        return place([self.demand(spec, states)], states, self._asleep(states)).placed.get(0, ())

    def _asleep(self, states: Sequence[NodeState]) -> list[Demand]:
        return [self.demand(spec, states) for spec in self.asleep]

    def needless_risk(self, own: Sequence[ReplicaLife], replicas: Sequence[ReplicaLife]) -> str:
        """Replicas are never moved unasked, so a node that returns may stay empty."""
        if len(own) < 2 or any(replica.state != "ready" for replica in own):
            return ""
        shared = set.intersection(*({part.node for _, part in _held([r])} for r in own))
        last = own[-1]
        parts = self.room_without(last.spec, [last], replicas) if shared else ()
        if not parts or not (avoidable := shared - {part.node for part in parts}):
            return ""
        return (
            f"Every replica of {last.spec.name} needs the node {min(avoidable)}, though another "
            f"has room. To outlast its loss, move one with `warmgate restart {last.id}`."
        )

    async def place_waiting(
        self, replicas: Sequence[ReplicaLife], first: Collection[str], *, all_or_none: bool
    ) -> None:
        """The models in `first` choose before the others. With `all_or_none`, raises CannotWork
        rather than leave a replica waiting."""
        waiting = []
        for replica in [replica for replica in replicas if replica.needs_room]:
            problem = self._inspections.problem(replica.spec)
            replica.cannot_load = bool(problem)
            if problem:
                replica.reason = problem
                if all_or_none:
                    raise CannotWork(problem)
            elif all_or_none or replica.has_served or self._nodes.know(replica.spec):
                waiting.append(replica)
        for is_first in (True, False):
            if group := [r for r in waiting if (r.spec.name in first) == is_first and r.needs_room]:
                await self._place(group, replicas, is_first, all_or_none)
            if any(r.spec.name in first and not (r.run or r.is_hopeless) for r in replicas):
                return  # its turn comes in a moment

    async def _place(
        self,
        waiting: list[ReplicaLife],
        replicas: Sequence[ReplicaLife],
        is_first: bool,
        all_or_none: bool,
    ) -> None:
        held = _held(replicas)
        states = self.states([replica.spec for replica in waiting], held)
        demands = [replace(self.demand(r.spec, states), avoid=r.avoid) for r in waiting]
        question = demands, states, self._asleep(states)
        if is_first not in self._last or self._last[is_first][0] != question:
            placement = place(*question)
            running = [(self.demand(spec, states), part) for spec, part in held]
            reasons = explain(demands, states, placement, running)
            self._last[is_first] = question, placement, reasons
        _, placement, reasons = self._last[is_first]
        if all_or_none:
            problems = [*reasons.values(), *self._memory_problems(waiting, demands)]
            if problems:
                raise CannotWork("\n".join(problems))
        for index in placement.left_out:
            waiting[index].reason = reasons[demands[index].model]
            waiting[index].lacks_room = self._inspections.get(waiting[index].spec) is not None
        sharing = [part for _, part in held]
        sharing += [part for parts in placement.placed.values() for part in parts]
        for index, parts in placement.placed.items():
            replica = waiting[index]
            inspection = self._inspections.get(replica.spec)
            if inspection is None:
                replica.reason = "Its model is being looked up."
                continue
            if problem := self._crowding(replica, parts, replicas):
                replica.reason, replica.lacks_room = problem, True
                continue
            try:
                run = await Run.reserve(replica.id, replica.spec, parts, self._nodes)
            except CallFailed as error:
                names = ", ".join(part.node for part in parts)
                replica.refused(f"Ray did not grant its room on {names}: {error}.", parts)
                return  # the rest are planned anew without it
            if not replica.needs_room:  # told to restart meanwhile. The sweep frees the room
                continue
            replica.begin(run, inspection, [self._threads(part, sharing) for part in parts])

    async def tell_autoscaler(
        self, replicas: Sequence[ReplicaLife], put_off: Sequence[ModelSpec]
    ) -> None:
        """`put_off`: new versions, of which a first replica has found no room."""
        states = self.states((), ())
        most_gpus = max((state.node.gpus for state in states), default=0)
        bundles: list[tuple[dict[str, float], str | None]] = []
        for part in (part for replica in replicas if replica.run for part in replica.run.parts):
            bundles.append((ray_calls.bundle(part.cpus, part.gpus), None))
        for spec in (*(replica.spec for replica in replicas if not replica.run), *put_off):
            if not self._inspections.problem(spec):
                # New nodes are taken to be like the largest that there is, or else the smallest.
                demand = self.demand(spec, states)
                shapes = demand.shapes(demand.cpus or demand.ranks * WHOLE)
                per_node = next(n for n in shapes if n <= (most_gpus or 1) or not demand.gpu)
                one = ray_calls.bundle(demand.cpus / WHOLE, demand.gpu * per_node / WHOLE)
                bundles += [(one, demand.accelerator)] * (demand.ranks // per_node)
        bundles = [pair for pair in bundles if pair[0]]
        if bundles != self._asked_of_autoscaler:
            with contextlib.suppress(CallFailed):
                await ray_calls.ask_autoscaler(bundles)
                self._asked_of_autoscaler = bundles

    def _crowding(
        self, replica: ReplicaLife, parts: Sequence[Part], replicas: Sequence[ReplicaLife]
    ) -> str:
        """On a CPU, memory is not reserved. A new version must not push the old one out of it."""
        spec, names = replica.spec, {part.node for part in parts}
        olds = [r for r in replicas if r.spec.name == spec.name and not r.spec.runs_like(spec)]
        for name in names & {part.node for _, part in _held(olds)}:
            report = self._nodes.by_name[name].report
            if spec.engine == "vllm" and not parts[0].gpus and report:
                need = spec.name, 1, self._memory_needed(spec) // len(parts)
                if problem := memory_problem([need], report.memory):
                    return problem
        return ""

    def _memory_needed(self, spec: ModelSpec) -> int:
        facts = (self._inspections.get(spec) or Inspection()).facts
        return memory_needed(spec, facts, {**node_environment(), **spec.env})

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
                size = self._memory_needed(spec)
                needs[spec.name] = spec.name, needs.get(spec.name, ("", 0))[1] + 1, size
        memory = sum(node.report.memory for node in self._nodes.by_name.values() if node.report)
        return list(filter(None, [memory_problem(list(needs.values()), memory)]))
