"""Compares the file with what runs, acts on the difference, and tells the gateways."""

import asyncio
import itertools
import re
import time
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ..routing.table import ModelEntry, ReplicaEntry, Table
from ..routing.tokens import CLUSTER_TOKEN_VARIABLE
from . import ray_calls
from .gateways import GatewayLink, Gateways
from .inspections import Inspections
from .lease import Lease
from .machine import http_url
from .node_actor import GatewayOrder
from .nodes import LiveNode, Nodes
from .placer import Placer
from .ray_calls import CallFailed
from .replica_life import ReplicaLife, Surroundings
from .replica_run import Run
from .spec import Config, ModelSpec
from .status import NodeStatus, PartStatus, ReplicaStatus, Status

_TICK_SECONDS = 0.5
_SWEEP_SECONDS = 15.0
# The first plan waits this long for slow nodes and models, so as to see the whole picture.
_SETTLE_SECONDS = 15.0


class Options(Struct, frozen=True):
    control_port: int
    tokens: tuple[str, ...]
    is_private: bool
    start_gateways: bool
    no_auth: bool
    gateway_secrets: Mapping[str, str]


def engine_of(spec: ModelSpec) -> ModelSpec:
    """The spec without the keys that a running engine does not care about."""
    return replace(spec, replicas=1, max_requests=1, policy=None)


class Controller:
    def __init__(self, config: Config, options: Options, lease: Lease) -> None:
        self.config = config
        self.replicas: dict[str, ReplicaLife] = {}
        self.gateways = Gateways()
        self.nodes = Nodes(lambda: self.config.models, self._gateway_order, not options.is_private)
        self._options = options
        self._lease = lease
        self._address = ray_calls.own_address()
        self._inspections = Inspections(self.nodes)
        self._placer = Placer(self.nodes, self._inspections)
        self._around = Surroundings(
            ",".join(options.tokens), options.control_port, config.engine_ports
        )
        self._around.changed = self.gateways.changed.set
        self._stopping: set[asyncio.Task[None]] = set()
        self._ray_problem = ""
        self._started = time.monotonic()
        self._sweep_due = 0.0

    async def run(self) -> None:
        await self.nodes.refresh()
        for run in await Run.find_all(self.nodes):
            life = ReplicaLife(run.record.replica, run.record.spec, self._around)
            self.replicas[life.id] = life
            life.adopt(run)
        self._match_file()
        try:
            await asyncio.gather(self._keep_publishing(), self._keep_acting())
        finally:
            self.nodes.close()
            for replica in self.replicas.values():
                replica.abandon()

    async def _keep_acting(self) -> None:
        private = self._options.is_private
        deadline = time.monotonic() + _SETTLE_SECONDS * (10 if private else 1)
        while not self._is_settled() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for first in itertools.chain([True], itertools.repeat(False)):
            try:
                await self.nodes.refresh()
                self._ray_problem = ""
                if self._lease.is_held:
                    await self._act(all_or_none=first and private)
            except CallFailed as error:
                self._ray_problem = f"Ray's head does not answer: {error}"
            self.gateways.changed.set()
            await asyncio.sleep(_TICK_SECONDS)

    def _is_settled(self) -> bool:
        if not self.nodes.is_settled():
            return False
        self._inspections.refresh(self.config.models)
        usable = any(not node.problem for node in self.nodes.by_name.values())
        return not usable or all(self._inspections.get(spec) for spec in self.config.models)

    async def _act(self, all_or_none: bool) -> None:
        self._match_file()
        await self._sweep()
        self._inspections.refresh(self.config.models)
        replicas = list(self.replicas.values())
        await self._placer.place_waiting(replicas, all_or_none=all_or_none)
        if not self._options.is_private:
            await self._placer.tell_autoscaler(replicas)

    async def _sweep(self) -> None:
        """Releases what no replica owns: left by an earlier controller, or a failed call."""
        if time.monotonic() >= self._sweep_due:
            owned = {r.run.record.run for r in self.replicas.values() if r.run}
            for run in set(await ray_calls.reserved_runs()) - owned:
                await ray_calls.release(run)
            self._sweep_due = time.monotonic() + _SWEEP_SECONDS

    def _match_file(self) -> None:
        self.replicas = {id: r for id, r in self.replicas.items() if r.state != "stopped"}
        unwanted = [r for r in self.replicas.values() if r.state != "stopping"]
        for spec in self.config.models:
            kept = [r for r in unwanted if engine_of(r.spec) == engine_of(spec)][: spec.replicas]
            unwanted = [replica for replica in unwanted if replica not in kept]
            for _ in range(spec.replicas - len(kept)):
                life = ReplicaLife(self._new_id(spec), spec, self._around)
                self.replicas[life.id] = life
        for replica in unwanted:
            replica.state = "stopping"
            self._stopping.add(task := asyncio.create_task(replica.stop()))
            task.add_done_callback(self._stopping.discard)

    def _new_id(self, spec: ModelSpec) -> str:
        stem = re.sub(r"[^A-Za-z0-9._-]+", "-", spec.name.rstrip("/").rpartition("/")[2])[:60]
        ids = (f"{stem.strip('-.') or 'model'}-{number}" for number in itertools.count())
        return next(id for id in ids if id not in self.replicas)

    def _gateway_order(self, node: LiveNode) -> GatewayOrder | None:
        options, settings = self._options, self.config.gateway
        if not options.start_gateways:
            return None
        return GatewayOrder(
            controller=http_url(self._address, options.control_port),
            host=settings.host,
            # Several raylets on one machine cannot all have the port.
            port=settings.port if self.nodes.is_first_at_its_address(node) else 0,
            no_auth=options.no_auth,
            secrets={**options.gateway_secrets, CLUSTER_TOKEN_VARIABLE: ",".join(options.tokens)},
            control_port=options.control_port,
        )

    async def _keep_publishing(self) -> None:
        while True:
            self.gateways.changed.clear()
            self.gateways.publish(self._table())
            await self.gateways.changed.wait()

    def _table(self) -> Table:
        models, replicas = [], []
        for spec in self.config.models:
            own = [r for r in self.replicas.values() if r.spec.name == spec.name]
            ready = [r for r in own if r.state == "ready"]
            # An engine's last lines are for the operator, not for clients.
            reasons = (f"{r.id} is {r.state}. {r.reason.split(' Its last lines:')[0]}" for r in own)
            reason = "" if ready else next(reasons, "").strip()
            models.append(ModelEntry(spec.name, reason, spec.policy))
            replicas += [
                ReplicaEntry(r.id, r.run.url, spec.max_requests)
                for r in ready
                if r.run and r.run.url
            ]
        peers = {link.peer_url(self._address) for link in self.gateways.links}
        gateway, routing = self.config.gateway, self.config.routing
        return Table(
            gateway, routing, tuple(models), tuple(replicas), tuple(sorted(filter(None, peers)))
        )

    def status(self) -> Status:
        links = [link for link in self.gateways.links if link.report]
        nodes = []
        for node in self.nodes.by_name.values():
            link = next((link for link in links if self._is_on(link, node)), None)
            if link:
                links.remove(link)
            nodes.append(self._node_status(node, link))
        nodes += [
            NodeStatus(link.remote, link.url(self._address), link.report.ready, "", link.remote)
            for link in links
            if link.report
        ]
        replicas = [_replica_status(replica) for replica in self.replicas.values()]
        return Status(nodes, replicas, [*filter(None, [self._ray_problem]), *self.nodes.warnings()])

    def is_reachable(self, replica_id: str) -> bool:
        """From every gateway that follows us."""
        reports = [link.report for link in self.gateways.links]
        return all(report and replica_id in report.serving for report in reports)

    def _is_on(self, link: GatewayLink, node: LiveNode) -> bool:
        assert link.report
        if node.report and node.report.gateway_pid:
            return link.report.pid == node.report.gateway_pid and link.remote == node.ray.address
        remote = self._address if link.remote in ("127.0.0.1", "::1") else link.remote
        return remote == node.ray.address and node.ray.alive

    def _why_no_gateway(self, node: LiveNode) -> str:
        assert node.report
        is_overdue = min(node.report.gateway_seconds, time.monotonic() - self._started) > 20
        if node.report.gateway_problem or not is_overdue:
            return node.report.gateway_problem
        where = f"{self._address} port {self._options.control_port}"
        return f"its gateway runs, but does not reach the controller at {where}. Open that port"

    def _node_status(self, node: LiveNode, link: GatewayLink | None) -> NodeStatus:
        return NodeStatus(
            name=node.name,
            gateway=link.url(self._address) if link else None,
            ready=bool(link and link.report and link.report.ready),
            reason=node.problem or ("" if link else self._why_no_gateway(node)),
            address=node.ray.address,
            cpus=node.ray.cpus,
            gpus=node.ray.gpus,
            gateway_pid=link.report.pid if link and link.report else None,
        )


def _replica_status(replica: ReplicaLife) -> ReplicaStatus:
    run, parts = replica.run, []
    for rank, part in enumerate(run.parts if run else ()):
        assert run
        seat = run.seats[rank] if run.seats else None
        pid = run.reports[rank].pid if run.reports else None
        cards, actor_pid = (seat.cards, seat.actor_pid) if seat else ((), None)
        parts.append(PartStatus(part.node, pid, part.gpus, cards, actor_pid))
    return ReplicaStatus(
        replica.id,
        replica.spec.name,
        replica.state,
        replica.reason,
        run.url if run else None,
        parts,
        replica.restarts,
        replica.last_failure,
    )
