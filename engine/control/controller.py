"""Compares the file with what runs, acts on the difference, and tells the gateways."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ...routing.protocol.hosts import is_loopback
from ...routing.protocol.secrets import CLUSTER_TOKEN_VARIABLE
from ...routing.protocol.store_address import NEEDS_STORE
from ...routing.protocol.table import ReplicaEntry, Table
from ...routing.protocol.tenants import expiry_warnings
from ..config.file_watch import FileWatch
from ..config.spec import Config, ModelSpec
from ..node.machine import http_url
from ..node.node_actor import GatewayOrder
from .gateways import Gateways
from .leadership import Leadership
from .model_files import ModelFiles
from .nodes import LiveNode, Nodes
from .notes import ModelNote, Notes, read_notes
from .placer import Placer
from .ray_api import CallFailed, Ray
from .reconciler import Reconciler
from .replica import Context, Options, Replica
from .room.autoscaler import Autoscaler
from .room.groups import read_groups
from .room.spreading import Spreading
from .room.swaps import Swaps
from .run import Run
from .states import IN_THE_TABLE, CannotWork

_TICK_SECONDS = 0.5
_SWEEP_SECONDS = 15.0
# The first plan waits this long for slow nodes and models, so as to see the whole picture.
_SETTLE_SECONDS = 15.0
_RAY_LOST_SECONDS = 15.0
# Gateways redial twice a second, and until then we cannot know of their requests.
_GATHER_SECONDS = 2.0


class Controller:
    def __init__(self, file: FileWatch, options: Options, ray: Ray, leadership: Leadership) -> None:
        """Time is told by `ray.clock`, which also times the calls to Ray."""
        self.file, self.options, self.ray, self.clock = file, options, ray, ray.clock
        self.started = self.clock.now()
        self.has_adopted = self.has_acted = False
        self.gateways = Gateways(self.clock)
        self.nodes = Nodes(
            ray,
            self._specs,
            self._gateway_order,
            not options.is_private,
            self._needs_actor,
            options.control_port,
        )
        self._listening = file.config.gateway
        self._leadership = leadership
        self._files = ModelFiles(self.nodes)
        self._placer = Placer(self.nodes, self._files)
        context = Context(self.clock, options, lambda: self.config, self.gateways, leadership)
        self.metrics = context.metrics
        self.reconciler = Reconciler(self._placer, self._files, context)
        self._swaps = Swaps(self.reconciler, self._placer, self.nodes, self._files, context)
        self._spreading = Spreading(self.reconciler, self._placer, self.nodes)
        self._autoscaler = Autoscaler(
            self.reconciler, self._placer, self._swaps, self.nodes, self._files, context
        )
        self.models = self.reconciler.models
        self._saved = Notes()
        self._saving = asyncio.Lock()
        self._ray_problem = ""
        self._is_winding_down = False
        self._sweep_due = 0.0

    @property
    def config(self) -> Config:
        """Moving every gateway to another port at once would cut all clients off."""
        config, first = self.file.config, self._listening
        return replace(config, gateway=replace(config.gateway, host=first.host, port=first.port))

    def warnings(self) -> list[str]:
        moved = "gateway.host and gateway.port change when `warmgate serve` is started again."
        own = self._ray_problem, self.file.note, moved * (self.config != self.file.config)
        notes = *own, *self._problems_of_sleepers(), *self.nodes.warnings()
        notes += (*self._files.warnings(self._specs()), *self._of_engines())
        notes += tuple(expiry_warnings(self.config.tenants, time.time()))
        return [*filter(None, notes), *self.gateways.warnings()]

    async def run(self, on_reload: Callable[[], None] = lambda: None) -> None:
        """Raises CallFailed when it must join Ray anew."""

        def on_look(was_asked: bool) -> None:
            on_reload()
            if was_asked:
                self.retry_rolls()

        try:
            await self._adopt()
            await asyncio.gather(
                self._keep_publishing(),
                self._keep_acting(),
                self.file.follow(on_look, self._spans_machines),
            )
        finally:
            self.nodes.close()
            for replica in self.reconciler.replicas:
                replica.abandon()

    def retry_rolls(self) -> None:
        for model in self.models.values():
            model.try_again()

    async def restart(self, replica: Replica) -> None:
        self.models[replica.spec.name].is_replacing = True
        replica.restart()
        await self.save_notes()

    async def wind_down(self) -> None:
        """Returns once every replica has finished its requests and stopped."""
        self._is_winding_down = True
        await self.clock.until(lambda: not self.reconciler.replicas or self._ray_problem)

    async def save_notes(self) -> None:
        async with self._saving:
            replicas = self.reconciler.replicas
            notes = Notes(
                {name: model.note() for name, model in self.models.items()},
                self.nodes.drained,
                self.nodes.leaving.intersection(self.nodes.by_id),
                frozenset(r.run.id for r in replicas if r.run and r.is_restarting),
            )
            if notes != self._saved and self._leadership.is_held:
                await self.ray.write_notes(msgspec.json.encode(notes))
                self._saved = notes

    def refuses_gateway_at(self, address: str) -> bool:
        """Its machine would keep a part of the usage to itself."""
        return self.config.keeps_data_locally and not self._is_here(address)

    def _is_here(self, address: str) -> bool:
        return address == self.ray.address or is_loopback(address)

    def _spans_machines(self) -> bool:
        addresses = [link.remote for link in self.gateways.links.values()]
        addresses += [node.info.address for node in self.nodes.alive if self.options.start_gateways]
        return not all(map(self._is_here, addresses))

    async def _adopt(self) -> None:
        notes = await read_notes(self.ray)
        self.nodes.set_drains(notes.drained, notes.leaving)
        self.nodes.groups = read_groups()
        await self.nodes.refresh()
        if self.config.keeps_data_locally and self._spans_machines():
            raise CannotWork(f"{NEEDS_STORE}.")
        runs = await Run.find_all(self.nodes)
        adopted = [run.record.spec for run in runs]
        for spec in (*self._files.as_run(self.config.models, adopted), *adopted):
            running = sum(run.record.spec.name == spec.name for run in runs)
            self.reconciler.model(spec, notes.models.get(spec.name, ModelNote(running)))
        # Of two runs with one id, the sweep frees the other: it was given up, and not released.
        for run in {run.record.replica: run for run in runs}.values():
            replica = self.reconciler.add(run.record.replica, run.record.spec)
            replica.adopt(run)
            if run.id in notes.restarting:
                replica.restart()
        self.has_adopted = True
        if not runs:  # so that the first table already says what is to come
            await self.reconciler.act()
        else:
            await asyncio.sleep(_GATHER_SECONDS)

    async def _keep_acting(self) -> None:
        private = self.options.is_private
        await self.clock.until(self._is_settled, _SETTLE_SECONDS * (10 if private else 1))
        answered = self.clock.now()
        while True:
            try:
                self.nodes.groups = read_groups()
                await self.nodes.refresh()
                self._ray_problem, answered = "", self.clock.now()
                if self._leadership.is_held:
                    await self._act(all_or_none=private and not self.has_acted)
                    self.has_acted = True
            except CallFailed as error:
                self._ray_problem = f"Ray's head does not answer: {error}"
                if not private and self.clock.now() - answered > _RAY_LOST_SECONDS:
                    raise CallFailed(self._ray_problem) from None
            own = self.nodes.by_id.get(self.ray.node_id)
            if not private and not (own and own.info.alive):
                raise CallFailed("The raylet beside the controller has gone")
            self.gateways.changed.set()
            await asyncio.sleep(_TICK_SECONDS)

    def _problems_of_sleepers(self) -> list[str]:
        """A model without replicas has none to carry its reason."""
        return [str(why) for why in map(self._files.problem, self._sleepers()) if why]

    def _of_engines(self) -> list[str]:
        runs = [(r.spec.name, r.run) for r in self.reconciler.replicas if r.run]
        found = {(name, one.warning) for name, run in runs for one in run.reports if one.warning}
        return [f"The engine of {name} {text}. All else is served." for name, text in sorted(found)]

    def _sleepers(self) -> list[ModelSpec]:
        return [m.target for m in self.models.values() if not (m.count or m.is_removed)]

    def _specs(self) -> list[ModelSpec]:
        return [model.target for model in self.models.values()]

    def _is_settled(self) -> bool:
        if self.nodes.unsettled():
            return False
        self._files.refresh(self._specs())
        usable = any(not node.problem for node in self.nodes.by_name.values())
        return not usable or all(map(self._files.was_tried, self._specs()))

    async def _act(self, all_or_none: bool) -> None:
        reconciler, ending = self.reconciler, self._is_winding_down
        # A reload has waited for this already, but the file that we started with has not.
        is_sure = ending or self.file.is_still
        wanted = self._files.as_run(self.config.models, [r.spec for r in reconciler.replicas])
        reconciler.want(() if ending else wanted, remove_others=is_sure)
        await reconciler.act()
        if all_or_none and (problems := self._problems_of_sleepers()):
            raise CannotWork("\n".join(problems))
        await self.save_notes()
        await self._sweep()
        replicas = reconciler.replicas
        self._files.refresh([*(r.spec for r in replicas if r.needs_room), *self._specs()])
        # Room that a model has given up for its own new replica is not for others to take.
        first = {name for name, model in self.models.items() if model.is_replacing}
        self._placer.asleep = self._sleepers()
        await self._autoscaler.collect()
        bookings = self._swaps.review()
        self._autoscaler.review()
        await self._placer.place_waiting(replicas, first, bookings, all_or_none=all_or_none)
        await self._swaps.act()
        if not self.options.is_private:  # whose one node is all that there will be
            await self._autoscaler.act()
            self._spreading.review()

    async def _sweep(self) -> None:
        """Releases what no replica owns: left by an earlier controller, or a failed call."""
        if self.clock.now() >= self._sweep_due:
            owned = {r.run.id for r in self.reconciler.replicas if r.run}
            for run in set(await self.ray.reserved_runs()) - owned:
                await self._leadership.until_held()
                await self.ray.release(run)
            self._sweep_due = self.clock.now() + _SWEEP_SECONDS

    def _needs_actor(self, node: LiveNode) -> bool:
        return self.options.start_gateways or self._autoscaler.keeps(node)

    def _gateway_order(self, node: LiveNode) -> GatewayOrder | None:
        options, settings = self.options, self.config.gateway
        if not options.start_gateways:
            return None
        return GatewayOrder(
            controller=http_url(self.ray.address, options.control_port),
            host=settings.host,
            # Several raylets on one machine cannot all have the port.
            port=settings.port if self.nodes.is_first_at_its_address(node) else 0,
            no_auth=options.no_auth,
            secrets={
                **options.tracing,
                **options.gateway_secrets,
                CLUSTER_TOKEN_VARIABLE: "\n".join(options.tokens),
            },
            control_port=options.control_port,
            tenants_only=options.tenants_only,
        )

    async def _keep_publishing(self) -> None:
        while True:
            self.gateways.changed.clear()
            self.gateways.publish(self._table())
            await self.gateways.changed.wait()

    def _table(self) -> Table:
        models, replicas = [], []
        for model in self.models.values():
            own, spec = model.replicas, model.wanted
            models.append(model.entry(self.gateways, self._files.max_length(model.target)))
            replicas += [e for r in own if r.state in IN_THE_TABLE for e in _entries(r, spec)]
        urls = {link.peer_url(self.ray.address) for link in self.gateways.links.values()}
        table = self.config.table(self.file.name, self.file.note)
        return replace(
            table, models=tuple(models), replicas=tuple(replicas), peers=tuple(sorted(urls))
        )


def _entries(replica: Replica, wanted: ModelSpec) -> list[ReplicaEntry]:
    """Each data-parallel rank has a cache of its own, so gateways see it as a replica."""
    entry = ReplicaEntry(
        replica.id,
        replica.url,
        wanted.max_requests,
        model=wanted.name,
        weights=replica.spec.weights,
        draining=not replica.is_ready,
        version=replica.spec.version,
        adapter_slots=replica.spec.adapter_slots,
    )
    ports = [given.cache_port for given in replica.run.allocations] if replica.run else []
    cache_ports = defaultdict(int, enumerate(ports))
    if len(replica.urls) == 1:
        return [replace(entry, cache_port=cache_ports[0])]
    ranks = enumerate(replica.urls)
    return [
        replace(entry, id=f"{entry.id}.{n}", url=url, group=entry.id, cache_port=cache_ports[n])
        for n, url in ranks
    ]
