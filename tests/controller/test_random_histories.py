"""Seeded sequences of edits and faults, through the real controller, against its invariants."""

import asyncio
import itertools
import math
import random

import pytest

from tests.support.controlled import Controlled, model
from tests.support.virtual_time import in_virtual_time, now
from tests.support.waiting import thorough

pytestmark = pytest.mark.slow

SHAPES = [{"gpu": 1}, {"gpu": 1}, {"gpu": 0.5}, {"gpu": 0.3}, {"tensor_parallel": 2}, {"gpu": 0}]
NOTICE_SECONDS = 3  # for the controller to learn of room that it has not itself made for a roll


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        gpus = [self.random.choice([1, 1, 2, 4]) for _ in range(self.random.randint(1, 3))]
        self.world = Controlled(*gpus, seed=seed)
        self.world.on_table = self.check_who_left
        self.cluster, self.models, self.versions = self.world.cluster, {}, itertools.count(1)
        self.drained, self.leaving, self.restarted = set(), set(), set()
        self.nodes_changed_at = 0
        self.sick, self.log = set(), []
        self.world.is_sick = self.sick.__contains__
        self._watching = asyncio.create_task(self.watch())

    @property
    def workers(self):
        return [node for node in self.cluster.nodes[1:] if node.answers]

    def some(self, things):
        return self.random.sample(things := list(things), min(1, len(things)))

    # What can happen.

    def edit(self):
        name, draw = self.random.choice("abc"), self.random
        scaled = {"min": draw.randint(0, 1), "max": 3, "target_requests": 2, "down_seconds": 10}
        keys = {"replicas": draw.choice([1, 1, 2, 2, 3, scaled]), **draw.choice(SHAPES)}
        broken, seconds = draw.random() < 0.15, draw.choice([1, 5, 20])
        self.models[name] = model(name, next(self.versions), seconds, broken, **keys)

    def roll(self):
        for name in self.some(self.models):
            self.models[name]["env"] = {"VERSION": str(next(self.versions))}

    def resize(self):
        for name in self.some(self.models):
            self.models[name]["replicas"] = self.random.randint(1, 4)

    def remove(self):
        for name in self.some(self.models):
            del self.models[name]

    def change_load(self):
        self.world.load[self.random.choice("abc")] = self.random.choice([0, 0, 1, 6])

    def kill_engine(self):
        for rank in self.some(rank for rank in self.cluster.ranks if rank.is_running):
            rank.stop()

    def stall_engine(self):
        for engine in self.some(self.world.serving()):
            engine.is_stalled = True

    def sicken_engine(self):
        for engine in self.some(self.world.serving()):
            self.sick.add(engine)
            self.world.load[engine.launch.spec.name] = 1
            self.world.reported[engine.url] = {"outlier_seconds": 500}

    async def pause_controller(self):
        await self.world.pause(self.random.choice([3, 40]))

    def kill_actor(self):
        for actor in self.some(a for a in self.cluster.actors.values() if a.alive):
            actor.kill()

    def lose_node(self):
        for node in self.some(self.workers):
            self.cluster.lose(node)

    def reboot_node(self):
        for node in self.some(self.workers):
            self.cluster.lose(node)
            self.cluster.add(node.name, gpus=node.gpus)

    def add_node(self):
        self.cluster.add(gpus=self.random.choice([1, 2]))

    async def drain_or_undo(self):
        chosen = self.leaving if self.random.random() < 0.3 else self.drained
        chosen ^= set(self.some(self.workers))
        self.world.drain(*self.drained, leaving=self.leaving)
        await self.world.controller.save_notes()

    async def restart_replica(self):
        for replica in self.some(self.world.controller.reconciler.replicas):
            self.restarted.add(replica.url)
            await self.world.controller.restart(replica)

    async def restart_controller(self):
        await self.world.start()

    async def step(self):
        events = [self.edit, self.edit, self.roll, self.roll, self.resize, self.remove]
        events += [self.change_load, self.kill_engine, self.stall_engine, self.kill_actor]
        events += [self.lose_node, self.reboot_node, self.add_node, self.drain_or_undo]
        events += [self.sicken_engine, self.pause_controller]
        event = self.random.choice([*events, self.restart_replica, self.restart_controller])
        if waiting := event():
            await waiting
        if event in (
            self.reboot_node,
            self.add_node,
            self.drain_or_undo,
            self.kill_actor,
            self.pause_controller,
        ):
            self.nodes_changed_at = now() + 6  # a node whose actor has died is asked again by then
        self.world.write(*self.models.values())
        self.log.append(f"{now():.1f} {event.__name__} {self.models}")
        await self.world.run_for(self.random.choice([0, 0.3, 1, 3, 8, 25]))

    # What must hold.

    def has_room(self, spec):
        """Worked out apart from the product's placement."""
        closed = {node.name for node in self.drained}
        usable = [n for n in self.workers if n.name not in closed and n not in self.leaving]
        free = [self.cluster.free(node)[1] for node in usable]
        if spec.ranks > 1:
            return sum(cards.count(1) for cards in free) >= spec.ranks
        return any(max(cards) >= spec.gpu for cards in free)

    def is_room_news(self, name):
        others = [r for r in self.cluster.ranks if not (r.launch and r.launch.spec.name == name)]
        times = self.nodes_changed_at, *(rank.slot.released_at for rank in others)
        return any(now() - NOTICE_SECONDS < time < math.inf for time in times)

    async def watch(self):
        while True:
            await asyncio.sleep(0.5)
            self.check_gpus()

    def check_gpus(self):
        assert not self.cluster.overasked, "it asked Ray for GPUs that are not there"
        running = [rank for rank in self.cluster.ranks if rank.is_running]
        for node in self.workers:
            for card in range(node.gpus):
                here = [r.launch.gpu for r in running if r.node is node and card in r.slot.cards]
                assert sum(here) <= 1.0001, f"engines overfill card {card} of {node.name}"

    def check_who_left(self, before, after):
        """Below the wanted number, a healthy replica goes only alone, and only for lack of room."""
        listed = {entry.url for entry in after.replicas if not entry.draining}
        left = {entry.url for entry in before.replicas if not entry.draining} - listed
        for name, own in self.world.controller.models.items():
            gone = [r for r in own.replicas if r.url in left - self.restarted and r.is_leaving]
            gone = [r for r in gone if not any(node.is_leaving for node in r.nodes)]
            for replica in [r for r in gone if r.gives_way_to]:
                assert len(own.holders) >= own.wanted.scaling.min, f"{name} gave up its `min`"
                gone.remove(replica)
            serving = sum(entry.model == name for entry in after.replicas if entry.url in listed)
            if not gone or serving >= own.count:
                continue
            assert self.is_room_news(name) or not self.has_room(own.target), f"{name} had room"
            assert len(gone) == 1, f"several of {name} went at once"
            assert serving or own.stale, f"a drain or a replacement took the last of {name}"
            starting = [r for r in own.replicas if r.run and not (r.is_ready or r.has_served)]
            assert not starting, f"one of {name} went while another was starting"

    def lacking(self):
        """The models that are not as the file has them."""
        for spec in self.world.file.config.models:
            wanted = -(-self.world.load[spec.name] // spec.target_requests)
            count = max(spec.scaling.min, min(spec.scaling.max, wanted))
            engines = self.cluster.engines(spec.name)
            is_right = all(e.launch.spec.runs_like(spec) and not e.is_stalled for e in engines)
            if not (is_right and len(engines) == len(self.world.serving(spec.name)) == count):
                yield spec

    def is_as_the_file_says(self):
        names = {engine.launch.spec.name for engine in self.cluster.engines()}
        is_tidy = len(self.cluster.groups) == len(self.cluster.engines())
        return is_tidy and names <= self.models.keys() and not any(self.lacking())

    async def settle(self):
        for one in self.models.values():
            one["engine_args"].pop("block_size", None)
        self.world.write(*self.models.values())
        # First on the cluster as it is: a model may fall short only where there is no room.
        await self.world.until(lambda: not any(map(self.has_room, self.lacking())), 400)
        for _ in range(3):
            self.cluster.add(gpus=8)
        await self.world.until(self.is_as_the_file_says, 400)
        closed = {node.name for node in self.drained}
        ranks = [rank for rank in self.cluster.ranks if rank.launch]
        await self.world.until(
            lambda: not any(r.is_running and r.node.name in closed for r in ranks), 200
        )


class CrowdedHistory(History):
    """Five models that sleep when they can, with load that shifts at every step."""

    def edit(self):
        for name in [name for name in "abcde" if name not in self.models] or self.some("abcde"):
            scaled = {"min": 0, "max": 2, "target_requests": 2, "down_seconds": 300}
            shape = self.random.choice(SHAPES[:-1])
            self.models[name] = model(name, next(self.versions), replicas=scaled, **shape)

    resize = edit

    def add_node(self):
        if not self.workers:
            super().add_node()

    async def step(self):
        self.world.load[self.random.choice("abcde")] = self.random.choice([0, 1, 1, 6])
        await super().step()

    async def settle(self):
        """Before there is room for all, each gets its turn."""
        self.drained, self.leaving = set(), set()
        self.world.drain()
        self.add_node()
        self.edit()
        self.world.write(*self.models.values())
        self.world.load.update("abcde")
        for spec in self.world.file.config.models:
            if spec.ranks <= sum(node.gpus for node in self.workers):
                await self.world.until(lambda name=spec.name: self.world.serving(name), 200)
        await super().settle()


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        *((History, seed) for seed in range(12)),
        *((CrowdedHistory, seed) for seed in (0, 51)),
        *(thorough(History, seed) for seed in range(12, 300)),
        *(thorough(CrowdedHistory, seed) for seed in range(1, 100) if seed != 51),
    ],
)
@in_virtual_time
async def test_any_history_keeps_the_invariants_and_ends_at_the_file(kind, seed):
    history = kind(seed)
    try:
        history.edit()
        history.world.write(*history.models.values())
        await history.world.start()
        for _ in range(25):
            await history.step()
        await history.settle()
    finally:
        print(*history.log, sep="\n")
