"""One run of a replica: its ranks are reserved, started, watched and stopped together."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..config.spec import Config, ModelSpec, PortRange
from ..decisions.fleet.health import Vitals
from ..decisions.models.facts import Inspection
from ..decisions.placing.cluster import Part, bundle
from ..node.launch import Launch
from ..node.machine import http_url
from ..node.node_actor import NodeActor
from ..node.node_probe import ACTOR_PROTOCOL
from ..node.rank_actor import Allocation, RankActor, RankReport, Setup
from .nodes import LiveNode, Nodes
from .ray_api import Actor, CallFailed
from .states import Cause, Reason

_ACTOR_START_SECONDS = 120.0
_SILENT_SECONDS = 30.0  # a dead actor is known at once, so this is only for a node cut off


class RunFailed(Exception):
    def __init__(self, reason: Reason, *, is_certain: bool = False) -> None:
        """`is_certain`: it was the engine's own doing, and would happen again."""
        self.reason, self.is_certain = reason, is_certain
        self.is_of_node = reason.cause in (Cause.ACTOR_FAILED, Cause.CUT_OFF)


class RunRecord(Struct, frozen=True):
    """Kept in the run's actors, so that the next controller can adopt it."""

    run: str
    replica: str
    spec: ModelSpec
    parts: tuple[Part, ...]
    node_ids: tuple[str, ...]


class Run:
    def __init__(self, record: RunRecord, nodes: Nodes) -> None:
        self.id, self.record, self.parts = record.run, record, record.parts
        self.actors: list[Actor] = []
        self.allocations: list[Allocation] = []
        self.reports: list[RankReport] = []
        self.urls: tuple[str, ...] = ()  # of its engines: one for each data-parallel rank
        self.tokens: list[str] = []  # of an adopted run: those that its engine accepts
        self._nodes, self._ray = nodes, nodes.ray

    @classmethod
    async def reserve(
        cls, replica: str, spec: ModelSpec, parts: tuple[Part, ...], nodes: Nodes
    ) -> "Run":
        ids = tuple(nodes.by_name[part.node].info.id for part in parts)
        run = cls(RunRecord(secrets.token_hex(4), replica, spec, parts, ids), nodes)
        await nodes.ray.reserve(run.id, [bundle(part.cpus, part.gpus) for part in parts], ids)
        for part in parts:
            nodes.by_name[part.node].take(part.cpus, part.gpus)
        return run

    @classmethod
    async def find_all(cls, nodes: Nodes) -> list["Run"]:
        """The runs on the cluster whose ranks are all there and alive."""
        actors = await nodes.ray.named_actors("rank:")

        async def adopt(id: str) -> Run | None:
            with contextlib.suppress(CallFailed, RunFailed, KeyError, ValueError):
                first = actors[f"rank:{id}:0"]
                record, _, tokens = await nodes.ray.call(first, "describe", seconds=10)
                run = cls(msgspec.json.decode(record, type=RunRecord), nodes)
                run.actors = [actors[f"rank:{id}:{rank}"] for rank in range(len(run.parts))]
                run._allocate([allocation for _, allocation, _ in await run.call_all("describe")])
                run.tokens = tokens.split(",")
                await run.poll()
                return run
            return None

        found = await asyncio.gather(*map(adopt, await nodes.ray.reserved_runs()))
        return [run for run in found if run]

    @property
    def nodes(self) -> list[LiveNode | None]:
        """By rank. None for one that Ray no longer lists."""
        return [self._nodes.by_id.get(id) for id in self.record.node_ids]

    @property
    def held(self) -> list[Part]:
        """Its parts on nodes that are alive, under the names that those have now."""
        pairs = zip(self.parts, self.nodes, strict=True)
        return [replace(part, node=node.name) for part, node in pairs if node and node.info.alive]

    @property
    def engine_parts(self) -> int:
        """How many parts each engine has. The first of them has its server."""
        return len(self.parts) // self.record.spec.data_parallel

    @property
    def is_ready(self) -> bool:
        return bool(self.reports) and all(report.ready for report in self.reports)

    async def prepare(self, control_port: int, ports: PortRange) -> None:
        record, setups = msgspec.json.encode(self.record).decode(), []
        is_group = self.record.spec.data_parallel > 1
        has_peers = bool(self.record.spec.host_cache) and self.engine_parts == 1
        for rank in range(len(self.parts)):
            name = f"rank:{self.id}:{rank}"
            try:
                self.actors.append(await self._ray.actor_in_bundle(RankActor, name, self.id, rank))
            except CallFailed as error:
                raise RunFailed(Cause.ACTOR_FAILED.of(self._where(rank), str(error))) from None
            roles = rank == 0 and self.engine_parts > 1, rank == 0 and is_group, has_peers
            log_name = f"{self.record.replica}.rank{rank}"
            setups.append(Setup(record, log_name, self.id, control_port, ports, *roles))
        self._allocate(await self.call_all("prepare", setups, _ACTOR_START_SECONDS))

    @property
    def is_outdated(self) -> bool:
        """Another release started it, so its engine lacks what our gateways count on."""
        return any(report.protocol != ACTOR_PROTOCOL for report in self.reports)

    def launches(
        self, inspection: Inspection, token: str, threads: list[int], config: Config
    ) -> list[Launch]:
        return [
            Launch(
                spec=self.record.spec,
                inspection=inspection,
                token=token,
                gpu=part.gpus / part.ranks,
                nodes=len(self.parts),
                node_rank=rank,
                master_address=self.allocations[0].address,
                master_port=self.allocations[0].master_port,
                threads=threads[rank],
                by_priority=bool(config.tenants),
                withheld=config.variables,
                rpc_port=self.allocations[0].rpc_port,
            )
            for rank, part in enumerate(self.parts)
        ]

    async def poll(self) -> None:
        """Every rank is asked: rank 0 does not notice that another has died."""
        answers = await self.call_all("poll")
        self.reports = [msgspec.json.decode(answer, type=RankReport) for answer in answers]
        for rank, report in enumerate(self.reports):
            if report.problem:
                where, summary = self._where(rank), report.summary
                reason = Reason(Cause.ENGINE_FAILED, (where, report.problem), (where, summary))
                # The loss of another rank's node makes an engine exit, too.
                raise RunFailed(reason, is_certain=report.is_certain and len(self.parts) == 1)

    async def is_downloading(self) -> bool:
        await self.poll()
        return any(report.downloading for report in self.reports)

    async def download(self, launches: Sequence[Launch], seconds: float) -> None:
        """Once on each node."""
        firsts = {part.node: rank for rank, part in reversed(list(enumerate(self.parts)))}
        calls = (self._call(r, "download", [launches[r]], seconds) for r in firsts.values())
        await asyncio.gather(*calls)

    async def vitals(self) -> list[Vitals]:
        return [msgspec.json.decode(one, type=Vitals) for one in await self.call_all("vitals")]

    async def stop(self) -> None:
        """Returns once nothing of it is left on the nodes that can be reached."""
        await asyncio.gather(*map(self._stop_rank, range(len(self.actors))))
        for part, node in zip(self.parts, self.nodes, strict=True):
            if node:
                node.give_back(part.cpus, part.gpus, self._nodes.clock.now())
        with contextlib.suppress(CallFailed):  # or else the controller's sweep does it later
            await self._ray.release(self.id)

    async def read_log(self, rank: int, lines: int) -> str:
        node = self.nodes[rank]
        if node is None or node.problem or rank >= len(self.allocations):
            why = "it is gone" if node is None else node.problem or "it has not started"
            raise CallFailed(f"The log is on {self.parts[rank].node}, and {why}.")
        actor = node.actor or await self._ray.actor_on_node(NodeActor, None, node.info.id)
        return str(await self._ray.call(actor, "read_log", self.allocations[rank].log, lines))

    async def call_all(
        self, method: str, arguments: Sequence[Struct] = (), seconds: float = _SILENT_SECONDS
    ) -> list[Any]:
        """`arguments`: one for each rank, or none."""
        ranks = range(len(self.actors))
        calls = (self._call(rank, method, arguments[rank : rank + 1], seconds) for rank in ranks)
        return await asyncio.gather(*calls)

    async def _call(self, rank: int, method: str, own: Sequence[Struct], seconds: float) -> Any:
        try:
            return await self._ray.call(self.actors[rank], method, *own, seconds=seconds)
        except CallFailed as error:
            raise RunFailed(Cause.ACTOR_FAILED.of(self._where(rank), str(error))) from None

    async def _stop_rank(self, rank: int) -> None:
        node = self.nodes[rank]
        if node is None or not node.info.alive:
            return
        with contextlib.suppress(CallFailed):
            await self._ray.call(self.actors[rank], "stop", seconds=1 if node.problem else 15)
            return
        with contextlib.suppress(CallFailed):
            await self._ray.kill(self.actors[rank])
            keeper = self.reports[rank].keeper_pid if self.reports else None
            if keeper and node.actor and not node.problem:
                await self._ray.call(node.actor, "await_end", keeper, seconds=15)

    def _allocate(self, answers: Sequence[str]) -> None:
        self.allocations = [msgspec.json.decode(answer, type=Allocation) for answer in answers]
        servers = self.allocations[:: self.engine_parts]
        self.urls = tuple(http_url(given.address, given.port) for given in servers)
        pairs = zip(self.parts, self.allocations, strict=True)
        self.parts = tuple(replace(part, cards=given.card_indexes) for part, given in pairs)

    def _where(self, rank: int) -> str:
        return f"of rank {rank} " * (len(self.parts) > 1) + f"on {self.parts[rank].node}"
