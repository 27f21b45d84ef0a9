"""Finds room for the replicas that wait, reserves it in the plan's order, or says why not."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..decisions.fleet.rollout import make_room
from ..decisions.placing.cluster import NodeState, Part, booked
from ..decisions.placing.demand import Demand, demand_of
from ..decisions.placing.explain import explain
from ..decisions.placing.placement import Placement, place
from ..decisions.vllm.cpu_defaults import memory_needed, memory_problem
from ..node.machine import node_environment
from .model_files import ModelFiles
from .nodes import Nodes
from .ray_api import CallFailed
from .replica import Replica
from .run import Run
from .states import NO_REASON, CannotWork, Cause

Booking = tuple[Replica, Sequence[Part]]  # room that is meant for it, and may not be free yet


def _held(replicas: list[Replica]) -> list[tuple[ModelSpec, Part]]:
    return [(r.spec, part) for r in replicas if r.run for part in r.run.held]


class Placer:
    def __init__(self, nodes: Nodes, files: ModelFiles) -> None:
        self.asleep: Sequence[ModelSpec] = ()
        self._nodes, self._files = nodes, files
        self._last: dict[tuple[str, ...], tuple[object, Placement, dict[str, str]]] = {}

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

    def states_now(self, specs: Sequence[ModelSpec], replicas: list[Replica]) -> list[NodeState]:
        return self.states(specs, _held(replicas))

    def demand_for(self, replica: Replica, states: Sequence[NodeState]) -> Demand:
        return replace(self.demand(replica.spec, states), avoid=replica.avoid)

    def demand(self, spec: ModelSpec, states: Sequence[NodeState]) -> Demand:
        # Whether a model gets a GPU by default must not depend on whether a pod with one is up.
        pods = (group.pod() for group in self._nodes.groups or ())
        return demand_of(spec, self._files.facts(spec), [*states, *pods])

    def room_in_place_of(
        self, spec: ModelSpec, old: list[Replica], replicas: list[Replica]
    ) -> tuple[list[Replica], tuple[Part, ...]]:
        """Which of `old` would have to stop for a replica, and where it would go. Or nothing."""
        states, held = self.states([spec], _held(replicas)), [r.run.held for r in old if r.run]
        stopped, parts = make_room(self.demand(spec, states), states, held, self.sleepers(states))
        return [old[index] for index in stopped], parts

    def sleepers(self, states: Sequence[NodeState]) -> list[Demand]:
        return [self.demand(spec, states) for spec in self.asleep]

    async def place_waiting(
        self,
        replicas: list[Replica],
        first: Collection[str],
        bookings: Sequence[Booking],
        *,
        all_or_none: bool,
    ) -> None:
        """The models in `first` choose, then each of `bookings`, and then the others. With
        `all_or_none`, raises CannotWork rather than leave a replica waiting."""
        waiting = []
        for replica in [replica for replica in replicas if replica.needs_room]:
            if replica.reason.cause is Cause.CANNOT_LOAD:
                replica.reason = NO_REASON
            if problem := self._files.problem(replica.spec):
                replica.reason = problem
                if all_or_none:
                    raise CannotWork(problem)
            elif all_or_none or replica.has_served or self._nodes.know(replica.spec):
                waiting.append(replica)
        with_booking = [replica for replica, _ in bookings]
        turns = [[replica for replica in waiting if replica.spec.name in first]]
        turns += [[r] if r in waiting and r.spec.name not in first else [] for r in with_booking]
        turns.append([r for r in waiting if r.spec.name not in first and r not in with_booking])
        known = [tuple(replica.id for replica in turn) for turn in turns]
        self._last = {ids: last for ids, last in self._last.items() if ids in known}
        for number, turn in enumerate(turns):
            before = bookings[: max(0, number - 1)]
            kept = [part for replica, parts in before if not replica.run for part in parts]
            if group := [replica for replica in turn if replica.needs_room]:
                await self._place(group, replicas, kept, all_or_none)
            own = (replica for replica in replicas if replica.spec.name in first)
            if not all(r.run or r.is_hopeless or r.lacks_room for r in own):
                return  # its turn comes in a moment

    async def _place(
        self, waiting: list[Replica], replicas: list[Replica], kept: list[Part], all_or_none: bool
    ) -> None:
        held, ids = _held(replicas), tuple(replica.id for replica in waiting)
        states = booked(self.states([replica.spec for replica in waiting], held), kept)
        demands = [self.demand_for(replica, states) for replica in waiting]
        question = demands, states, self.sleepers(states)
        if ids not in self._last or self._last[ids][0] != question:
            placement = place(*question)
            running = [(self.demand(spec, states), part) for spec, part in held]
            reasons = explain(demands, states, placement, running)
            self._last[ids] = question, placement, reasons
        _, placement, reasons = self._last[ids]
        if all_or_none:
            problems = *reasons.values(), self._lack_of_memory(waiting, demands)
            if any(problems):
                raise CannotWork("\n".join(filter(None, problems)))
        for index in placement.left_out:
            cause = Cause.NO_ROOM if self._files.get(waiting[index].spec) else Cause.MAY_LACK_ROOM
            waiting[index].reason = cause.of(reasons[demands[index].model])
        sharing = [part for _, part in held]
        sharing += [part for parts in placement.placed.values() for part in parts]
        for index, parts in placement.placed.items():
            replica = waiting[index]
            if (inspection := self._files.get(replica.spec)) is None:
                replica.reason = Cause.LOOKING_UP.of()
                continue
            if problem := self._crowding(replica, parts, replicas):
                replica.reason = Cause.NO_ROOM.of(problem)
                continue
            try:
                run = await Run.reserve(replica.id, replica.spec, parts, self._nodes)
            except CallFailed as error:
                replica.refused(str(error), parts)
                return  # the rest are planned anew without it
            if replica.needs_room:  # or else it was told to restart, and the sweep frees the room
                replica.begin(run, inspection, [self._threads(part, sharing) for part in parts])

    def has_memory(self, spec: ModelSpec, parts: Sequence[Part]) -> bool:
        return not any(self._memory_problem(spec, parts, part.node) for part in parts)

    def _crowding(self, replica: Replica, parts: Sequence[Part], replicas: list[Replica]) -> str:
        """On a CPU, memory is not reserved. A replacement must not push the old one out of it."""
        spec, names = replica.spec, {part.node for part in parts}
        own = (r for r in replicas if r.spec.name == spec.name)
        olds = [r for r in own if r.is_outlier or not r.spec.runs_like(spec)]
        shared = names & {part.node for _, part in _held(olds)}
        return next(filter(None, (self._memory_problem(spec, parts, name) for name in shared)), "")

    def _memory_problem(self, spec: ModelSpec, parts: Sequence[Part], node: str) -> str | None:
        report = self._nodes.by_name[node].report
        if not spec.loads_weights or parts[0].gpus or not report:
            return None
        need = self._memory_needed(spec) // len({part.node for part in parts})
        return memory_problem([(spec.name, need)], report.memory)

    def _memory_needed(self, spec: ModelSpec) -> int:
        own = node_environment()
        return memory_needed(spec, self._files.facts(spec), own | spec.env_on(own))

    def _threads(self, part: Part, sharing: Sequence[Part]) -> int:
        node = self._nodes.by_name[part.node]
        if part.cpus:
            return max(1, int(part.cpus) // part.ranks)
        here = [other for other in sharing if other.node == part.node]
        cores = min(node.report.cores if node.report else 1, node.info.cpus or 1)
        left = cores - sum(other.cpus for other in here)
        return max(1, int(left) // sum(other.ranks for other in here if not other.cpus))

    def _lack_of_memory(self, replicas: list[Replica], demands: list[Demand]) -> str | None:
        """For a private Ray, whose one node is this machine."""
        pairs = zip((replica.spec for replica in replicas), demands, strict=True)
        on_cpu = (spec for spec, demand in pairs if spec.loads_weights and not demand.gpu)
        memory = sum(node.report.memory for node in self._nodes.alive if node.report)
        return memory_problem([(spec.name, self._memory_needed(spec)) for spec in on_cpu], memory)
