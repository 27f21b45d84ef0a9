"""A request's record: what it waited for, who may read it, and what `warmgate why` makes of it."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from tests.support.explained import record_of, settled, sim, text
from tests.support.gateways import chat
from tests.support.processes import warmgate
from tests.support.tenants import as_, tenant
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.cli import story
from warmgate.gateway.observe import recent
from warmgate.routing.misses import Reason
from warmgate.routing.outcome import End
from warmgate.routing.protocol.table import ModelEntry
from warmgate.routing.schedule.ticket import Cause

LARGE_CACHE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="1000000"} 1.0\n'
STREAM = STREAM_HEAD + chunk(event("a") + DONE) + END


async def paced(rig, count):
    """Two gateways that have seen an engine take a fifth of a second for 4,000 bytes."""
    engines = [await rig.upstream(metrics=LARGE_CACHE) for _ in range(count)]
    gateways = await rig.peers(2, *engines, queue_seconds=3600)
    replicas = [one for gateway in gateways for one in gateway.inner.router.replicas.values()]
    await until(lambda: all(one.reading.cache_tokens for one in replicas))

    async def slowly(seen):
        await asyncio.sleep(0.2)
        seen.send(STREAM)

    for engine in engines:
        engine.answers(slowly)
    while not all(one.is_paced for one in replicas):
        await asyncio.gather(*(gateways[0].post(chat(text(800), stream=True)) for _ in engines))
        await settled(gateways)
    return gateways, engines


async def waits_behind(gateways, engines, running, waiting):
    for engine in engines:
        engine.seen.clear(), engine.holds()
    first = gateways[0].later(running)
    await until(lambda: gateways[1].load and any(engine.seen for engine in engines))
    second = gateways[1].later(waiting)
    await until(lambda: gateways[1].queued)
    [busy] = [engine for engine in engines if engine.seen]
    busy.seen[0].send(STREAM)
    await until(lambda: len(busy.seen) == 2)
    busy.seen[1].send(STREAM)
    await first
    return await record_of(gateways[0], await second)


async def test_a_wait_for_room(rig, engine):
    gateways = await rig.peers(2, engine, max_requests=1)
    record = await waits_behind(gateways, [engine], chat("a", stream=True), chat("b", stream=True))
    [call] = record["calls"]
    assert record["waited_for"] == "room" and 0 < record["queue_seconds"] <= call["start_seconds"]
    assert "every replica was full" in " ".join(story.story(record))


async def test_a_wait_for_a_prefill(rig):
    bodies = (chat(letter * 2_000_000, stream=True) for letter in "ab")
    assert (await waits_behind(*await paced(rig, 1), *bodies))["waited_for"] == "prefill"


async def test_a_wait_for_the_warm_replica(rig):
    gateways, engines = await paced(rig, 2)
    await gateways[0].post(chat(opening := "o" * 3_000_000, "Hello.", stream=True))
    await settled(gateways)
    for replica in (one for gateway in gateways for one in gateway.inner.router.replicas.values()):
        replica.prefill.speed = 20_000  # Or the next prefill would seem to be over at once.
    bodies = (chat(opening, letter * 1_000_000, stream=True) for letter in "ab")
    assert (await waits_behind(gateways, engines, *bodies))["waited_for"] == "warm_replica"


async def test_a_wait_for_a_start(rig, engine):
    gateways = await rig.peers(2, engine)
    table, woken = gateways[1].inner.catalog.table, await rig.upstream(models=["asleep"])
    gateways[1].inner.apply(table := replace(table, models=(ModelEntry("asleep", hold=True),)))
    request = gateways[1].later(chat(model="asleep"))
    await until(lambda: gateways[1].queued)
    new = replace(table.replicas[0], id="asleep-0", url=woken.url)
    gateways[1].inner.apply(replace(table, replicas=(*table.replicas, new)))
    assert (await record_of(gateways[0], await request))["waited_for"] == "start"


async def test_the_record_is_the_logs_line_and_has_each_call(rig, tmp_path):
    engines, log = [await rig.upstream() for _ in range(2)], tmp_path / "log"
    gateway = await rig.gateway(*engines, settings={"access_log": str(log)})

    async def the_first_fails(seen):
        seen.send(STREAM if sum(len(one.seen) for one in engines) > 1 else whole(status=500))

    for engine in engines:
        engine.answers(the_first_fails)
    parent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "x-request-id": "a/b c"}
    record = await record_of(gateway, await gateway.post(chat(stream=True), headers=parent))
    await until(lambda: log.exists() and log.read_text())
    assert json.loads(log.read_text()) == record and record["trace_id"] == "ab" * 16
    failed, answered = record["calls"]
    assert (failed["end"], answered["end"]) == ("error", "answered")
    assert failed["replica"] != answered["replica"] == record["replica"]
    assert failed["first_token_seconds"] is None and answered["first_token_seconds"] > 0
    assert record["started"] < record["time"] and record["error_code"] is None


async def test_only_its_tenant_and_admins_see_a_record(rig, engine):
    limited = tenant("a", limits={"requests_per_minute": 1}, priority="low")
    tenants = [limited, tenant("b"), tenant("boss", admin=True)]
    first, second = await rig.peers(2, engine, tenants=tenants, store="none")
    await first.post(headers=as_("a") | {"x-request-id": "mine"})
    refused = await first.post(headers=as_("a"))
    assert (await record_of(second, refused, as_("a")))["error_code"] == "rate_limit_exceeded"
    assert await first.metric("refusals_total", tenant="a", code="rate_limit_exceeded") == 1
    assert await first.metric("time_to_first_token_by_priority_seconds_count", priority="low") == 1
    for name, status in (("a", 200), ("b", 404), ("boss", 200), ("nobody", 401)):
        assert (await second.get("/v1/requests/mine", headers=as_(name))).status == status
    same_id = await second.post(headers=as_("b") | {"x-request-id": "mine"})
    for name, count in (("a", 2), ("b", 1)):
        assert (await record_of(second, same_id, as_(name)))["tenant"] == name
        listed = json.loads((await second.get("/v1/requests", headers=as_(name))).body)["data"]
        assert [one["tenant"] for one in listed] == [name] * count


async def test_records_are_bounded_and_the_failed_stay_longer(rig, engine, monkeypatch):
    monkeypatch.setattr(recent, "KEPT", 3)
    gateway = await rig.gateway(engine)
    await gateway.post(headers={"x-request-id": "fine"})

    @engine.answers
    async def fails_once(seen):
        seen.send(whole(status=500 if seen.headers["x-request-id"] == "failed" else 200))

    for id in ("failed", "a", "b", "c"):
        await gateway.post(headers={"x-request-id": id})
    found = [(await gateway.get(f"/v1/requests/{id}")).status for id in ("fine", "failed", "a")]
    assert found == [404, 200, 200]


async def test_a_peer_that_does_not_answer_is_not_taken_for_a_no(rig, engine):
    first, second = await rig.peers(2, engine)
    reply = await first.post()
    first.inner.peers._questions.hear = lambda link, message: None
    found = await second.get(f"/v1/requests/{reply.headers['x-request-id']}")
    assert (found.status, found.error["code"]) == (503, "peer_unavailable")


async def test_only_a_stream_has_a_time_for_each_token(rig):
    gateway = await rig.gateway(await sim(rig))
    for stream in (True, False):
        await gateway.post(chat(max_tokens=20, stream=stream))
    assert await gateway.metric("time_per_output_token_seconds_count", model="m") == 1
    assert await gateway.metric("time_per_output_token_seconds_sum", model="m") > 0


def test_the_story_has_words_for_every_cause():
    assert (set(story._WAITS), set(story._MISSES)) == (set(Cause), set(Reason))
    assert {end.name.lower() for end in End} - set(story._ENDS) == {"answered"}


@pytest.mark.slow
async def test_the_command(rig):
    gateways = await rig.peers(2, await sim(rig), tenants=[tenant("a")], store="none")
    question = text()
    for id in ("first", "second/\t#2"):
        headers = as_("a") | {"x-request-id": id}
        await gateways[0].post(chat(text(), question, max_tokens=3, stream=True), headers=headers)

    async def why(*words, key="sk-a"):
        words = ("why", *words, "--url", gateways[1].url)
        return await asyncio.to_thread(warmgate, *words, env={"WARMGATE_API_KEYS": key})

    told = (await why("second/\t#2")).stdout
    assert "for m came from a" in told and "Its system text" in told and "with 3 tokens" in told
    assert json.loads((await why("first", "--json")).stdout)["cache_miss"]["reason"] == "new"
    assert "second/?#2" in (await why("--slowest")).stdout
    assert "set gateway.access_log" in (await why("other")).stderr
    assert "Set WARMGATE_API_KEYS" in (await why("first", key="wrong")).stderr


@pytest.mark.parametrize(("status", "state"), [(500, "failing"), (400, "refusing")])
async def test_errors_at_any_gateway_show(rig, engine, status, state):
    @engine.answers
    async def answer(seen):
        seen.send(whole(status=status))

    first, second = await rig.peers(2, engine)
    for _ in range(3):
        await first.post()
    traffic = (await (await second.session.get(f"{second.url}/status.json")).json())["traffic"]
    assert traffic["model:m"]["trouble"] == traffic[f"replica:{engine.id}"]["trouble"] == state
    assert sum(traffic["model:m"]["outcomes"].values()) == 3
