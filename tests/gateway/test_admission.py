"""Overload: who waits, who is refused, and who is not disturbed."""

import asyncio
import json
import time

import pytest

from tests.support.gateways import chat
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until

SMALL_CACHE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0\n'  # 6,400 bytes
LARGE_CACHE = SMALL_CACHE.replace('"100"', '"1000000"')
STREAM = STREAM_HEAD + chunk(event("a") + DONE) + END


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


async def test_equals_keep_their_order_and_the_queue_is_bounded(rig, engine):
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
    assert texts(engine) == ["a", "b", "c", "small"]  # the large one holds up no other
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


async def test_a_gateways_own_pause_does_not_use_up_queue_seconds(rig, engine):
    gateway = await rig.gateway(engine, max_requests=1, queue_seconds=2)
    engine.holds()
    first = gateway.later()
    [seen] = await until(lambda: engine.seen)
    second = gateway.later()
    await until(lambda: gateway.queued)
    del engine.answer
    time.sleep(3)
    await asyncio.sleep(0.1)  # as for a stream, whose backlog the gateway has to relay first
    seen.send(whole())
    assert ((await first).status, (await second).status) == (200, 200)


async def measured(engine, *gateways):
    """Has the gateways see an engine take a fifth of a second for 4,000 bytes."""
    replicas = [one.inner.router.replicas[engine.url] for one in gateways]
    await until(lambda: all(replica.reading.cache_tokens for replica in replicas))

    @engine.answers
    async def slowly(seen):
        await asyncio.sleep(0.2)
        seen.send(STREAM)

    await gateways[0].post(chat("w" * 4000, stream=True))
    await until(lambda: all(replica.is_paced and not replica.owned for replica in replicas))
    engine.seen.clear()


@pytest.mark.parametrize("count", [1, 3])
async def test_requests_wait_here_for_a_busy_engine_and_the_cheapest_goes_first(rig, count):
    engine = await rig.upstream(metrics=LARGE_CACHE)
    group = await rig.peers(count, engine, queue_seconds=3600)
    await measured(engine, *group)
    engine.holds()
    sizes, requests = {"running": 3_000_000, "large": 2_000_000, "small": 1_000_000}, []
    for gateway, (name, size) in zip(group * 3, sizes.items(), strict=False):
        body = chat(name[0] * size, name, stream=True)
        requests.append(gateway.later(body, headers={"x-warmgate-explain": "1"}))
        await until(lambda: len(engine.seen) + sum(g.queued for g in group) == len(requests))
        await until(lambda: all(g.load == 1 for g in group))
    await until(lambda: all(known_to(g) == 2 for g in group))
    [model] = json.loads((await group[-1].get("/status.json")).body)["models"]
    assert model["waits"]["causes"] == {"prefill": model["queued"]}
    assert model["waits"]["longest_seconds"] > 0
    for n in range(3):
        await until(lambda n=n: len(engine.seen) > n)
        engine.seen[n].send(STREAM)
    assert texts(engine) == ["running", "small", "large"]
    replies = await asyncio.gather(*requests)
    decisions = [json.loads(reply.headers["x-warmgate-decision"]) for reply in replies]
    assert [one["waited_for"] for one in decisions] == [None, "prefill", "prefill"]
    assert decisions[1]["queue_seconds"] > 0
    assert await group[-1].metric("queued_seconds_total", cause="prefill") > 0


def known_to(gateway):
    queue = gateway.inner.queues.scheduler.queues.get("m")
    return len(queue.waiting) + queue.at_peers()[0] if queue else 0


async def test_a_request_that_is_only_held_back_is_sent_on_at_the_limit(rig):
    engine = await rig.upstream(metrics=LARGE_CACHE)
    gateway = await rig.gateway(engine, queue_seconds=0.2)
    await measured(engine, gateway)
    requests = await fill(gateway, engine, *(chat(c * 2_000_000, stream=True) for c in "ab"))
    await until(lambda: len(engine.seen) == 2)
    for seen in engine.seen:
        seen.send(STREAM)
    assert [reply.status for reply in await asyncio.gather(*requests)] == [200, 200]


async def test_a_hopeless_wait_is_refused_early_and_says_when_to_come_back(rig, engine):
    gateway = await rig.gateway(engine, max_requests=1, queue_seconds=30)
    await gateway.post()
    [replica] = gateway.inner.router.replicas.values()
    replica.usual_seconds = 100.0
    engine.holds()
    requests = [gateway.later() for _ in range(40)]
    [refused, *_], _ = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
    assert refused.result().error["code"] == "queue_seconds_exceeded"
    assert int(refused.result().headers["Retry-After"]) > 10
    assert gateway.queued > 1  # the oldest have not reached the limit
    for request in requests:
        request.cancel()
