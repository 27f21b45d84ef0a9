"""Which replica is asked after another has failed, and what one careless request may cost."""

import asyncio

import pytest
from msgspec.structs import replace

from tests.support.dialects import APIS, data
from tests.support.gateways import chat
from tests.support.sick import BUSY, FIRST, OWN, STILL, always, fleet, statuses, stream
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.routing.protocol.table import ModelEntry

pytestmark = pytest.mark.slow


async def test_a_request_that_no_engine_has_room_for_holds_up_nobody(rig, engine):
    """As vLLM answers when `n` is above max_num_queued_reqs."""
    gateway = await rig.gateway(engine)

    @engine.answers
    async def answer(seen):
        seen.send(BUSY if b"greedy" in seen.body else whole())

    greedy = gateway.later(chat("greedy", n=64))
    await until(lambda: len(engine.seen) >= 4)
    try:
        assert (await asyncio.wait_for(gateway.post(), 10)).ok
    finally:
        greedy.cancel()


@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
async def test_a_replica_that_fails_every_stream_after_its_opening_is_ejected(rig, name):
    api, (engines, gateway) = APIS[name], await fleet(rig, 4)
    for engine in engines:
        always(engine, stream(api.stream))
    always(engines[0], stream(api.opening + api.error))
    body = chat(stream=True, logprobs=True)
    replies = [(await gateway.post(body, api.path)).body for _ in range(100)]
    assert sum(reply != api.stream for reply in replies) == 3


FULL_EVENT = data({"error": {"message": "The engine is currently busy", "code": 503}}) + DONE


async def test_a_replica_that_says_full_in_an_event_is_not_ejected(rig):
    (full, good), gateway = await fleet(rig, 2, policy=FIRST)
    always(full, stream(FULL_EVENT))
    always(good, stream(APIS["chat"].stream))
    for _ in range(5):
        await gateway.post(chat(stream=True))
    assert not await gateway.metric("replica_ejections_total")


async def test_and_if_it_is_the_only_one_the_request_waits(rig, engine):
    gateway = await rig.gateway(engine)

    @engine.answers
    async def once(seen):
        seen.send(stream(FULL_EVENT if len(engine.seen) == 1 else APIS["chat"].stream))

    assert (await gateway.post(chat(stream=True))).body == APIS["chat"].stream


async def test_a_refusal_is_put_to_a_version_whose_last_answer_was_a_400(rig):
    (old, twin, new), gateway = await fleet(rig, 3, policy=FIRST)
    table = gateway.inner.catalog.table
    last = replace(table.replicas[2], version="2")
    gateway.inner.apply(replace(table, replicas=(*table.replicas[:2], last)))
    always(old, whole(OWN, 400))
    always(twin, whole(OWN, 400))

    @new.answers
    async def answer(seen):
        seen.send(whole(OWN, 400) if b"bad" in seen.body else whole())

    assert (await gateway.post()).ok
    assert (await gateway.post(chat("bad"))).status == 400
    assert await statuses(gateway, 10) == [200] * 10


async def test_a_stream_is_resumed_past_a_sick_replica(rig):
    (first, sick, good), gateway = await fleet(rig, 3, policy=FIRST)
    always(first, STREAM_HEAD + chunk(event("a") + event("b")) + END)
    always(sick, whole(OWN, 500))
    always(good, whole(OWN, 404))  # being asked at all is enough here
    reply = await gateway.post(chat(stream=True))
    assert good.seen, reply.body


async def test_a_slow_request_is_not_moved_to_an_ejected_replica(rig, impatient):
    sick, slow = await rig.upstream(), await rig.upstream(metrics=STILL)
    gateway = await rig.gateway(sick, slow, policy=FIRST)
    always(sick, whole(OWN, 500))
    await statuses(gateway, 3)
    assert await gateway.metric("replica_ejections_total") == 1

    @slow.answers
    async def compiles(seen):
        asyncio.get_running_loop().call_later(2, seen.send, whole())

    assert (await gateway.post()).status == 200


async def test_an_error_is_not_retried_at_a_stalled_replica(rig, impatient, monkeypatch):
    monkeypatch.setattr("warmgate.routing.health.MOVE_WAITING_SECONDS", 45.0)
    frozen, good = await rig.upstream(metrics=STILL), await rig.upstream()
    gateway = await rig.gateway(frozen, good, policy=FIRST)
    frozen.holds()
    stuck = gateway.later()
    await until(lambda: gateway.inner.catalog.endpoints[frozen.url].problem)
    always(good, whole(OWN, 500))
    try:
        assert (await asyncio.wait_for(gateway.post(chat("poison")), 4)).status == 500
    finally:
        stuck.cancel()


async def test_a_route_that_one_replica_lacks_is_served_by_another(rig):
    (older, _), gateway = await fleet(rig, 2, policy=FIRST)

    @older.answers
    async def answer(seen):
        seen.send(whole(OWN, 404) if "messages" in seen.target else whole())

    found = []
    for _ in range(10):
        found.append((await gateway.post(chat(), "/v1/messages")).status)
        await gateway.post()
    assert found == [200] * 10


async def test_a_request_that_the_last_replica_aborts_waits_for_its_successor(rig, engine):
    gateway = await rig.gateway(engine)
    table = gateway.inner.catalog.table
    old = replace(table.replicas[0], model="m")
    gateway.inner.apply(replace(table, replicas=(old,), models=(ModelEntry("m", hold=True),)))
    always(engine, whole(APIS["chat"].aborted_body))  # its /health outlives the abort a moment
    request = gateway.later()
    await until(lambda: gateway.queued or request.done())
    assert not request.done(), request.result().body
    request.cancel()


async def test_a_clients_400_is_not_turned_into_a_sick_replicas_500(rig):
    (sick, good), gateway = await fleet(rig, 2, policy=FIRST)
    always(sick, whole(OWN, 500))
    await statuses(gateway, 3)
    endpoint = gateway.inner.catalog.endpoints[good.url]
    endpoint.reputation = replace(endpoint.reputation, faults=1.0)  # one earlier blip
    always(good, whole(OWN, 400))
    assert (await gateway.post(chat("bad"))).status == 400


async def test_a_stream_that_fails_everywhere_after_its_opening_ejects_nobody(rig):
    engines, gateway = await fleet(rig, 4, policy=FIRST)
    for engine in engines:
        always(engine, stream(APIS["messages"].opening + APIS["messages"].error))
    for _ in range(15):
        await gateway.post(chat(stream=True), "/v1/messages")
    assert await gateway.metric("replica_up") == 4


async def test_a_clients_400_does_not_spend_the_budget_of_those_after_it(rig):
    (good, sick), gateway = await fleet(rig, 2)
    always(good, whole(OWN, 400))
    await gateway.post()
    always(sick, whole(OWN, 500))
    good.holds()
    requests = [gateway.later(chat(str(n))) for n in range(80)]
    await until(lambda: len(good.seen) + sum(one.done() for one in requests) == 81)
    for seen in good.seen[1:]:
        seen.send(whole())
    assert {reply.status for reply in await asyncio.gather(*requests)} == {200}


async def test_an_ejected_replica_that_refuses_its_trial_does_not_return(
    rig, impatient, monkeypatch
):
    monkeypatch.setattr("warmgate.routing.outliers.EJECTION_SECONDS", 0.05)
    (sick, _), gateway = await fleet(rig, 2, policy=FIRST)
    always(sick, whole(OWN, 429))
    await statuses(gateway, 3)
    await until(lambda: len(sick.seen) > 6)
    assert not await gateway.metric("replica_up", replica=sick.id)
