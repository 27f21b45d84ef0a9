"""A trouble that passes never becomes a final error, or a lasting verdict."""

import asyncio

from tests.support.dialects import compact
from tests.support.gateways import chat
from tests.support.upstreams import whole
from tests.support.waiting import until
from warmgate.routing.protocol.table import RouteEntry

TOO_LONG = compact({"error": {"message": "This model's maximum context length is 9 tokens."}})


def always(engine, answer):
    engine.answer = lambda seen: asyncio.sleep(0, seen.send(answer))


async def test_a_shorter_fallback_does_not_blame_the_client(rig):
    long = await rig.upstream(models=[{"id": "long", "max_model_len": 9000}])
    short = await rig.upstream(models=[{"id": "short", "max_model_len": 9}])
    always(long, whole(b"{}", 500))
    always(short, whole(TOO_LONG, 400))
    gateway = await rig.gateway(long, short, routes=[RouteEntry("r", "long", ("short",))])
    reply = await gateway.post(chat(model="r"))
    assert reply.status == 503 and "Retry-After" in reply.headers
    assert (await gateway.post(chat(model="short"))).status == 400


async def test_time_at_an_engine_is_no_time_in_the_queue(rig):
    busy = "vllm:num_requests_running 5"
    engines, answers = [await rig.upstream(metrics=busy) for _ in range(2)], []

    async def answer(seen):
        answers.append(seen)
        if len(answers) == 1:
            await asyncio.sleep(2.1)
            return seen.writer.transport.abort()
        full = whole(compact({"error": {"message": "The queue is full."}}), 429)
        seen.send(full if len(answers) == 2 else whole())

    for engine in engines:
        engine.answer = answer
    gateway = await rig.gateway(*engines, queue_seconds=2)
    await until(lambda: all(one.unowned for one in gateway.inner.router.replicas.values()))
    assert (await gateway.post()).status == 200


async def test_a_gateway_that_stops_says_so_to_those_that_it_cuts_off(gateway, engine):
    engine.holds()
    asking = gateway.later()
    await until(lambda: engine.seen)
    await gateway.stop()
    assert ((reply := await asking).status, reply.error["code"]) == (503, "not_ready")


async def test_a_refused_side_request_is_asked_again(gateway, engine):
    [endpoint] = gateway.inner.catalog.endpoints.values()
    for status in (429, 200):
        always(engine, whole(status=status))
        assert await endpoint.can_tokenize() == (status == 200)


async def test_a_websocket_is_told_to_use_http(gateway):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert (await gateway.get("/v1/responses", headers=headers)).status == 426


async def test_one_bad_request_keeps_no_others_from_its_replica(rig):
    engines = [await rig.upstream(), await rig.upstream()]
    gateway = await rig.gateway(*engines)
    for engine in engines:
        always(engine, whole(status=400))
    await gateway.post()
    [refusing] = [engine for engine in engines if engine.seen]
    for engine in engines:
        always(engine, whole())
    for number in range(30):
        await gateway.post(chat(str(number)))
    assert len(refusing.seen) > 1
