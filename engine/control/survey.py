"""A look at a live cluster that changes nothing on it, for `plan` and `doctor`."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from ..config.spec import ModelSpec
from ..decisions.changes import changes
from ..decisions.cluster import freed
from ..decisions.model_facts import Inspection
from ..decisions.plan import Plan, make_plan
from .inspections import Inspections
from .nodes import Nodes
from .notes import read_notes
from .placer import Placer
from .replica_run import Run

_SECONDS = 30


async def survey(specs: Sequence[ModelSpec]) -> Nodes:
    nodes = Nodes(lambda: specs, None)
    await nodes.refresh()
    deadline = time.monotonic() + _SECONDS
    while not nodes.is_settled() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    nodes.close()
    for node in nodes.by_name.values():
        if not node.is_settled(specs):
            node.trouble = f"Ray started nothing on it within {_SECONDS} s"
    return nodes


async def plan_live(specs: Sequence[ModelSpec], nodes: Nodes) -> Plan:
    """Room that warmgate's own replicas hold counts as free: the file would replace them."""
    notes = await read_notes()
    nodes.set_drains(notes.drained, notes.leaving)
    running = [(run.record.spec, run.held) for run in await Run.find_all(nodes)]
    inspections = Inspections(nodes)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS):
            await inspections.inspect([spec for spec in specs if spec.engine == "vllm"])
    found = {spec.name: inspections.get(spec) or Inspection() for spec in specs}
    placer, held = Placer(nodes, inspections), [(s, part) for s, parts in running for part in parts]
    now = placer.states(specs, held)
    empty = [replace(state, hosts={}) for state in freed(now, [part for _, part in held])]
    plan = make_plan(specs, found, empty, is_live=True)
    plan.notes += nodes.warnings()
    if running:
        plan.changes = changes([(s, placer.demand(s, now)) for s in specs], running, now)
    return plan
