"""Drains, lost nodes and new controllers, through the real controller, in virtual time."""

import pytest

from tests.support.controlled import Controlled, model
from tests.support.fake_ray import FakeRay
from tests.support.virtual_time import in_virtual_time, now
from warmgate.engine.control.leadership import Leadership
from warmgate.engine.control.states import CannotWork
from warmgate.engine.control.take_down import take_down


def where(world):
    return sorted(engine.node.name for engine in world.serving())


@in_virtual_time
async def test_a_drain_moves_replicas_new_before_old_and_outlasts_the_controller():
    world = await Controlled(2, 2).serve(model(replicas=2))
    world.tables.clear()
    world.drain(world.workers[0])
    await world.run_for(2)
    await world.start()
    await world.until(lambda: where(world) == ["node2", "node2"])
    assert world.fewest_listed() == 2
    await world.run_for(5)
    world.drain()
    await world.until(lambda: where(world) == ["node1", "node2"])


@in_virtual_time
async def test_a_drain_spares_a_models_last_replica_unless_the_node_is_leaving():
    world = await Controlled(2).serve(model(replicas=2))
    world.drain(*world.workers)
    await world.run_for(100)
    assert len(world.serving()) == 1
    world.drain(leaving=world.workers)
    await world.until(lambda: not world.cluster.engines(), 5)


@in_virtual_time
async def test_a_drain_spares_a_replica_that_has_only_just_become_ready():
    world = Controlled(1)
    world.write(model())
    await world.start()
    await world.until(lambda: world.replicas(state="loading"))
    world.on_table = lambda before, after: after.replicas and world.drain(*world.workers)
    world.cluster.random.uniform = lambda low, high: low
    await world.run_for(2)
    world.reported[world.cluster.ranks[0].url] = {"state": "new"}
    await world.run_for(60)
    assert len(world.serving()) == 1


@pytest.mark.parametrize(("finishes_after", "stops_after"), [(20, 20), (500, 120)])
@in_virtual_time
async def test_a_replica_finishes_its_requests_within_a_limit(finishes_after, stops_after):
    world = await Controlled(1).serve(model())
    [engine], began = world.serving(), now()
    engine.in_flight = 1
    world.write()
    await world.until(lambda: not engine.is_running or now() > began + finishes_after, 600)
    engine.in_flight = 0
    await world.until(lambda: not engine.is_running)
    assert now() - began == pytest.approx(stops_after, abs=2)


@in_virtual_time
async def test_a_group_that_loses_a_node_starts_again_whole_once_there_is_room():
    world = await Controlled(1, 1).serve(model(pipeline_parallel=2))
    world.cluster.lose(world.workers[1])
    await world.until(lambda: "node2: it has died" in world.replicas()[0].reason)
    assert not world.cluster.groups and not any(rank.is_running for rank in world.cluster.ranks)
    await world.until(lambda: world.requested() == [{"GPU": 1}] * 2, 1)
    world.cluster.add("node2", gpus=1)
    await world.until(world.serving, 15)


@in_virtual_time
async def test_a_node_that_nobody_hears_is_given_up_before_ray_does():
    world = await Controlled(1, 1).serve(model())
    [engine] = world.serving()
    world.cluster.lose(engine.node)
    await world.until(lambda: "Neither gateways nor" in world.replicas()[0].last_failure)
    assert engine.node.alive
    await world.until(world.serving, 15)


@pytest.mark.parametrize(("seconds", "nodes"), [(10, ["node1", "node2"]), (500, ["node1"] * 2)])
@in_virtual_time
async def test_the_quickest_node_gets_every_replica_only_if_the_others_hang(seconds, nodes):
    world = Controlled(2, 2)
    world.workers[1].start_seconds = seconds
    await world.serve(model(replicas=2))
    assert where(world) == nodes


@in_virtual_time
async def test_engines_on_one_card_start_in_turn():
    world = await Controlled(1).serve(model("a", gpu=0.5), model("b", gpu=0.5))
    first, second = sorted(world.serving(), key=lambda engine: engine.started_at)
    assert second.started_at >= first.ready_at


@in_virtual_time
async def test_a_new_controller_adopts_what_runs_and_finishes_a_roll():
    world = await Controlled(3).serve(model(replicas=2))
    world.tables.clear()
    world.write(model(version=2, replicas=2, load_seconds=30))
    await world.until(lambda: world.replicas(state="loading"))
    await world.start()
    await world.until(lambda: world.versions() == [2, 2])
    assert len(world.cluster.ranks) == 4 and world.fewest_listed() == 2


@in_virtual_time
async def test_a_second_controller_is_refused_and_down_leaves_nothing():
    world = await Controlled(1).serve(model())
    with pytest.raises(CannotWork, match="Another controller"):
        await Leadership(FakeRay(world.cluster), is_needed=True).take()
    world.kill()
    assert await take_down(ray := FakeRay(world.cluster), from_outside=True) == 1
    assert not (await ray.named_actors() or world.cluster.engines() or world.cluster.notes)


@in_virtual_time
async def test_after_an_upgrade_nodes_get_new_actors_one_gateway_at_a_time():
    world = await Controlled(1, 1).serve(model(replicas=2))
    engines, (*upgraded, left) = world.serving(), world.cluster.nodes
    for node in upgraded:
        node.release, node.gateway_pid = "1", 7
    await world.start()
    await world.run_for(60)
    first, second = (at for node in upgraded for at in node.actors_made[1:])  # the head is first
    assert second - first > 15 and len(left.actors_made) == 1
    assert world.serving() == engines


@pytest.mark.parametrize("gpus", [2, 3])
@in_virtual_time
async def test_another_releases_engines_are_replaced_one_by_one_once_its_gateways_are_gone(gpus):
    world = await Controlled(gpus).serve(model(replicas=2))
    for engine in (old := world.serving()):
        engine.protocol -= 1
    await world.start()
    for _ in range(120):
        world.controller.gateways.refuse("10.0.0.9")
        await world.run_for(0.5)
    [warning] = world.status().warnings
    assert world.serving() == old and "10.0.0.9 is of another release" in warning
    assert not world.table.models[0].is_guarded
    world.tables.clear()
    await world.until(lambda: len([one for one in world.serving() if one not in old]) == 2, 200)
    await world.until(lambda: world.table.models[0].is_guarded)
    assert world.fewest_listed() == gpus - 1 and not world.status().warnings
