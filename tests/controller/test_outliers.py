"""Replicas that gateways eject, through the real controller, in virtual time."""

import pytest
from msgspec.structs import replace

from tests.support.controlled import Controlled, model
from tests.support.virtual_time import in_virtual_time

pytestmark = pytest.mark.slow


async def with_sick(count, replicas, *gpus):
    world = await Controlled(*gpus).serve(model(replicas=replicas))
    world.sick, world.load["m"] = world.serving()[:count], 1
    world.is_sick = lambda engine: engine in world.sick
    world.tables.clear()
    return world


@pytest.mark.parametrize(
    ("sick", "replicas", "gpus", "fewest"), [(1, 2, 3, 2), (1, 2, 2, 1), (2, 4, 5, 4), (2, 4, 4, 3)]
)
@in_virtual_time
async def test_outliers_are_replaced_in_turn_and_new_before_old(sick, replicas, gpus, fewest):
    world = await with_sick(sick, replicas, gpus)
    await world.run_for(100)
    first = world.replicas()[0]
    assert (first.state, first.ejected) == ("ready", True) and "fails its requests" in first.reason
    await world.until(lambda: not any(engine.is_running for engine in world.sick), 60)
    await world.until(lambda: len(world.serving()) == replicas)
    assert world.fewest_listed() == fewest and len(world.cluster.ranks) == replicas + sick
    assert not world.replicas(ejected=True)


@in_virtual_time
async def test_the_replacement_goes_to_another_node():
    world = await with_sick(1, 3, 4, 4)
    world.sick[:] = [
        min(world.serving(), key=lambda e: sum(e.node is o.node for o in world.serving()))
    ]
    await world.until(lambda: not world.sick[0].is_running, 150)
    assert world.sick[0].node not in [engine.node for engine in world.serving()]


@in_virtual_time
async def test_one_that_recovers_stays_even_while_it_is_on_trial():
    world = await with_sick(1, 2, 3)
    await world.run_for(100)
    world.reported[world.sick.pop().url] = {"outlier_seconds": 150}
    await world.run_for(60)
    assert len(world.cluster.ranks) == 2 and not world.replicas(ejected=True)


@in_virtual_time
async def test_one_that_recovers_while_its_replacement_loads_stays():
    world = await with_sick(1, 2, 3)
    await world.until(lambda: world.replicas(state="loading"), 130)
    engine = world.sick.pop()
    await world.run_for(30)
    assert engine in world.serving() and len(world.cluster.engines()) == 2


@pytest.mark.parametrize("replicas", [1, 3])
@in_virtual_time
async def test_none_is_replaced_when_all_are_outliers(replicas):
    world = await with_sick(replicas, replicas, 4)
    await world.run_for(200)
    assert len(world.cluster.ranks) == replicas


@in_virtual_time
async def test_replacing_stops_when_it_does_not_help_and_a_new_version_starts_afresh():
    world = await with_sick(0, 2, 3)
    world.is_sick = lambda engine: engine is not world.serving()[0]
    await world.run_for(700)
    assert len(world.cluster.ranks) == 2 + 3
    assert "has not helped" in world.replicas(ejected=True)[0].reason
    world.write(model(version=2, replicas=2))
    await world.until(lambda: len(world.cluster.ranks) == 2 + 3 + 2 + 1, 200)


@pytest.mark.parametrize(("others_are_used", "started"), [(True, 2), (False, 3)])
@in_virtual_time
async def test_one_gateway_is_outvoted_by_those_that_use_the_replica(others_are_used, started):
    world = await with_sick(1, 2, 3)
    for _ in range(150):
        await world.run_for(1)
        well = {
            url: replace(one, ejected="", outlier_seconds=0)
            for url, one in world.report.replicas.items()
        }
        report = replace(
            world.report, replicas=well, models=world.report.models if others_are_used else {}
        )
        for other in ("b", "c"):
            world.controller.gateways.hear(other, other, report)
    assert len(world.cluster.ranks) == started


@in_virtual_time
async def test_a_gateways_warning_is_shown():
    world = await Controlled(1).serve(model())
    world.gateway_warnings = ("its access log cannot be written.",)
    await world.until(lambda: world.status().warnings, 2)
    assert world.status().warnings == ["The gateway on head: its access log cannot be written."]
