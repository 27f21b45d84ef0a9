"""A Ray cluster in memory, with stand-ins for our actors and their engines.

tests/cluster/test_ray_contract.py holds it to the real one.
"""

import asyncio
import itertools
import math
import random
import signal
from dataclasses import dataclass, field

import msgspec

from tests.support.virtual_time import now
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.control.clock import Clock
from warmgate.engine.control.ray_api import CallFailed, Ray, RayNode
from warmgate.engine.decisions.fleet.health import Vitals
from warmgate.engine.decisions.models.facts import Inspection, ModelFacts
from warmgate.engine.decisions.vllm.versions import GPU_VERSION
from warmgate.engine.node.find_vllm import Vllm
from warmgate.engine.node.kept_process import describe_exit
from warmgate.engine.node.launch import Launch
from warmgate.engine.node.node_actor import NodeActor, NodeQuestion, NodeReport
from warmgate.engine.node.node_probe import ACTOR_PROTOCOL
from warmgate.engine.node.rank_actor import Allocation, RankActor, RankReport, Setup
from warmgate.engine.node.state_actor import StateActor

MISSED_SECONDS = 15  # until Ray gives up on a node
LAG_SECONDS = 0.7  # until it shows room that was given back
DOWNLOAD_SECONDS = 20
FOLDER, LARGE = "/models/m", "large"  # sources: one that a node may lack, and one of 40 GB
LOG = "a line of the engine's log, which speaks of SIGKILL"
HUB = {"missing": Inspection(problem="404"), "experts": Inspection(ModelFacts(has_experts=True))}


def to_json(value):
    return msgspec.json.encode(value).decode()


@dataclass(eq=False)
class Node:
    id: str
    name: str
    cpus: float
    gpus: int
    lost_at: float = math.inf
    start_seconds: float = 0.3  # of an actor
    downloads: dict = field(default_factory=dict)  # source -> when it ends
    group: str = ""
    accelerator: str | None = None
    card_gib: float | None = None
    resources: dict = field(default_factory=dict)  # besides CPUs and GPUs
    has_folder: bool = True
    vllm: str = GPU_VERSION
    was_shut_down: bool = False
    release: str = "0"  # that is installed
    gateway_pid: int | None = None
    actors_made: list = field(default_factory=list)  # when

    @property
    def answers(self):
        return now() < self.lost_at

    @property
    def alive(self):
        return now() < self.lost_at + MISSED_SECONDS and not self.was_shut_down


@dataclass(eq=False)
class Slot:
    """A bundle that has been granted."""

    node: Node
    cpus: float
    gpus: float
    cards: tuple
    released_at: float = math.inf


@dataclass
class Request:
    bundles: list
    not_on: list
    slots: list = field(default_factory=list)


class FakeActor:
    def __init__(self, node, instance, slot=None):
        self.node, self.instance, self.slot = node, instance, slot
        self.starts_at, self.is_killed = now() + node.start_seconds, False

    @property
    def alive(self):
        return self.node.alive and not self.is_killed

    def kill(self):
        self.is_killed = True
        if isinstance(self.instance, FakeRank):
            self.instance.stop()


class FakeCluster:
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.nodes, self.actors, self.groups, self.ranks = [], {}, {}, []
        self.notes, self.requests = b"", {}
        self.refused = None  # by an autoscaler, if there is one
        self.silent_until = 0.0  # answers are held back
        self.overasked = []  # reservations that were refused though their nodes work
        self._slots, self._ports = [], itertools.count(21000)

    def add(self, name=None, cpus=4, gpus=0):
        number = len(self.nodes)
        self.nodes.append(Node(f"{number:06}id", name or f"node{number}", cpus, gpus))
        return self.nodes[-1]

    def lose(self, node):
        node.lost_at = min(node.lost_at, now())

    def shut_down(self, node):
        self.lose(node)
        node.was_shut_down = True

    def pending(self):
        """The requests that are left, once those that fit have been granted."""
        for request in [one for one in self.requests.values() if not one.slots]:
            for bundle in request.bundles:
                others = bundle.keys() - {"CPU", "GPU"}
                nodes = (n for n in self.nodes if n.id not in request.not_on)
                slots = (self.grant(bundle, n) for n in nodes if others <= n.resources.keys())
                request.slots.append(next(filter(None, slots), None))
            if not all(request.slots):
                for slot in filter(None, request.slots):
                    slot.released_at = -math.inf
                request.slots = []
        return {id: one for id, one in self.requests.items() if not one.slots}

    def cancel(self, request):
        for slot in self.requests.pop(request).slots:
            slot.released_at = now()

    def node(self, id):
        return next(node for node in self.nodes if node.id == id)

    def engines(self, model=None):
        """The first rank of each that runs."""
        running = (rank for rank in self.ranks if rank.is_running and not rank.launch.is_headless)
        return [rank for rank in running if model in (None, rank.launch.spec.name)]

    def free(self, node, lag=0):
        """Its CPUs, and the share of each card."""
        self._slots = [slot for slot in self._slots if slot.released_at > now() - LAG_SECONDS]
        slots = [s for s in self._slots if s.node is node and s.released_at > now() - lag]
        taken = [sum(min(s.gpus, 1) for s in slots if c in s.cards) for c in range(node.gpus)]
        return node.cpus - sum(s.cpus for s in slots), [round(1 - share, 4) for share in taken]

    def grant(self, bundle, node):
        """Whole GPUs get the first free cards, and a share the card where it fits most tightly."""
        cpus, gpus = bundle.get("CPU", 0), bundle.get("GPU", 0)
        free_cpus, free = self.free(node)
        fitting = sorted((left, card) for card, left in enumerate(free) if left >= min(gpus, 1))
        if node.answers and cpus <= free_cpus and len(fitting) >= math.ceil(gpus):
            cards = tuple(card for _, card in fitting[: math.ceil(gpus)])
            self._slots.append(Slot(node, cpus, gpus, cards))
            return self._slots[-1]

    def make(self, kind, name, node, slot=None):
        if name in self.actors and self.actors[name].alive:
            return self.actors[name]
        if kind is RankActor:
            self.ranks.append(instance := FakeRank(self, node, slot, next(self._ports)))
        else:
            instance = FakeNodeActor(node) if kind is NodeActor else StateActor(now)
        actor = FakeActor(node, instance, slot)
        if name:
            self.actors[name] = actor
        return actor


class FakeRay(Ray):
    """One driver's connection, on the first node."""

    def __init__(self, cluster):
        self.cluster, self.clock = cluster, Clock()
        self.address, self.node_id = cluster.nodes[0].name, cluster.nodes[0].id

    async def _travel(self, node=None):
        await asyncio.sleep(self.cluster.random.uniform(0.001, 0.03))
        self.cluster.pending()
        if now() < self.cluster.silent_until:
            await asyncio.sleep(self.cluster.silent_until - now())
        while node and not node.answers:
            if not node.alive:
                raise CallFailed("its node has died")
            await asyncio.sleep(0.5)

    async def nodes(self):
        await self._travel()
        listed = []
        for node in self.cluster.nodes:
            cpus, cards = self.cluster.free(node, LAG_SECONDS)
            total, free = (node.cpus, node.gpus), (max(0, cpus), max(0, sum(cards)))
            if not node.alive:
                total = free = 0, 0
            death = "" if node.alive else "it missed its heartbeats"
            facts = node.id, node.name, node.name, 7000, node.alive, death, node.was_shut_down
            listed.append(RayNode(*facts, *total, node.accelerator, *free, node.group))
        return listed

    async def run_python(self, node_id, source):
        await self._travel(node := self.cluster.node(node_id))
        versions = {"warmgate": node.release}
        return to_json({"versions": versions, "broken": {}, "protocol": ACTOR_PROTOCOL})

    async def reserve(self, run, bundles, node_ids):
        nodes = list(map(self.cluster.node, node_ids))
        for _ in range(20):
            await self._travel()
            slots = list(map(self.cluster.grant, bundles, nodes))
            if all(slots):
                self.cluster.groups[run] = slots
                return await self._travel()
            for slot in filter(None, slots):
                slot.released_at = -math.inf
            await asyncio.sleep(0.5)
        if all(node.answers for node in nodes):
            self.cluster.overasked.append((bundles, nodes))
        raise CallFailed("another job may have just taken the room")

    async def release(self, run):
        await self._travel()
        for slot in self.cluster.groups.pop(run, ()):
            slot.released_at = now()
            for actor in self.cluster.actors.values():
                if actor.slot is slot:
                    actor.kill()

    async def reserved_runs(self):
        await self._travel()
        return list(self.cluster.groups)

    async def actor_on_node(self, kind, name, node_id):
        await self._travel()
        return self.cluster.make(kind, name, self.cluster.node(node_id))

    async def actor_in_bundle(self, kind, name, run, index):
        await self._travel()
        if run not in self.cluster.groups:
            raise CallFailed("there is no such placement group")
        slot = self.cluster.groups[run][index]
        return self.cluster.make(kind, name, slot.node, slot)

    async def named_actors(self, prefix=""):
        await self._travel()
        return {n: a for n, a in self.cluster.actors.items() if a.alive and n.startswith(prefix)}

    async def invoke(self, actor, method, *arguments):
        if now() < actor.starts_at:
            await asyncio.sleep(actor.starts_at - now())
        await self._travel(actor.node)
        if not actor.alive:
            raise CallFailed("the actor has died")
        answer = getattr(actor.instance, method)(*arguments)
        return await answer if asyncio.iscoroutine(answer) else answer

    async def kill(self, actor):
        await self._travel()
        actor.kill()

    async def read_notes(self):
        await self._travel()
        return self.cluster.notes

    async def write_notes(self, notes):
        await self._travel()
        self.cluster.notes = notes

    async def request_room(self, bundles, not_on):
        await self._travel()
        id = self.cluster.random.randbytes(8).hex()
        self.cluster.requests[id] = Request(list(bundles), list(not_on))
        return id

    async def granted_on(self, request):
        await self._travel()
        return [slot.node.id for slot in self.cluster.requests[request].slots]

    async def refused(self, requests):
        await self._travel()
        return set(requests) if self.cluster.refused is None else self.cluster.refused & {*requests}

    async def cancel_request(self, request):
        await self._travel()
        self.cluster.cancel(request)


class FakeNodeActor:
    """Its hub lacks the source `missing`, and cannot send `unreachable`."""

    def __init__(self, node):
        self._node, self._release = node, node.release
        node.actors_made.append(now())

    def poll(self, question):
        specs = msgspec.json.decode(question, type=NodeQuestion).specs
        vllm = {
            spec.name: Vllm("/bin/vllm", self._node.vllm) for spec in specs if spec.engine == "vllm"
        }
        found = vllm, 0, self._node.card_gib, 4, 2**40, self._node.gateway_pid, "", 0
        return to_json(NodeReport(*found, release=self._release, protocol=ACTOR_PROTOCOL))

    def inspect(self, specs):
        found = HUB | {
            FOLDER: Inspection(problem="" if self._node.has_folder else "there is no such folder"),
            LARGE: Inspection(ModelFacts(parameters=20 * 10**9)),
        }
        specs = msgspec.json.decode(specs, type=list[ModelSpec])
        return to_json({spec.name: found.get(spec.source, Inspection()) for spec in specs})

    def download(self, spec, control_port):
        source = msgspec.json.decode(spec, type=ModelSpec).source
        if now() >= self._node.downloads.setdefault(source, now() + DOWNLOAD_SECONDS):
            return describe_exit(1) if source == "unreachable" else ""

    def await_end(self, keeper_pid):
        pass

    def stop(self):
        pass


class FakeRank:
    """Like the simulated engine, it loads for `sim_load_seconds` and refuses `block_size: x`."""

    def __init__(self, cluster, node, slot, port):
        self.cluster, self.node, self.slot, self.port = cluster, node, slot, port
        self.url = f"http://{node.name}:{port}"
        self.launch = self.exit_status = None
        self.in_flight = 0
        self.is_stalled = False
        self.protocol = ACTOR_PROTOCOL
        self.busy_cores = 0.0

    @property
    def is_running(self):
        return bool(self.launch) and self.exit_status is None and self.node.answers

    @property
    def serves(self):
        group = self.cluster.groups.get(self.setup.run, ())
        ranks = [rank for rank in self.cluster.ranks if rank.slot in group and rank.is_running]
        return self.is_running and len(ranks) == len(group) and now() >= self.ready_at

    def prepare(self, setup):
        self.setup = msgspec.json.decode(setup, type=Setup)
        cards = tuple(map(str, self.slot.cards)), self.slot.cards
        self.allocation = to_json(Allocation(self.node.name, self.port, 1, *cards, "log", 1, 2))
        return self.allocation

    def describe(self):
        return [self.setup.record, self.allocation, self.launch.token] if self.launch else []

    def start(self, launch):
        self.launch = msgspec.json.decode(launch, type=Launch)
        self.options = self.launch.spec.engine_args
        self.started_at = now()
        self.ready_at = now() + self.options.get("sim_load_seconds", 3)

    def poll(self):
        if not self.launch:
            return to_json(RankReport(protocol=self.protocol))
        if self.options.get("block_size") == "x":
            self.ready_at = math.inf
            self.exit_status = 2 if now() > self.started_at + 1 else None
        summary = "" if self.exit_status is None else describe_exit(self.exit_status)
        report = RankReport(
            protocol=self.protocol,
            ready=now() >= self.ready_at,
            problem=summary and f"{summary}. Its last lines:\n{LOG}",
            summary=summary,
            is_certain=self.exit_status != -signal.SIGKILL,
            pid=self.port,
        )
        return to_json(report)

    def requests(self):
        return self.in_flight

    def vitals(self):
        return to_json(Vitals(self.busy_cores * now(), progress=0 if self.is_stalled else now()))

    def stop(self):
        if self.exit_status is None:
            self.exit_status = -signal.SIGKILL
