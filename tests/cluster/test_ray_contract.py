"""What the controller counts on, checked on real Ray and on the fake that other tests use.

A process can join Ray only once, and only beside a raylet. So for real Ray this file is also run as
a program on the head, which asks for the worker's end by printing a line.
"""

import asyncio
import sys
from pathlib import Path

import pytest

from tests.support.fake_ray import FakeCluster, FakeRay
from tests.support.virtual_time import in_virtual_time
from tests.support.waiting import wait_for
from warmgate.engine.config.spec import Config, ModelSpec, PortRange
from warmgate.engine.control.clock import Clock
from warmgate.engine.control.nodes import Nodes
from warmgate.engine.control.ray_api import CallFailed
from warmgate.engine.control.real_ray import RealRay
from warmgate.engine.control.run import Run, RunFailed
from warmgate.engine.control.survey import survey
from warmgate.engine.decisions.models.facts import Inspection
from warmgate.engine.decisions.placing.cluster import Part
from warmgate.engine.node.state_actor import StateActor

LOSE_THE_WORKER = "Lose the worker now."


async def eventually(ask, expected):
    for _ in range(600):
        if (found := await ask()) == expected:
            return
        await asyncio.sleep(0.2)
    assert found == expected


async def prepared(nodes, *parts, **options):
    spec = ModelSpec("m", "m", engine="sim", pipeline_parallel=len(parts), engine_args=options)
    run = await Run.reserve("m-0", spec, parts, nodes)
    await run.prepare(8001, PortRange())
    return run


async def start(run):
    await run.call_all("start", run.launches(Inspection(), "token", [1] * len(run.parts), Config()))

    async def is_ready():
        await run.poll()
        return run.is_ready

    await eventually(is_ready, True)


async def notes_and_named_actors(ray):
    for notes in (b"{}", b""):
        await ray.write_notes(notes)
        assert await ray.read_notes() == notes
    first, again = [await ray.actor_on_node(StateActor, "state", ray.node_id) for _ in range(2)]
    assert [await ray.call(first, "lease", "a"), await ray.call(again, "lease", "b")] == ["a", "a"]
    assert list(await ray.named_actors("st")) == ["state"]
    await ray.kill(first)
    await eventually(ray.named_actors, {})
    with pytest.raises(CallFailed):
        await ray.call(again, "lease", "a")


async def requests(ray, head, worker):
    nowhere = await ray.request_room([{"GPU": 1}], [head, worker])
    granted = await ray.request_room([{"GPU": 1}], [head])
    await eventually(lambda: ray.granted_on(granted), [worker])
    assert await ray.granted_on(nowhere) == [] and await ray.reserved_runs() == []
    await eventually(lambda: ray.refused([nowhere]), {nowhere})
    for request in (nowhere, granted):
        await ray.cancel_request(request)


async def cards_and_room(ray, nodes, head, worker):
    async def free():
        listed = {node.id: node for node in await ray.nodes()}
        return [round(listed[node.info.id].free_gpus, 2) for node in (head, worker)]

    # Each goes where it fits most tightly, which is not the first card that has room.
    runs = [await prepared(nodes, Part(head.name, 1, share, 1, ())) for share in (0.4, 0.7, 0.3)]
    assert [run.parts[0].cards for run in runs] == [(0,), (1,), (1,)]
    await eventually(free, [0.6, 1])
    with pytest.raises(CallFailed):
        await ray.reserve("too-much", [{"GPU": 1}] * 2, [head.info.id, worker.info.id])
    assert set(await ray.reserved_runs()) == {run.id for run in runs}
    assert await Run.find_all(nodes) == [], "a run without an engine cannot be adopted"

    with pytest.raises(RunFailed) as failure:
        await start(broken := await prepared(nodes, Part(worker.name, 1, 1, 0, ()), block_size="x"))
    assert failure.value.is_certain and failure.value.reason.for_clients().endswith("status 2")
    for run in (*runs, broken, broken):
        await ray.release(run.id)
    await eventually(free, [2, 1])
    await eventually(ray.named_actors, {})
    assert await ray.reserved_runs() == []


async def adoption_and_a_lost_node(ray, nodes, head, worker, lose_worker):
    run = await prepared(nodes, Part(head.name, 1, 1, 0, ()), Part(worker.name, 1, 1, 0, ()))
    await start(run)
    [found] = await Run.find_all(nodes)
    assert (found.record, found.urls, found.tokens) == (run.record, run.urls, ["token"])
    assert found.is_ready and await found.call_all("requests") == [0, 0]

    async def worker_as_listed():
        return [(node.alive, node.gpus) for node in await ray.nodes() if node.id == worker.info.id]

    lose_worker()
    await eventually(worker_as_listed, [(False, 0)])
    with pytest.raises(RunFailed, match="rank 1"):
        await run.poll()
    assert await ray.reserved_runs() == [run.id] and await Run.find_all(nodes) == []
    await nodes.refresh()
    await run.stop()
    await eventually(ray.reserved_runs, [])


async def contract(ray, lose_worker):
    """On a head with two GPUs and a worker with one."""
    await survey(nodes := Nodes(ray, tuple))
    head, worker = sorted(nodes.alive, key=lambda node: -node.info.gpus)
    assert (head.info.id, head.info.address) == (ray.node_id, ray.address)
    assert [(node.info.cpus, node.info.gpus) for node in (head, worker)] == [(4, 2), (4, 1)]
    assert not head.problem and not worker.problem
    await ray.request_room([{"GPU": 1, "accelerator_type:H100": 0.001}] * 5, [])
    await requests(ray, head.info.id, worker.info.id)
    await notes_and_named_actors(ray)
    await cards_and_room(ray, nodes, head, worker)
    await adoption_and_a_lost_node(ray, nodes, head, worker, lose_worker)


@in_virtual_time
async def test_the_fake():
    cluster = FakeCluster()
    _, worker = cluster.add(gpus=2), cluster.add(gpus=1)
    await contract(FakeRay(cluster), lambda: cluster.lose(worker))
    assert "accelerator_type:H100" in next(iter(cluster.requests.values())).bundles[0]


@pytest.mark.slow
def test_real_ray(cluster, launch):
    head = cluster.add(gpus=2, env={"RAY_health_check_period_ms": "500"})
    worker = cluster.add(gpus=1)
    program = sys.executable, "-m", "tests.cluster.test_ray_contract", cluster.address
    driver = launch.start(
        *cluster.on(head), *program, env=cluster.env, cwd=Path(__file__).parents[2]
    )
    driver.wait_for_output(LOSE_THE_WORKER, 300)
    wait_for(lambda: "accelerator_type:H100" in cluster.ray_status(), 60, cluster.ray_status)
    cluster.kill_node(worker)
    assert driver.process.wait(200) == 0, driver.output


async def on_real_ray(address):
    await (ray := RealRay(Clock())).connect(address)
    await contract(ray, lambda: print(LOSE_THE_WORKER, flush=True))


if __name__ == "__main__":
    asyncio.run(on_real_ray(sys.argv[1]))
