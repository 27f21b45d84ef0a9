"""The controller's knowledge of each Ray node, kept fresh through the node's actor."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..decisions.cluster import WHOLE, Node, NodeState, units
from ..decisions.placement import Part
from ..node import node_probe
from ..node.node_actor import GatewayOrder, NodeQuestion, NodeReport
from ..node.node_probe import ACTOR_PROTOCOL, ACTORS_NEED
from . import ray_calls
from .ray_calls import CallFailed, Handle, RayNode, to_json

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_START_SECONDS = 60.0
_REST_SECONDS = 20.0
_LATECOMER_SECONDS = 15.0
_DEAD_NODES_KEPT = 8
_DRAINED = "it is drained, until `warmgate drain {} --undo`"
_ROUNDING = 20  # Ray may cut a ten-thousandth off each figure


class Software(Struct, frozen=True):
    versions: dict[str, str]
    broken: dict[str, str]
    protocol: int

    def problem(self) -> str:
        """Only what keeps our actors from running. A gateway's trouble is reported by itself."""
        for name in ACTORS_NEED:
            if name in self.broken:
                return f"its package {name} is broken ({self.broken[name]}). Install it again there"
        if self.protocol != ACTOR_PROTOCOL:
            version = self.versions["warmgate"]
            return f"its warmgate {version} cannot work with this one. Install the same release"
        return ""


async def probe_software(node_id: str, seconds: float = _START_SECONDS) -> Software:
    source = Path(node_probe.__file__).read_text()
    line = await ray_calls.run_python(node_id, source, seconds=seconds)
    return msgspec.json.decode(line, type=Software)


def differences(versions: dict[str, dict[str, str]]) -> list[str]:
    """From node -> program -> version, a line for each program that differs somewhere."""
    lines = []
    for program in dict.fromkeys(name for found in versions.values() for name in found):
        groups: dict[str, list[str]] = {}
        for node, found in versions.items():
            if program in found:
                groups.setdefault(found[program], []).append(node)
        if len(groups) > 1:
            each = "; ".join(f"{v} on {', '.join(nodes[:5])}" for v, nodes in groups.items())
            lines.append(f"{program} differs between nodes: {each}.")
    return lines


class LiveNode:
    def __init__(self, ray_node: RayNode) -> None:
        self.name = ray_node.name
        self.ray = ray_node
        self.software: Software | None = None
        self.actor: Handle = None
        self.report: NodeReport | None = None
        self.asked: Sequence[ModelSpec] = ()  # the models that `report` is about
        self.trouble = ""
        self.is_drained = self.is_leaving = False

    @property
    def problem(self) -> str:
        if not self.ray.alive:
            return f"it has died ({self.ray.death.rstrip('.') or 'Ray gives no reason'})"
        return self.trouble or ("" if self.report else "it is being checked")

    def is_settled(self, specs: Sequence[ModelSpec]) -> bool:
        return (
            not self.ray.alive or bool(self.trouble) or (bool(self.report) and self.asked == specs)
        )

    def versions(self) -> dict[str, str]:
        found = dict(self.software.versions) if self.software else {}
        for model, vllm in self.report.vllm.items() if self.report else ():
            found[f"vLLM for {model}"] = "missing" if vllm.problem else vllm.version or "unknown"
        return found

    def state(self, held: Iterable[tuple[str, Part]], on_cpu: set[str]) -> NodeState:
        """`held`: our own reservations here, by model. `on_cpu`: the models that get no GPU."""
        ray, report = self.ray, self.report
        cpus, cards, hosts = units(ray.cpus), [WHOLE] * ray.gpus, Counter[str]()
        for model, part in held:
            hosts[model] += 1
            cpus -= units(part.cpus)
            for card in part.cards:
                cards[card] -= min(units(part.gpus), WHOLE)
        # Ray does not say which cards other jobs hold, so each is taken to hold whole ones.
        foreign = max(0, sum(cards) - units(ray.free_gpus)) if ray.alive else 0
        foreign = foreign if foreign > _ROUNDING else 0
        for card in sorted(range(ray.gpus), key=lambda c: -cards[c])[: math.ceil(foreign / WHOLE)]:
            cards[card] = 0
        note = f"other jobs hold {foreign / WHOLE:g} GPU" if foreign else ""
        if report and report.cards_seen > ray.gpus:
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
        node = Node(
            self.name, ray.cpus, ray.gpus, report.card_gib if report else None, ray.accelerator
        )
        free_cpus = min(cpus, units(ray.free_cpus))
        problem = self.problem or _DRAINED.format(self.name) * self.is_drained
        return NodeState(node, free_cpus, tuple(cards), problem, note, unfit, engines, hosts)


class Nodes:
    def __init__(
        self,
        specs: Callable[[], Sequence[ModelSpec]],
        gateway_for: Callable[[LiveNode], GatewayOrder | None] | None,
        compare_software: bool = True,
    ) -> None:
        """Without `gateway_for`, it only looks: its actors end with us, and disturb none."""
        self.by_name: dict[str, LiveNode] = {}
        self.by_id: dict[str, LiveNode] = {}  # in the order in which they were first seen
        self.drained = frozenset[str]()  # names
        self.leaving = frozenset[str]()  # Ray's ids
        self.is_needed: Callable[[LiveNode], bool] = lambda _: True
        self._specs = specs
        self._compare_software = compare_software
        self._gateway_for = gateway_for
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._first_report_at = math.inf

    async def refresh(self) -> None:
        listed = await ray_calls.list_nodes()
        alive = [node for node in listed if node.alive]
        # One that was shut down before our time is no news.
        listed = [node for node in listed if not node.was_shut_down or node.id in self.by_id]
        names = {node.name for node in alive}
        dead = list({n.name: n for n in listed if n.name not in names}.values())[-_DEAD_NODES_KEPT:]
        present = {node.id: node for node in (*alive, *dead)}
        self.by_id = {id: node for id, node in self.by_id.items() if id in present}
        named: dict[str, LiveNode] = {}
        for id in {**self.by_id, **present}:
            node = self.by_id.setdefault(id, LiveNode(present[id]))
            # Ray lists a dead node without its GPUs, and models would then move to the CPU.
            node.ray = replace(present[id], gpus=present[id].gpus or node.ray.gpus)
            # Several raylets on one machine, or one started again before Ray has missed the old.
            node.name = f"{node.ray.name}-{id[:6]}" if node.ray.name in named else node.ray.name
            named[node.name] = node
        self.by_name = dict(sorted(named.items()))
        self._mark_drains()
        for node_id in self._tasks.keys() - {node.id for node in alive}:
            self._tasks.pop(node_id).cancel()
        for node in named.values():
            if node.ray.alive and node.ray.id not in self._tasks:
                self._tasks[node.ray.id] = asyncio.create_task(self._follow(node))

    def set_drains(self, drained: frozenset[str], leaving: frozenset[str]) -> None:
        self.drained, self.leaving = drained, leaving
        self._mark_drains()

    def _mark_drains(self) -> None:
        for node in self.by_name.values():
            node.is_leaving = node.ray.id in self.leaving
            node.is_drained = node.is_leaving or node.ray.name in self.drained

    def know(self, spec: ModelSpec) -> bool:
        """Whether every working node has said if it could run this version."""
        nodes = [node for node in self.by_name.values() if node.ray.alive and not node.trouble]
        # Without a wait for the others, the quickest node would get every replica.
        if not 0 <= time.monotonic() - self._first_report_at < _LATECOMER_SECONDS:
            nodes = [node for node in nodes if node.report]
        return all(any(map(spec.runs_like, node.asked)) for node in nodes)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def is_settled(self) -> bool:
        return all(node.is_settled(self._specs()) for node in self.by_name.values())

    def warnings(self) -> list[str]:
        alive = [node for node in self.by_name.values() if node.ray.alive]
        lines = differences({node.name: node.versions() for node in alive})
        for node in alive:
            for name, error in node.software.broken.items() if node.software else ():
                lines.append(f"The package {name} is broken on {node.name}: {error}")
            if node.report and (seen := node.report.cards_seen) > node.ray.gpus:
                lines.append(f"{node.name} has {seen} GPUs, and its Ray knows of {node.ray.gpus}.")
            if node.report and node.report.cards_seen and node.ray.gpus:
                for model in [name for name, vllm in node.report.vllm.items() if vllm.is_cpu_build]:
                    lines.append(
                        f"{model} would run on the CPU on {node.name}: its vLLM is a CPU build."
                    )
        return lines

    def is_first_at_its_address(self, node: LiveNode) -> bool:
        working = (n for n in self.by_id.values() if n is node or (n.ray.alive and not n.trouble))
        return next((n for n in working if n.ray.address == node.ray.address), node) is node

    async def _follow(self, node: LiveNode) -> None:
        needed_at = time.monotonic()
        while True:
            if node.trouble or node.asked != self._specs() or self.is_needed(node):
                needed_at = time.monotonic()
            try:
                if time.monotonic() - needed_at < _REST_SECONDS:
                    await self._poll(node)
                elif actor := node.actor:  # any actor keeps Ray's autoscaler from removing a node
                    node.actor = None
                    await ray_calls.kill(actor)
            except CallFailed as error:
                node.trouble, node.actor = f"it does not answer Ray's calls ({error})", None
            await asyncio.sleep(_POLL_SECONDS * (5 if node.trouble else 1))

    async def _poll(self, node: LiveNode) -> None:
        seconds = _ANSWER_SECONDS
        if node.actor is None:
            if self._compare_software:
                node.software = await probe_software(node.ray.id)
            if node.software and (problem := node.software.problem()):
                node.trouble = problem
                return
            lasting = self._gateway_for is not None
            node.actor = await ray_calls.node_actor(node.ray.id, lasting=lasting)
            seconds = _START_SECONDS
        specs = self._specs()
        question = NodeQuestion(
            tuple(specs), self._gateway_for(node) if self._gateway_for else None
        )
        answer = await ray_calls.result(node.actor.poll.remote(to_json(question)), seconds)
        node.report, node.asked = msgspec.json.decode(answer, type=NodeReport), specs
        node.trouble = ""
        self._first_report_at = min(self._first_report_at, time.monotonic())
