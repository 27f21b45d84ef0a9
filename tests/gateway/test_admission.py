"""Overload: who waits, who is refused, and who is not disturbed."""

import asyncio
import json

from tests.support.gateways import chat
from tests.support.upstreams import whole
from tests.support.waiting import until

SMALL_CACHE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0\n'  # 6,400 bytes


def texts(engine):
    return [json.loads(seen.body)["messages"][-1]["content"] for seen in engine.seen]


async def fill(gateway, engine, *bodies):
    """Sends each once the one before has been dispatched or queued."""
    engine.holds()
    requests = []
    for body in bodies:
        before = len(engine.seen) + gateway.queued
        requests.append(gateway.later(body))
        await until(lambda before=before: len(engine.seen) + gateway.queued > before)
    return requests


async def answer_in_turn(engine, count):
    for n in range(count):
        await until(lambda n=n: len(engine.seen) > n)
        engine.seen[n].send(whole())


async def test_the_queue_is_first_come_and_bounded(rig, engine):
    gateway = await rig.gateway(engine, max_requests=2, queue_requests=3)
    requests = await fill(gateway, engine, *map(chat, "abcde"))
    assert texts(engine) == ["a", "b"]
    assert (await gateway.metric("queue_depth"), await gateway.metric("requests_in_flight")) == (
        3,
        2,
    )
    refused = await gateway.post()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert "queue_requests = 3" in refused.error["message"]
    await answer_in_turn(engine, 5)
    assert all(reply.status == 200 for reply in await asyncio.gather(*requests))
    assert texts(engine) == list("abcde")
    assert await gateway.metric("queue_wait_seconds_sum") > 0
    for name in ("time_to_first_token_seconds_count", "request_duration_seconds_count"):
        assert await gateway.metric(name, model="m") == 5
    assert await gateway.metric("requests_total", model="m", replica=engine.id, outcome="ok") == 5


async def test_a_request_leaves_the_queue_with_its_client(rig, engine):
    gateway = await rig.gateway(engine, max_requests=1)
    _, leaving, staying = await fill(gateway, engine, *map(chat, "abc"))
    leaving.cancel()
    await until(lambda: gateway.queued == 1)
    await answer_in_turn(engine, 2)
    assert (await staying).status == 200 and texts(engine) == ["a", "c"]


async def test_waiting_too_long(rig, engine):
    gateway = await rig.gateway(engine, max_requests=1, queue_seconds=0.1)
    [first] = await fill(gateway, engine, chat())
    refused = await gateway.post()
    assert refused.status == 429 and "queue_seconds" in refused.error["message"]
    first.cancel()


async def test_the_cache_fills_with_shared_prefixes_counted_once(rig):
    engine = await rig.upstream(metrics=SMALL_CACHE)
    gateway = await rig.gateway(engine)
    shared = [chat("s" * 4000, text) for text in "abc"]
    requests = await fill(gateway, engine, *shared, chat("t" * 4000, "large"), chat("small"))
    assert texts(engine) == ["a", "b", "c"]  # the small one would fit, and waits its turn
    await answer_in_turn(engine, 5)
    await asyncio.gather(*requests)


async def test_an_idle_replica_is_never_full(rig):
    gateway = await rig.gateway(await rig.upstream(metrics=SMALL_CACHE))
    assert (await gateway.post(chat("x" * 100_000))).status == 200


async def test_one_models_overload_leaves_the_others_alone(rig, engine):
    other = await rig.upstream(models=["other"])
    gateway = await rig.gateway(engine, other, max_requests=1, buffered_bytes=3000)
    requests = await fill(gateway, engine, chat("a" * 1000), chat("b" * 1000))
    refused = await gateway.post(chat("c" * 1000))
    assert refused.status == 429 and "buffered_bytes = 3000" in refused.error["message"]
    assert (await gateway.post(chat("c" * 1000, model="other"))).status == 200
    await answer_in_turn(engine, 2)
    await asyncio.gather(*requests)


async def test_an_adapter_shares_its_base_models_queue(rig):
    engine = await rig.upstream(models=["m", {"id": "lora", "parent": "m"}])
    gateway = await rig.gateway(engine, max_requests=1)
    requests = await fill(gateway, engine, chat("a"), chat("b", model="lora"), chat("c"))
    assert await gateway.metric("queue_depth", model="m") == 2
    await answer_in_turn(engine, 3)
    await asyncio.gather(*requests)
    assert texts(engine) == ["a", "b", "c"]


async def test_an_adapter_that_waits_does_not_block_a_replica_it_cannot_use(rig, engine):
    tuned = await rig.upstream(models=["m", {"id": "lora", "parent": "m"}])
    gateway = await rig.gateway(tuned, engine, max_requests=1)
    requests = await fill(gateway, tuned, chat("a", model="lora"), chat("b", model="lora"))
    assert (await gateway.post()).headers["x-warmgate-replica"] == engine.id
    await answer_in_turn(tuned, 2)
    await asyncio.gather(*requests)


async def test_load_that_no_gateway_owns_counts(rig):
    engine = await rig.upstream(metrics="vllm:num_requests_running 4.0\n")
    gateway = await rig.gateway(engine, max_requests=4)
    await until(lambda: gateway.metric("replica_requests"))
    request = gateway.later()
    await until(lambda: gateway.queued)
    engine.metrics = "vllm:num_requests_running 0.0\n"
    assert (await request).status == 200


async def test_a_prompt_that_is_too_long_blocks_nobody_and_evicts_nothing(rig):
    engine = await rig.upstream(models=[{"id": "m", "max_model_len": 1000}], metrics=SMALL_CACHE)
    gateway = await rig.gateway(engine)
    [replica] = gateway.inner.router.replicas.values()
    await gateway.post(chat("kept " * 200))
    kept = replica.index.idle_bytes
    small, huge = await fill(gateway, engine, chat("small"), chat("x" * 100_000))
    assert not gateway.queued
    for seen, request in zip(engine.seen[1:], (small, huge), strict=True):
        seen.send(whole(status=400))
        await request
    assert replica.index.idle_bytes == kept


async def test_our_own_batch_does_not_leave_a_replica_full(rig):
    engine = await rig.upstream(metrics="")
    gateway = await rig.gateway(engine)
    [replica] = gateway.inner.router.replicas.values()
    [batch] = await fill(gateway, engine, chat())
    engine.metrics = "vllm:num_requests_waiting 500.0\n"
    await until(lambda: replica.unowned)
    engine.metrics = ""
    engine.seen[0].send(whole())
    await batch
    assert replica.requests == 0
