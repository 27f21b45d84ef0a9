"""Checks every node of a cluster. Each finding names the node, the cause and the cure."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ...routing.protocol.table import DEFAULT_CONTROL_PORT
from ..config.spec import Config, ModelSpec
from ..decisions.models.facts import GIB
from ..node.doctor_actor import DoctorActor, FreeSpace, reach_all
from .nodes import LiveNode, Nodes
from .ray_api import Actor, CallFailed, Ray
from .survey import plan_on, survey

Level = Literal["ok", "warning", "problem"]

_ENOUGH_SHARED_MEMORY = GIB
_CLUSTER = "(cluster)"


class Finding(Struct):
    node: str
    check: str
    level: Level
    text: str


class Doctor:
    def __init__(self, ray: Ray, config: Config, has_file: bool) -> None:
        self._ray, self._config, self._has_file = ray, config, has_file
        # Without a file, the node's own vLLM is what a model would get.
        self._specs = config.models if has_file else (ModelSpec("any", name="any model"),)
        self._nodes = Nodes(ray, lambda: self._specs)
        self._findings: list[Finding] = []
        self._actors: dict[str, Actor] = {}

    async def examine(self) -> list[Finding]:
        await survey(nodes := self._nodes)
        everyone = list(nodes.by_name.values())
        await asyncio.gather(*map(self._check_node, everyone))
        await self._check_ports(everyone)
        for line in nodes.differences():
            self._note(_CLUSTER, "versions", "warning", f"{line} Install the same everywhere.")
        if self._has_file:
            problems = (await plan_on(nodes, self._specs)).problems
            for problem in problems:
                self._note(_CLUSTER, "plan", "problem", problem)
            if not problems:
                self._note(_CLUSTER, "plan", "ok", "Every replica fits.")
        return sorted(self._findings, key=lambda found: (found.node == _CLUSTER, found.node))

    def _note(self, node: str, check: str, level: Level, text: str) -> None:
        self._findings.append(Finding(node, check, level, text))

    async def _check_node(self, node: LiveNode) -> None:
        name = node.name
        if node.software:
            versions = ", ".join(f"{what} {v}" for what, v in node.software.versions.items())
            self._note(name, "versions", "ok", versions)
            for package, error in node.software.broken.items():
                cure = "Install it again there, in the Python that Ray runs on."
                self._note(name, "packages", "problem", f"{package} is broken ({error}). {cure}")
        if node.problem:
            cure = (
                "" if node.software else " See that `ray start` runs there, and its ports are open."
            )
            self._note(name, "actor", "problem", f"No actor can run: {node.problem}.{cure}")
            return
        try:
            actor = await self._ray.actor_on_node(DoctorActor, None, node.info.id)
            self._actors[name] = actor
            room = await self._ray.ask(actor, "room", {}, into=FreeSpace, seconds=60)
            self._note(name, "actor", "ok", "An actor starts and answers.")
            self._check_gpus(node)
            self._check_shared_memory(name, room)
            await self._check_vllm(node, actor)
            if self._has_file:
                await self._check_models(node, actor)
        except CallFailed as error:
            self._actors.pop(name, None)
            cure = "See Ray's logs there."
            self._note(name, "actor", "problem", f"Its actor failed: {error}. {cure}")

    def _check_gpus(self, node: LiveNode) -> None:
        assert node.report
        seen, told = node.report.cards_seen, node.info.gpus
        text = f"The driver sees {seen}, and Ray has {told}."
        if seen > told:
            cure = (
                "If Ray should have all, start it again without --num-gpus or CUDA_VISIBLE_DEVICES."
            )
            self._note(node.name, "GPUs", "warning", f"{text} {cure}")
        elif seen < told:
            cure = "Make `nvidia-smi` work where Ray runs, or lower --num-gpus."
            level: Level = "problem" if node.report.vllm else "warning"
            self._note(node.name, "GPUs", level, f"{text} {cure}")
        else:
            self._note(node.name, "GPUs", "ok", text)

    def _check_shared_memory(self, name: str, room: FreeSpace) -> None:
        text = f"{room.shared_memory / GIB:.2f} GiB is free."
        if room.shared_memory >= _ENOUGH_SHARED_MEMORY:
            self._note(name, "/dev/shm", "ok", text)
            return
        is_needed = any(spec.ranks > 1 for spec in self._specs)
        cure = "Ranks talk through it. Give it 1 GiB or more: --shm-size, or a memory emptyDir."
        self._note(name, "/dev/shm", "problem" if is_needed else "warning", f"{text} {cure}")

    async def _check_vllm(self, node: LiveNode, actor: Actor) -> None:
        assert node.report
        found = node.report.vllm.values()
        for text in dict.fromkeys(text for vllm in found for text in vllm.warnings):
            self._note(node.name, "first start", "warning", text)
        for vllm in dict.fromkeys(replace(vllm, warnings=()) for vllm in found):
            if vllm.problem and vllm.path:
                self._note(node.name, "first start", "problem", f"No model runs: {vllm.problem}")
            elif vllm.problem:  # a head often has none, and needs none
                self._note(node.name, "vLLM", "warning", vllm.problem)
            elif error := await self._ray.call(actor, "try_vllm", vllm.path, seconds=200):
                cure = "Install it again, as with `warmgate install-vllm`."
                self._note(node.name, "vLLM", "problem", f"{vllm.path} fails: {error}. {cure}")
            else:
                self._note(node.name, "vLLM", "ok", f"{vllm.version or 'It'} runs: {vllm.path}")

    async def _check_models(self, node: LiveNode, actor: Actor) -> None:
        specs = [spec for spec in self._specs if spec.loads_weights]
        inspections = await self._nodes.inspect(node, specs)
        to_download: Counter[str] = Counter()
        for spec in specs:
            found, check = inspections[spec.name], f"model {spec.name}"
            if found.problem:
                self._note(node.name, check, "problem", found.problem)
            elif not found.missing:
                self._note(node.name, check, "ok", "It needs no download.")
            else:
                room = await self._ray.ask(actor, "room", spec.env, into=FreeSpace)
                size = found.facts.file_bytes or 2 * found.facts.parameters
                to_download[room.model_cache] += size
                needed = to_download[room.model_cache]
                text = (
                    f"Downloads need {needed / GIB:.1f} GiB, and {room.disk / GIB:.1f} GiB can be "
                    f"written in {room.model_cache}."
                )
                if needed > room.disk:
                    self._note(node.name, check, "problem", f"{text} Make room, or set HF_HOME.")
                else:
                    self._note(node.name, check, "ok", text)

    async def _check_ports(self, nodes: Sequence[LiveNode]) -> None:
        """From every node that can run an actor. That includes the head's way to each raylet."""
        raylet = "its raylet, which the head's health check calls"
        targets = [(node, node.info.port, raylet) for node in nodes]
        for node in nodes:
            if len(nodes) > 1 and node.name in self._actors:
                targets += [(node, port, what) for port, what in await self._open_ports(node)]
        addresses = [(node.info.address, port) for node, port, _ in targets]
        sources = {name: self._reach(actor, addresses) for name, actor in self._actors.items()}
        if not sources:
            sources["this machine"] = asyncio.to_thread(reach_all, addresses)
        verdicts = dict(zip(sources, await asyncio.gather(*sources.values()), strict=True))
        blocked = set()
        for position, (node, port, what) in enumerate(targets):
            failures = {
                s: found[position] for s, found in verdicts.items() if found and found[position]
            }
            if failures:
                blocked.add(node.name)
                cause = f"cannot reach port {port} ({next(iter(failures.values()))}), for {what}"
                cure = "Allow it in the firewall or the network policy."
                self._note(node.name, "ports", "problem", f"{', '.join(failures)} {cause}. {cure}")
        for name in self._actors.keys() - blocked if len(nodes) > 1 else ():
            self._note(name, "ports", "ok", "Every node reaches it.")

    async def _open_ports(self, node: LiveNode) -> list[tuple[int, str]]:
        actor, ports = self._actors[node.name], self._config.engine_ports
        gateway = self._config.gateway.port
        wanted = [
            (ports.first, ports.last, f"engines, which use {ports.first} to {ports.last}"),
            (gateway, gateway, "its gateway, which the others link to"),
        ]
        if node.info.address == self._ray.address:
            wanted.append((DEFAULT_CONTROL_PORT, DEFAULT_CONTROL_PORT, "the controller"))
        opened = [
            (port, what)
            for first, last, what in wanted
            if (port := await self._ray.call(actor, "listen", first, last))
        ]
        if any(spec.ranks > 1 for spec in self._specs) or not self._has_file:
            what = "NCCL and Gloo, which take any free port when a model spans nodes"
            opened.append((await self._ray.call(actor, "listen_anywhere"), what))
        return opened

    async def _reach(self, actor: Actor, addresses: list[tuple[str, int]]) -> list[str]:
        try:
            return list(await self._ray.call(actor, "reach", addresses, seconds=120))
        except CallFailed:
            return []
