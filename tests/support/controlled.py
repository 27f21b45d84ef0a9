"""The real controller on a fake Ray, with a stand-in gateway, in virtual time."""

import asyncio
from collections import Counter

import msgspec

from tests.support.fake_ray import FakeCluster, FakeRay
from tests.support.virtual_time import now
from warmgate.engine.config.spec import Config
from warmgate.engine.control import views
from warmgate.engine.control.controller import Controller
from warmgate.engine.control.leadership import Leadership
from warmgate.engine.control.ray_api import CallFailed
from warmgate.engine.control.replica import Options
from warmgate.engine.control.run import RunFailed
from warmgate.routing.protocol.table import (
    Figures,
    GatewayReport,
    ModelReport,
    ReplicaReport,
    Table,
)


def model(name="m", version=1, load_seconds=3, broken=False, **keys):
    options = {"sim_load_seconds": load_seconds} | ({"block_size": "x"} if broken else {})
    usual = {"name": name, "source": name, "engine": "sim", "engine_args": options}
    return usual | {"env": {"VERSION": str(version)}} | keys


class File:
    """As the controller sees a `FileWatch`."""

    config, name, note, is_valid, is_still = Config(), "", "", True, True

    async def follow(self, on_look, spans_machines):
        pass


class Controlled:
    def __init__(self, *gpus, seed=0, is_private=False):
        """A head that holds no replica, and a worker for each number of GPUs."""
        self.cluster, self.file, self.is_private = FakeCluster(seed), File(), is_private
        self.cluster.add("head", cpus=0)
        self.workers = [self.cluster.add(gpus=count) for count in gpus]
        self.controller = self._running = None
        self.table, self.tables = Table(), []
        self.on_table = lambda before, after: None
        self.load = Counter()  # requests, by model
        self.reported = {}  # fields of the gateway's report on a replica, by URL
        self.is_gateway_heard, self.gateway_warnings = True, ()
        self.start_gateways, self.gateway_at = True, "head"
        self.is_sick = lambda engine: False  # then the gateway ejects it
        self._ejected_at, self._arrivals = {}, Counter()
        self._errors = []
        asyncio.get_running_loop().set_task_factory(self._task)
        self._reporting = asyncio.create_task(self._report())

    def write(self, *models, **sections):
        self.file.config = msgspec.convert({"models": models, **sections}, Config)

    async def serve(self, *models, **sections):
        """Returns once the replicas that the file asks for serve."""
        self.write(*models, **sections)
        await self.start()
        wanted = sum(spec.scaling.min for spec in self.file.config.models)
        await self.until(lambda: self.controller.has_acted and len(self.serving()) == wanted)
        await self.run_for(2)
        return self

    async def start(self):
        """Kills the controller first, if there is one."""
        self.kill()
        ray = FakeRay(self.cluster)
        await (leadership := Leadership(ray, is_needed=not self.is_private)).take()
        options = Options(8001, ("token",), self.is_private, self.start_gateways, True, {})
        self.controller = Controller(self.file, options, ray, leadership)
        gateways, publish = self.controller.gateways, self.controller.gateways.publish
        gateways.publish = lambda table: (publish(table), self._take(table))
        work = [self.controller.run()] + ([] if self.is_private else [leadership.keep()])
        self._running = list(map(asyncio.create_task, work))
        await self.until(lambda: self.controller.has_adopted)

    def kill(self):
        for task in self._running or ():
            task.cancel()
        for request in list(self.cluster.requests):  # they end with their driver
            self.cluster.cancel(request)
        self.controller = None

    def requested(self):
        return [bundle for one in self.cluster.requests.values() for bundle in one.bundles]

    async def until(self, condition, seconds=120):
        deadline = now() + seconds
        while not (found := condition()):
            assert now() < deadline, self.controller and self.status()
            await self.run_for(0.1)
        return found

    async def run_for(self, seconds):
        await asyncio.sleep(seconds)
        if self._errors:
            raise self._errors[0]

    async def pause(self, seconds):
        """As by SIGSTOP with calls under way, whose timers then fire before their answers."""
        self.cluster.silent_until = now() + 0.6 + seconds + 0.2
        await asyncio.sleep(0.6)
        asyncio.get_running_loop().jump(seconds)
        await self.run_for(0.3)

    def drain(self, *nodes, leaving=()):
        names, ids = frozenset(n.name for n in nodes), frozenset(n.id for n in leaving)
        self.controller.nodes.set_drains(names, ids)

    def status(self):
        return views.status(self.controller)

    def model(self, name="m"):
        return next((one for one in self.status().models if one.name == name), None)

    def replicas(self, **wanted):
        found = self.status().replicas
        return [r for r in found if all(getattr(r, key) == one for key, one in wanted.items())]

    def entry(self, name="m"):
        return next(one for one in self.table.models if one.name == name)

    def serving(self, name=None):
        """The engines that a request could reach now."""
        urls = {entry.url for entry in self.table.replicas if not entry.draining}
        return [one for one in self.cluster.engines(name) if one.url in urls and one.serves]

    def versions(self, name="m"):
        return sorted(int(one.launch.spec.env["VERSION"]) for one in self.serving(name))

    def fewest_listed(self, name="m"):
        """In any table since `tables` was cleared."""
        return min(sum(r.model == name and not r.draining for r in t.replicas) for t in self.tables)

    def _take(self, table):
        if table != self.table:
            before, self.table = self.table, table
            self.tables.append(table)
            self.on_table(before, table)

    async def _report(self):
        while True:
            await asyncio.sleep(0.5)
            if not (self.controller and self.is_gateway_heard):
                continue
            working = [engine for engine in self.serving() if not engine.is_stalled]
            counts = Counter(engine.launch.spec.name for engine in working)
            replicas, urls = {}, {engine.url for engine in working}
            sick = (engine.url for engine in working if self.is_sick(engine))
            self._ejected_at = {url: self._ejected_at.get(url, now()) for url in sick}
            self._arrivals += self.load
            for entry in self.table.replicas:
                state = "serving" if entry.url in urls else "suspect"
                own = -(-self.load[entry.model] // counts[entry.model]) if entry.url in urls else 0
                fields = {"state": "draining" if entry.draining else state, "own": own}
                if since := self._ejected_at.get(entry.url):
                    fields |= {"ejected": "fails its requests", "outlier_seconds": now() - since}
                fields |= self.reported.get(entry.url, {})
                replicas[entry.url] = ReplicaReport(figures=Figures(), **fields)
            models = {
                name: ModelReport(0 if counts[name] else load, self._arrivals[name])
                for name, load in self.load.items()
            }
            self.report = GatewayReport(
                "head",
                8000,
                1,
                True,
                0,
                replicas,
                models,
                self.gateway_warnings,
            )
            self.controller.gateways.hear(self, self.gateway_at, self.report)

    def _task(self, loop, coroutine, **options):
        """A task of the controller that crashes would go unnoticed."""

        def note(task):
            if task.cancelled() or (error := task.exception()) is None:
                return
            if not isinstance(error, CallFailed | RunFailed) or task in self._running:
                self._errors.append(error)

        task = asyncio.Task(coroutine, loop=loop, **options)
        task.add_done_callback(note)
        return task
