"""A look at a live cluster that changes nothing on it, for `plan` and `doctor`."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from .cluster import units
from .inspections import Inspections
from .model_facts import Inspection
from .nodes import Nodes
from .placer import Placer
from .plan import Plan, make_plan
from .replica_run import Run
from .spec import ModelSpec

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
    for run in await Run.find_all(nodes):
        for part, node_id in zip(run.parts, run.record.node_ids, strict=True):
            if node := nodes.by_id.get(node_id):
                cpus = units(node.ray.free_cpus + part.cpus) / units(1)
                gpus = units(node.ray.free_gpus + part.gpus) / units(1)
                node.ray = replace(node.ray, free_cpus=cpus, free_gpus=gpus)
    inspections = Inspections(nodes)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS):
            await inspections.inspect([spec for spec in specs if spec.engine == "vllm"])
    found = {spec.name: inspections.get(spec) or Inspection() for spec in specs}
    plan = make_plan(specs, found, Placer(nodes, inspections).states(specs, ()), is_live=True)
    plan.notes += nodes.warnings()
    return plan
