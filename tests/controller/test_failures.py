"""Engines that die or stand still, through the real controller, in virtual time."""

import itertools

import pytest

from tests.support.controlled import Controlled, model
from tests.support.virtual_time import in_virtual_time


@in_virtual_time
async def test_an_engine_that_keeps_failing_is_started_ever_less_often():
    world = Controlled(1)
    world.write(model(broken=True))
    await world.start()
    await world.run_for(300)
    starts = [rank.started_at for rank in world.cluster.ranks if rank.launch]
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert gaps[0] < 4 and all(60 < gap < 64 for gap in gaps[-2:])


@in_virtual_time
async def test_an_engine_that_never_produces_anything_is_given_up():
    world = Controlled(1)
    world.write(model(load_seconds=1000, start_seconds=50))
    await world.start()
    await world.until(lambda: any("within 50 s" in r.last_failure for r in world.replicas()), 55)


@in_virtual_time
async def test_stuck_engines_are_killed_one_at_a_time():
    world = await Controlled(2).serve(model(replicas=2))
    world.tables.clear()
    for engine in (before := world.serving()):
        engine.is_stalled = True
    await world.until(lambda: len(world.serving()) == 2 and not set(world.serving()) & set(before))
    assert world.fewest_listed() == 1
    assert all("stuck" in replica.last_failure for replica in world.replicas())


@in_virtual_time
async def test_a_restart_does_not_wait_for_a_stuck_engine_and_holds_requests():
    world = await Controlled(1).serve(model(), gateway={"limits": {"drain_seconds": 10_000}})
    [engine] = world.serving()
    engine.is_stalled, engine.in_flight = True, 1
    await world.controller.restart(*world.controller.reconciler.replicas)
    await world.until(lambda: not engine.is_running, 20)
    assert world.entry().hold
    await world.until(lambda: world.replicas(id="m-0", state="ready", restarts=1))


@pytest.mark.parametrize(("seconds", "survives"), [(60, True), (100, True), (140, False)])
@in_virtual_time
async def test_an_engine_may_stand_still_while_it_compiles(seconds, survives):
    world = await Controlled(1).serve(model())
    [engine] = world.serving()
    engine.busy_cores = 1
    for _ in range(2):  # each time afresh
        engine.is_stalled = True
        await world.run_for(seconds)
        engine.is_stalled = False
        await world.run_for(5)
    assert engine.is_running == survives


@pytest.mark.parametrize("is_private", [True, False])
@pytest.mark.parametrize("doing", ["serving", "loading", "draining", "suspected"])
@in_virtual_time
async def test_a_controller_that_was_paused_blames_nobody(is_private, doing):
    world = await Controlled(2, is_private=is_private).serve(model())
    [engine] = world.serving()
    if doing == "loading":
        world.write(model(version=2, load_seconds=1000, start_seconds=100))
        await world.until(lambda: world.replicas(state="loading"))
    elif doing == "draining":
        engine.in_flight = 1
        world.write()
    engine.is_stalled = doing == "suspected"
    await world.run_for(3)
    running = world.cluster.engines()
    await world.pause(300)
    assert not any(node.problem for node in world.controller.nodes.alive)
    assert not world.status().warnings
    engine.is_stalled = False
    await world.run_for(20)
    assert world.cluster.engines() == running
    assert not any(replica.last_failure for replica in world.replicas())


@in_virtual_time
async def test_a_starved_controller_blames_nobody_and_still_notices_a_death():
    world = await Controlled(2, is_private=True).serve(model(replicas=2))
    dead, alive = world.serving()
    dead.stop()
    for _ in range(15):
        await world.pause(35)
    assert alive.is_running and [replica.restarts for replica in world.replicas()] == [1, 0]


SLEEPY = {"min": 0, "max": 1}


@pytest.mark.parametrize("death", ["engine", "node"])
@pytest.mark.parametrize("when", ["min: 0", "a roll", "a drain", "neither"])
@in_virtual_time
async def test_requests_are_held_as_soon_as_the_last_replica_dies(when, death):
    world = await Controlled(1, 1, 1).serve(model(replicas=SLEEPY if when == "min: 0" else 1))
    world.load["m"] = 1
    [engine] = await world.until(world.serving)
    await world.run_for(2)
    if when == "a roll":
        world.write(model(version=2, load_seconds=60))
    elif when == "a drain":
        world.drain(engine.node)
    await world.run_for(1)
    assert not world.entry().hold
    engine.stop() if death == "engine" else world.cluster.lose(engine.node)
    await world.run_for(0.6)
    while not world.replicas(state="ready") or engine.url in repr(world.table):
        assert world.entry().hold == (when != "neither") or world.serving()
        await world.run_for(0.1)


@pytest.mark.parametrize("is_cut_off", [True, False])
@in_virtual_time
async def test_requests_wait_for_a_replica_that_no_gateway_reached_only_if_it_is_cut_off(
    is_cut_off,
):
    """Where it answers the controller, a firewall is in the way, and clients are to be told."""
    world = await Controlled(1, 1).serve(model(replicas=SLEEPY))

    def lose_it_as_it_is_listed(before, table):
        for entry in () if world.reported else table.replicas:
            world.reported[entry.url] = {"state": "suspect"}
            if is_cut_off:
                world.cluster.lose(world.cluster.engines()[0].node)

    world.on_table, world.load["m"] = lose_it_as_it_is_listed, 1
    await world.until(lambda: world.reported)
    await world.run_for(3)
    for _ in range(100):
        assert world.entry().hold == is_cut_off or (is_cut_off and world.serving())
        await world.run_for(0.1)


@in_virtual_time
async def test_no_engine_stops_while_a_neighbour_on_its_card_starts():
    world = await Controlled(1).serve(model("old", gpu=0.4), stays := model("stays", gpu=0.1))
    [old] = world.serving("old")
    world.write(model("old", gpu=0.4), stays, new := model("new", gpu=0.4, load_seconds=60))
    await world.until(lambda: world.replicas(model="new", state="loading"))
    world.write(stays, new)
    await world.until(lambda: not old.is_running)
    assert world.serving("new")
