"""The controller's knowledge of each Ray node, kept fresh through the node's actor."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..decisions.fleet.growth import Group
from ..decisions.models.facts import GIB, Inspection
from ..decisions.placing.cluster import WHOLE, Node, NodeState, Part, units
from ..decisions.vllm.versions import untested_warning
from ..node import node_probe
from ..node.node_actor import GatewayOrder, NodeActor, NodeQuestion, NodeReport
from ..node.node_probe import ACTOR_PROTOCOL, ACTORS_NEED
from .ray_api import Actor, CallFailed, Ray, RayNode
from .states import NO_REASON, Cause, Reason

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_START_SECONDS = 60.0
_REST_SECONDS = 20.0
_LATECOMER_SECONDS = 15.0
_LAG_SECONDS = 3.0  # until Ray shows room that has been given back
_GATEWAY_END_SECONDS = 3600.0
_RENEWAL_PAUSE_SECONDS = 15.0  # for a load balancer to find one new gateway before the next ends
_DEAD_NODES_KEPT = 8
_ROUNDING = 20  # Ray may cut a ten-thousandth off each figure


class Software(Struct, frozen=True):
    versions: dict[str, str]
    broken: dict[str, str]
    protocol: int

    def problem(self) -> Reason:
        """Only what keeps our actors from running. A gateway's trouble is reported by itself."""
        for name in ACTORS_NEED:
            if name in self.broken:
                return Cause.PACKAGE_BROKEN.of(name, self.broken[name])
        if self.protocol != ACTOR_PROTOCOL:
            return Cause.OTHER_RELEASE.of(self.versions["warmgate"])
        return NO_REASON


class LiveNode:
    def __init__(self, info: RayNode) -> None:
        self.name, self.info = info.name, info
        self.software: Software | None = None
        self.actor: Actor = None
        self.report: NodeReport | None = None
        self.asked: Sequence[ModelSpec] = ()  # the models that `report` is about
        self.trouble = NO_REASON
        self.is_drained = self.is_leaving = False
        self.has_run: dict[str, str] = {}  # by model, the weights that it last served here
        self._given_back_at = -math.inf

    def has_weights(self, spec: ModelSpec) -> bool:
        is_cached = self.report is not None and spec.name in self.report.cached
        return is_cached or self.has_run.get(spec.name) == spec.weights

    def give_back(self, cpus: float, gpus: float, now: float) -> None:
        """Until Ray shows it, this room would otherwise seem to be another job's."""
        self._given_back_at = now
        self.take(-cpus, -gpus)

    def take(self, cpus: float, gpus: float) -> None:
        info = self.info
        cpus, gpus = min(info.cpus, info.free_cpus - cpus), min(info.gpus, info.free_gpus - gpus)
        self.info = replace(info, free_cpus=max(0, cpus), free_gpus=max(0, gpus))

    def update(self, listed: RayNode, now: float) -> None:
        # Ray lists a dead node without its GPUs, and models would then move to the CPU.
        before, self.info = self.info, replace(listed, gpus=listed.gpus or self.info.gpus)
        if now - self._given_back_at < _LAG_SECONDS:
            cpus, gpus = listed.free_cpus - before.free_cpus, listed.free_gpus - before.free_gpus
            self.take(min(0, cpus), min(0, gpus))

    @property
    def problem(self) -> Reason:
        if not self.info.alive:
            return Cause.NODE_DIED.of(self.info.death.rstrip(".") or "Ray gives no reason")
        return self.trouble or (NO_REASON if self.report else Cause.NODE_UNCHECKED.of())

    @property
    def is_outdated(self) -> bool:
        """Its actor runs another release than is installed there."""
        if not ((software := self.software) and (report := self.report)):
            return False
        installed = software.versions["warmgate"], software.protocol
        return installed != (report.release, report.protocol)

    def versions(self) -> dict[str, str]:
        found = dict(self.software.versions) if self.software else {}
        for model, vllm in self.report.vllm.items() if self.report else ():
            found[f"vLLM for {model}"] = "missing" if vllm.problem else vllm.version or "unknown"
        return found

    def state(self, held: Iterable[tuple[str, Part]], on_cpu: set[str]) -> NodeState:
        """`held`: our own reservations here, by model. `on_cpu`: the models that get no GPU."""
        info, report = self.info, self.report
        cpus, cards, hosts = units(info.cpus), [WHOLE] * info.gpus, Counter[str]()
        host_caches = 0.0
        for model, part in held:
            host_caches += part.host_cache_gib
            hosts[model] += 1
            cpus -= units(part.cpus)
            for card in part.cards:
                cards[card] -= min(units(part.gpus), WHOLE)
        # Ray does not say which cards other jobs hold, so each is taken to hold whole ones.
        foreign = max(0, sum(cards) - units(info.free_gpus)) if info.alive else 0
        foreign = foreign if foreign > _ROUNDING else 0
        for card in sorted(range(info.gpus), key=lambda c: -cards[c])[: math.ceil(foreign / WHOLE)]:
            cards[card] = 0
        note = f"other jobs hold {foreign / WHOLE:g} GPU" if foreign else ""
        if report and report.cards_seen > info.gpus:
            note = f"its driver sees {report.cards_seen}: see how Ray was started there"
        unfit, engines = {}, {}
        for model, vllm in report.vllm.items() if report else ():
            engines[model] = vllm.version
            if vllm.problem:
                unfit[model] = vllm.problem
            elif model in on_cpu and vllm.is_gpu_build:
                unfit[model] = (
                    f"its vLLM {vllm.version} is built for GPUs, and the model has none. "
                    "Give the model a GPU, or the `executable` of a CPU build. On a machine "
                    "without GPUs, `warmgate install-vllm` installs one"
                )
        card_gib = report.card_gib if report else None
        shared_gib = (
            report.shared_memory / GIB if report and report.shared_memory is not None else None
        )
        node = Node(self.name, info.cpus, info.gpus, card_gib, info.accelerator, shared_gib)
        free_cpus = min(cpus, units(info.free_cpus))
        problem = str(self.problem or (Cause.NODE_DRAINED.of(self.name) if self.is_drained else ""))
        # Where it has run, vLLM's compile caches are there as well as the weights.
        warmth = dict.fromkeys(report.cached if report else (), 1) | dict.fromkeys(self.has_run, 2)
        facts = problem, note, unfit, engines, hosts, warmth, host_caches
        return NodeState(node, free_cpus, tuple(cards), *facts)


class Nodes:
    def __init__(
        self,
        ray: Ray,
        specs: Callable[[], Sequence[ModelSpec]],
        gateway_for: Callable[[LiveNode], GatewayOrder | None] | None = None,
        compare_software: bool = True,
        is_needed: Callable[[LiveNode], bool] = lambda _: True,
        control_port: int = 0,
    ) -> None:
        """Without `gateway_for`, it only looks: its actors end with us, and disturb none."""
        self.ray, self.clock = ray, ray.clock
        self.by_name: dict[str, LiveNode] = {}
        self.by_id: dict[str, LiveNode] = {}  # in the order in which they were first seen
        self.drained = frozenset[str]()  # names
        self.leaving = frozenset[str]()  # Ray's ids
        self._is_needed, self.control_port = is_needed, control_port
        self.groups: Sequence[Group] | None = None  # of workers that can grow, if the chart tells
        self._specs, self._gateway_for = specs, gateway_for
        self._compare_software = compare_software
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._first_report_at = math.inf
        self._next_renewal = -math.inf

    @property
    def alive(self) -> list[LiveNode]:
        return [node for node in self.by_name.values() if node.info.alive]

    @property
    def can_grow(self) -> bool:
        """Whether an autoscaler adds nodes. One that does names the group of each."""
        if self.groups is None:
            return any(node.info.group for node in self.alive)
        return bool(self.groups)

    async def refresh(self) -> None:
        listed = await self.ray.nodes()
        alive = [node for node in listed if node.alive]
        # One that was shut down before our time is no news, nor is a pod that was given back.
        known = {} if self.groups else self.by_id
        listed = [node for node in listed if not node.was_shut_down or node.id in known]
        names = {node.name for node in alive}
        dead = list({n.name: n for n in listed if n.name not in names}.values())[-_DEAD_NODES_KEPT:]
        present = {node.id: node for node in (*alive, *dead)}
        self.by_id = {id: node for id, node in self.by_id.items() if id in present}
        named: dict[str, LiveNode] = {}
        for id in {**self.by_id, **present}:
            node = self.by_id.setdefault(id, LiveNode(present[id]))
            node.update(present[id], self.clock.now())
            # Several raylets on one machine, or one started again before Ray has missed the old.
            node.name = f"{node.info.name}-{id[:6]}" if node.info.name in named else node.info.name
            named[node.name] = node
        self.by_name = dict(sorted(named.items()))
        self.set_drains(self.drained, self.leaving)
        for node_id in self._tasks.keys() - {node.id for node in alive}:
            self._tasks.pop(node_id).cancel()
        for node in named.values():
            if node.info.alive and node.info.id not in self._tasks:
                self._tasks[node.info.id] = asyncio.create_task(self._follow(node))

    def set_drains(self, drained: frozenset[str], leaving: frozenset[str]) -> None:
        self.drained, self.leaving = drained, leaving
        for node in self.by_name.values():
            node.is_leaving = node.info.id in self.leaving
            node.is_drained = node.is_leaving or node.info.name in self.drained

    def know(self, spec: ModelSpec) -> bool:
        """Whether every working node has said if it could run this version."""
        nodes = [node for node in self.alive if not node.trouble]
        # Without a wait for the others, the quickest node would get every replica.
        if not 0 <= self.clock.now() - self._first_report_at < _LATECOMER_SECONDS:
            nodes = [node for node in nodes if node.report]
        return all(any(map(spec.runs_like, node.asked)) for node in nodes)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def unsettled(self) -> list[LiveNode]:
        """Those that work, as far as is known, and have not answered about today's models."""
        nodes = (node for node in self.alive if not node.trouble)
        return [node for node in nodes if not node.report or node.asked != self._specs()]

    async def inspect(self, node: LiveNode, specs: Sequence[ModelSpec]) -> dict[str, Inspection]:
        into = dict[str, Inspection]
        return await self.ray.ask(node.actor, "inspect", specs, into=into, seconds=120)

    def differences(self) -> list[str]:
        """A line for each program whose version differs somewhere."""
        found: dict[str, dict[str, list[str]]] = {}
        for node in self.alive:
            for program, version in node.versions().items():
                found.setdefault(program, {}).setdefault(version, []).append(node.name)
        lines = []
        for program, groups in found.items():
            if len(groups) > 1:
                each = "; ".join(f"{v} on {', '.join(nodes[:5])}" for v, nodes in groups.items())
                lines.append(f"{program} differs between nodes: {each}.")
        return lines

    def warnings(self) -> list[str]:
        lines = self.differences()
        used = {v.version for node in self.alive if node.report for v in node.report.vllm.values()}
        lines += filter(None, map(untested_warning, sorted(used)))
        for node in self.alive:
            for name, error in node.software.broken.items() if node.software else ():
                lines.append(f"The package {name} is broken on {node.name}: {error}")
            for problem in node.report.storage_problems if node.report else ():
                lines.append(f"On {node.name}, {problem}")
            found = node.report.vllm.values() if node.report and node.info.gpus else ()
            doubts = dict.fromkeys(text for vllm in found for text in vllm.warnings)
            lines += [f"A start on {node.name} may fail. {text}" for text in doubts]
            if node.report and (seen := node.report.cards_seen) > node.info.gpus:
                lines.append(f"{node.name} has {seen} GPUs, and its Ray knows of {node.info.gpus}.")
            if node.report and node.report.cards_seen and node.info.gpus:
                for model in [name for name, vllm in node.report.vllm.items() if vllm.is_cpu_build]:
                    lines.append(
                        f"{model} would run on the CPU on {node.name}: its vLLM is a CPU build."
                    )
        return lines

    def is_first_at_its_address(self, node: LiveNode) -> bool:
        working = (n for n in self.by_id.values() if n is node or (n.info.alive and not n.trouble))
        return next((n for n in working if n.info.address == node.info.address), node) is node

    async def _follow(self, node: LiveNode) -> None:
        needed_at = self.clock.now()
        while True:
            if node.trouble or node.asked != self._specs() or self._is_needed(node):
                needed_at = self.clock.now()
            try:
                if self.clock.now() - needed_at < _REST_SECONDS:
                    await self._poll(node)
                elif actor := node.actor:  # any actor keeps Ray's autoscaler from removing a node
                    node.actor = None
                    await self.ray.kill(actor)
            except CallFailed as error:
                node.trouble, node.actor = Cause.NODE_SILENT.of(str(error)), None
            await asyncio.sleep(_POLL_SECONDS * (5 if node.trouble else 1))

    async def _poll(self, node: LiveNode) -> None:
        seconds = _ANSWER_SECONDS
        if node.actor is None:
            if self._compare_software:
                probing = self.ray.run_python(node.info.id, Path(node_probe.__file__).read_text())
                line = await self.ray.answer(probing, _START_SECONDS)
                node.software = msgspec.json.decode(line, type=Software)
                if problem := node.software.problem():
                    node.trouble = problem
                    return
            name = f"node:{node.info.id}" if self._gateway_for else None
            node.actor = await self.ray.actor_on_node(NodeActor, name, node.info.id)
            seconds = _START_SECONDS
        specs, order = self._specs(), self._gateway_for(node) if self._gateway_for else None
        question = NodeQuestion(tuple(specs), order, self.control_port)
        report = await self.ray.ask(node.actor, "poll", question, into=NodeReport, seconds=seconds)
        node.report, node.asked, node.trouble = report, specs, NO_REASON
        self._first_report_at = min(self._first_report_at, self.clock.now())
        if node.is_outdated and self._gateway_for and self._may_renew(node):
            await self._renew(node)

    def _may_renew(self, node: LiveNode) -> bool:
        """Our own goes first: it was just upgraded, and may be out of the load balancer."""
        if not (node.report and node.report.gateway_pid):
            return True
        own = self.by_id.get(self.ray.node_id, node)
        is_after_own = not own.trouble and (own.is_outdated or not own.report)
        return self.clock.now() > self._next_renewal and (own is node or not is_after_own)

    async def _renew(self, node: LiveNode) -> None:
        """Ends an actor that has outlived an upgrade, with its gateway. A poll makes the next."""
        self._next_renewal = math.inf
        try:
            await self.ray.call(node.actor, "stop", seconds=_GATEWAY_END_SECONDS)
            await self.ray.kill(node.actor)
            node.actor = None
        finally:
            self._next_renewal = self.clock.now() + _RENEWAL_PAUSE_SECONDS
