"""A look at a live cluster that changes nothing on it, for `plan` and `doctor`."""

import contextlib
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..decisions.changes import changes
from ..decisions.models.facts import Inspection
from ..decisions.placing.cluster import freed
from ..decisions.plan import Plan, make_plan
from ..node.preview import planned_commands
from .model_files import ModelFiles
from .nodes import Nodes
from .notes import read_notes
from .placer import Placer
from .ray_api import Ray
from .run import Run
from .states import Cause

_SECONDS = 30


async def survey(nodes: Nodes) -> None:
    await nodes.refresh()
    await nodes.clock.until(lambda: not nodes.unsettled(), _SECONDS)
    nodes.close()
    for node in nodes.unsettled():
        node.trouble = Cause.NODE_STARTS_NOTHING.of(_SECONDS)


async def plan_live(ray: Ray, specs: Sequence[ModelSpec], has_tenants: bool) -> Plan:
    await survey(nodes := Nodes(ray, lambda: specs))
    return await plan_on(nodes, specs, has_tenants)


async def plan_on(nodes: Nodes, specs: Sequence[ModelSpec], has_tenants: bool = False) -> Plan:
    """Room that warmgate's own replicas hold counts as free: the file would replace them."""
    notes = await read_notes(nodes.ray)
    nodes.set_drains(notes.drained, notes.leaving)
    running = [(run.record.spec, run.held) for run in await Run.find_all(nodes)]
    files = ModelFiles(nodes)
    with contextlib.suppress(TimeoutError):
        await nodes.clock.within(_SECONDS, files.inspect([s for s in specs if s.loads_weights]))
    found = {spec.name: files.get(spec) or Inspection() for spec in specs}
    placer, held = Placer(nodes, files), [(s, part) for s, parts in running for part in parts]
    now = placer.states(specs, held)
    empty = [replace(state, hosts={}) for state in freed(now, [part for _, part in held])]
    commands = partial(planned_commands, has_tenants=has_tenants)
    plan = make_plan(specs, found, empty, commands, is_live=True)
    plan.notes += nodes.warnings() + files.warnings(specs)
    if running:
        wanted = files.as_run(specs, [spec for spec, _ in running])
        plan.changes = changes([(s, placer.demand(s, now)) for s in wanted], running, now)
    return plan
