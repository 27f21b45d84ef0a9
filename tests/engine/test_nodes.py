import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.waiting import until
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.control import nodes as module
from warmgate.engine.control import ray_calls
from warmgate.engine.node.node_actor import NodeReport

SPEC = ModelSpec("m", name="m", engine="sim")
REPORT = msgspec.json.encode(NodeReport({}, 0, None, 2, 0, None, "", 0))


@pytest.mark.parametrize("slow_node", ["answers", "hangs"])
async def test_the_quickest_node_does_not_get_every_replica(monkeypatch, slow_node):
    answers = {name: asyncio.Event() for name in ("quick", "slow")}

    async def list_nodes():
        return [ray_calls.RayNode(n, n, n, 1, True, "", False, 2, 0, None, 2, 0) for n in answers]

    async def node_actor(id, lasting):
        await answers[id].wait()
        return SimpleNamespace(poll=SimpleNamespace(remote=lambda question: REPORT))

    monkeypatch.setattr(ray_calls, "list_nodes", list_nodes)
    monkeypatch.setattr(ray_calls, "node_actor", node_actor)
    monkeypatch.setattr(ray_calls, "result", lambda answer, seconds: asyncio.sleep(0, answer))
    nodes = module.Nodes(lambda: [SPEC], None, compare_software=False)
    await nodes.refresh()
    assert nodes.know(SPEC), "nothing can be placed yet, and a replica should say so"
    answers["quick"].set()
    await until(lambda: nodes.by_name["quick"].report)
    assert not nodes.know(SPEC)
    if slow_node == "answers":
        answers["slow"].set()
    else:
        monkeypatch.setattr(module, "_LATECOMER_SECONDS", 0.01)
    await until(lambda: nodes.know(SPEC))
    nodes.close()
