"""Tenants come and go under a running controller."""

import pytest

from tests.support.controlled import Controlled, model
from tests.support.tenants import entry, tenant
from tests.support.virtual_time import in_virtual_time
from warmgate.engine.control.states import CannotWork


@in_virtual_time
async def test_tenants_restart_nothing_and_later_engines_schedule_by_priority():
    world = await Controlled(2).serve(model())
    [first] = world.serving()
    world.write(model(replicas=2), tenants=[entry("a")], store="none")
    await world.until(lambda: len(world.serving()) == 2)
    await world.run_for(30)
    assert world.table.tenants == (tenant("a"),)
    assert {one is first: one.launch.by_priority for one in world.serving()} == {
        True: False,
        False: True,
    }


@in_virtual_time
async def test_several_machines_cannot_keep_usage_each_for_itself():
    world = await Controlled(2).serve(model())
    world.write(model(), tenants=[entry("a")])
    head, worker = (node.info.address for node in world.controller.nodes.by_id.values())
    assert [world.controller.refuses_gateway_at(one) for one in (head, worker)] == [False, True]
    with pytest.raises(CannotWork, match="`store: none`"):
        await world.start()
