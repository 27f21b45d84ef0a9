"""Replicas that live on and do harm: sick, full, slow or merely different."""

import asyncio
import json
import re
import time

import pytest
from msgspec.structs import replace

from tests.support.dialects import APIS
from tests.support.gateways import chat
from tests.support.sick import BUSY, FIRST, OWN, STILL, always, fleet, requests_at, statuses
from tests.support.upstreams import END, STREAM_HEAD, chunk, whole
from tests.support.waiting import until
from warmgate.gateway import clock
from warmgate.gateway.cluster import catalog
from warmgate.routing import health, outcome, outliers
from warmgate.routing.protocol.table import ModelEntry

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sick", [1, 2, 3])
@pytest.mark.parametrize("status", [500, 502, 503, 429, None])
async def test_replicas_that_fail_everything_are_ejected_and_no_client_notices(rig, status, sick):
    engines, gateway = await fleet(rig, 4)
    for engine in engines[:sick]:
        always(engine, status and whole(OWN, status))
    assert set(await statuses(gateway, 60)) == {200}
    assert await gateway.metric("replica_up") == 4 - sick
    assert await gateway.metric("replica_ejections_total") == sick
    assert requests_at(*engines[:sick]) <= 5 * sick
    replicas = json.loads((await gateway.get("/status.json")).body)["replicas"]
    assert [one["ejected"] for one in replicas] == [n < sick for n in range(4)]
    assert re.search(r"failed (\d) of its last \1 requests", replicas[0]["reason"])


@pytest.mark.parametrize("status", [400, 401, 404, 422])
async def test_so_is_one_that_refuses_everything_once_it_stands_out(rig, status):
    engines, gateway = await fleet(rig, 4)
    always(engines[0], whole(OWN, status))
    assert (await statuses(gateway, 60)).count(status) == (0 if status == 404 else 2)
    assert not await gateway.metric("replica_up", replica=engines[0].id)


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_an_error_that_another_replica_does_not_give_is_not_the_clients(rig, api, streamed):
    (sick, good), gateway = await fleet(rig, 2, policy=FIRST)
    always(sick, STREAM_HEAD + chunk(api.error) + END if streamed else whole(OWN, 500))
    always(good, STREAM_HEAD + chunk(api.stream) + END if streamed else whole(api.body))
    for _ in range(5):
        reply = await gateway.post(chat(stream=streamed), api.path)
        assert reply.body == (api.stream if streamed else api.body)
    assert len(sick.seen) == await gateway.metric("retries_total", reason="engine_error") == 3


async def test_one_that_fails_a_third_is_ejected_too(rig):
    engines, gateway = await fleet(rig, 4)

    @engines[0].answers
    async def sometimes(seen):
        seen.send(whole(status=200 if len(engines[0].seen) % 3 else 500))

    assert set(await statuses(gateway, 100)) == {200} and len(engines[0].seen) == 9


@pytest.mark.parametrize("status", [500, 503, None])
async def test_an_outage_is_relayed_ejects_nobody_and_is_not_multiplied(rig, status):
    engines, gateway = await fleet(rig, 4)
    for engine in engines:
        always(engine, status and whole(OWN, status))
    started = time.monotonic()
    assert set(await statuses(gateway, 200)) == {status or 502}
    assert requests_at(*engines) <= 200 * 1.1 + 14 + (time.monotonic() - started)
    assert await gateway.metric("replica_up") == 4


async def test_a_request_that_fails_everywhere_counts_against_nobody(rig):
    engines, gateway = await fleet(rig, 3)
    for engine in engines:

        async def answer(seen):
            seen.send(whole(OWN, 500) if b"poison" in seen.body else whole())

        engine.answer = answer
    for _ in range(30):
        assert (await gateway.post(chat("poison"))).body == OWN and (await gateway.post()).ok
    assert not await gateway.metric("replica_ejections_total")


async def test_the_ejected_serve_when_nobody_else_is_left(rig):
    (sick, good), gateway = await fleet(rig, 2, policy=FIRST)
    always(sick, whole(OWN, 500))
    await statuses(gateway, 3)
    assert await gateway.metric("replica_ejections_total") == 1
    del sick.answer
    await good.stop()
    assert (await gateway.post()).headers["x-warmgate-replica"] == sick.id


async def test_it_returns_only_after_a_trial_and_peers_eject_it_too(rig, impatient, monkeypatch):
    monkeypatch.setattr(outliers, "EJECTION_SECONDS", 0.05)
    sick, good = await rig.upstream(), await rig.upstream()
    first, second = await rig.peers(2, sick, good, policy=FIRST)
    always(sick, whole(OWN, 500))
    await statuses(first, 3)
    await until(lambda: second.metric("replica_ejections_total"))
    await until(lambda: len(sick.seen) > 8)
    assert set(await statuses(second, 5)) == {200} and requests_at(sick) == 3
    assert first.inner.catalog.endpoints[sick.url].reputation.outlier_seconds(clock.awake()) > 0
    del sick.answer
    for gateway in (first, second):
        await until(lambda gateway=gateway: gateway.metric("replica_up", replica=sick.id))
        assert (await gateway.post()).headers["x-warmgate-replica"] == sick.id


async def test_a_fast_failure_is_no_spare_capacity(rig, monkeypatch):
    monkeypatch.setattr("warmgate.gateway.upstream.endpoint._FAILING_SECONDS", 600)
    (sick, *others), gateway = await fleet(rig, 3, policy="prefix")
    always(sick, whole(OWN, 500))
    requests = []
    for engine in others:
        engine.holds()
    for count in range(1, 31):  # none ends, so nothing shows yet whose fault the errors are
        requests.append(gateway.later(chat(str(count))))
        await until(lambda count=count: requests_at(*others) == count)
    assert len(sick.seen) <= 3
    for request in requests:
        request.cancel()


@pytest.mark.parametrize("answer", [BUSY, BUSY.replace(b"503", b"429")], ids=["503", "429"])
async def test_a_full_replicas_request_goes_to_another_and_nobody_is_ejected(rig, answer):
    (full, _), gateway = await fleet(rig, 2, policy=FIRST)
    always(full, answer)
    assert set(await statuses(gateway, 20)) == {200}
    assert len(full.seen) == await gateway.metric("retries_total", reason="replica_full") < 10
    assert await gateway.metric("replica_up") == 2
    del full.answer

    async def is_used_again():
        return (await gateway.post()).headers["x-warmgate-replica"] == full.id

    await until(is_used_again)


@pytest.mark.parametrize("words", [BUSY, whole(OWN, 503)], ids=["says why", "has work"])
async def test_when_all_are_full_it_waits_in_the_queue(rig, engine, words):
    gateway = await rig.gateway(engine)
    engine.holds()
    opening = asyncio.ensure_future(gateway.open(chat(stream=True)))
    [running] = await until(lambda: engine.seen)
    running.send(STREAM_HEAD + chunk(APIS["chat"].opening))
    await until(lambda: not gateway.inner.buffers["m"])
    always(engine, words)
    waiting = gateway.later()
    await until(lambda: gateway.queued)
    del engine.answer
    running.send(chunk(APIS["chat"].last) + END)
    assert (await waiting).ok
    (await opening).close()


async def test_one_that_stays_full_has_the_last_word(rig, engine):
    gateway = await rig.gateway(engine, queue_seconds=0.3)
    always(engine, BUSY)
    assert "currently busy" in (await gateway.post()).error["message"]


async def test_a_long_prompt_goes_to_the_replica_that_takes_it(rig):
    short = await rig.upstream(models=[{"id": "m", "max_model_len": 100}])
    long = await rig.upstream(models=[{"id": "m", "max_model_len": 1000}])
    gateway = await rig.gateway(short, long, policy=FIRST)
    for size in (1000, 100_000):
        assert (await gateway.post(chat("x" * size))).headers["x-warmgate-replica"] == long.id
    assert not short.seen and (await gateway.post()).headers["x-warmgate-replica"] == short.id


@pytest.mark.parametrize("differs", [False, True])
async def test_a_refusal_is_put_to_another_version_but_not_to_the_same(rig, differs):
    (old, twin, new), gateway = await fleet(rig, 3, policy=FIRST)
    table = gateway.inner.catalog.table
    last = replace(table.replicas[2], version="2" * differs)
    gateway.inner.apply(replace(table, replicas=(*table.replicas[:2], last)))
    always(old, whole(OWN, 400))
    assert await statuses(gateway, 6) == [200 if differs else 400] * 6
    assert not twin.seen and len(new.seen) == 6 * differs
    assert await gateway.metric("replica_up") == 3


@pytest.mark.parametrize("count", [2, 4])
async def test_a_request_that_stalls_each_engine_once_is_answered_and_not_banned(
    rig,
    impatient,
    count,
):
    engines = [await rig.upstream(metrics=STILL) for _ in range(count)]
    gateway = await rig.gateway(*engines, policy=FIRST)
    for engine in engines:

        async def compiles(seen):
            asyncio.get_running_loop().call_later(1.5, seen.send, whole())

        engine.answer = compiles
    assert (await gateway.post()).ok and not gateway.inner.router.suspects.by_body
    assert requests_at(*engines) <= 2


async def test_slow_checks_move_no_request_from_an_engine_that_works(rig, impatient):
    flooded, other = await rig.upstream(metrics=STILL), await rig.upstream()
    gateway = await rig.gateway(flooded, other, policy=FIRST)

    @flooded.answers
    async def only_trials(seen):
        seen.send(whole() * (b'"Hello"' in seen.body))

    request = gateway.later()
    [seen] = await until(lambda: flooded.seen)
    flooded._get = lambda target: b""
    await until(lambda: len(flooded.seen) > 4)  # longer than a silence may last
    seen.send(whole())
    assert (await request).ok and not other.seen


async def test_a_server_that_takes_one_request_at_a_time_is_not_dead(rig, engine, monkeypatch):
    for name in ("SILENCE_SECONDS", "GIVE_UP_SILENT_SECONDS"):
        monkeypatch.setattr(health, name, 1.0)
    gateway, get = await rig.gateway(engine), engine._get

    @engine.answers
    async def block(seen):
        engine._get = lambda target: b""

    first = gateway.later()
    endpoint = gateway.inner.catalog.endpoints[engine.url]
    await until(lambda: engine.seen and endpoint.health.quiet_seconds > 2)
    second = gateway.later()
    await until(lambda: len(engine.seen) == 2)
    engine._get = get
    for seen in engine.seen:
        seen.send(whole())
    assert (await first).ok and (await second).ok


@pytest.mark.parametrize(("deaths", "status"), [(2, 200), (3, 422)])
async def test_two_deaths_that_take_their_time_ban_nobody(rig, monkeypatch, deaths, status):
    monkeypatch.setattr(outcome, "INSTANT_SECONDS", 0)
    engines, gateway = await fleet(rig, 4, policy=FIRST)
    for engine in engines[:deaths]:
        engine.holds()
    request = gateway.later()
    for engine in engines[:deaths]:
        await until(lambda engine=engine: engine.seen)
        await engine.stop()
    assert (await request).status == (await gateway.post()).status == status


@pytest.mark.parametrize("table_says", ["hold", "no", "nothing"])
async def test_a_request_in_flight_waits_for_the_last_replicas_successor(
    rig, engine, monkeypatch, table_says
):
    monkeypatch.setattr(catalog, "TABLE_SECONDS", 0.2 if table_says == "nothing" else 600)
    successor = await rig.upstream()
    gateway = await rig.gateway(engine, successor)
    table = gateway.inner.catalog.table
    old, new = (replace(entry, model="m") for entry in table.replicas)
    gateway.inner.apply(replace(table, replicas=(old,), models=(ModelEntry("m"),)))
    engine.holds()
    request = gateway.later()
    await until(lambda: engine.seen)
    await engine.stop()
    if table_says != "nothing":
        await until(lambda: gateway.queued)
        model = ModelEntry("m", hold=table_says == "hold")
        gateway.inner.apply(replace(table, replicas=(), models=(model,)))
    if table_says == "hold":
        gateway.inner.apply(replace(table, replicas=(new,), models=(ModelEntry("m"),)))
    assert (await request).status == (200 if table_says == "hold" else 502)


@pytest.mark.parametrize("is_replaced", [True, False])
async def test_a_held_request_outlasts_a_replica_that_dies_before_its_first_check(
    rig, engine, monkeypatch, is_replaced
):
    monkeypatch.setattr(catalog, "TABLE_SECONDS", 600 if is_replaced else 0.2)
    successor = await rig.upstream()
    gateway = await rig.gateway(engine, successor)
    table = replace(gateway.inner.catalog.table, models=(ModelEntry("m"),))
    dead, new = (replace(entry, model="m") for entry in table.replicas)
    gateway.inner.apply(replace(table, replicas=(), models=(ModelEntry("m", hold=True),)))
    await engine.stop()
    request = gateway.later()
    await until(lambda: gateway.queued)
    gateway.inner.apply(replace(table, replicas=(dead,)))
    await until(lambda: "refuses" in gateway.inner.catalog.endpoints[dead.url].problem)
    if is_replaced:
        gateway.inner.apply(replace(table, replicas=(new,)))
    reply = await request
    assert reply.status == (200 if is_replaced else 503)
    assert is_replaced or f"{dead.id} refuses connections" in reply.error["message"]


@pytest.mark.parametrize("is_replaced", [True, False])
async def test_a_request_outlasts_a_last_replica_that_is_cut_off_and_still_in_rotation(
    rig, engine, monkeypatch, is_replaced
):
    async def time_out():
        raise TimeoutError

    gateway = await rig.gateway(engine, await rig.upstream())
    table = replace(gateway.inner.catalog.table, models=(ModelEntry("m", hold=is_replaced),))
    cut_off, new = (replace(entry, model="m") for entry in table.replicas)
    gateway.inner.apply(replace(table, replicas=(cut_off,)))
    pool = gateway.inner.catalog.endpoints[cut_off.url].pool
    monkeypatch.setattr(pool, "take", lambda: None)
    monkeypatch.setattr(pool, "connect", time_out)
    request = gateway.later()
    await until(lambda: gateway.queued or request.done())
    if is_replaced:
        gateway.inner.apply(replace(table, replicas=(new,)))
    reply = await request
    assert reply.status == (200 if is_replaced else 503)
    assert is_replaced or "none could be reached" in reply.error["message"]


async def test_a_gateways_own_pause_is_nobody_elses_failure(rig, monkeypatch, caplog):
    for name in ("STALL", "SILENCE", "MOVE_WAITING", "GIVE_UP_SILENT"):
        monkeypatch.setattr(health, f"{name}_SECONDS", 2.5)
    engine, other = await rig.upstream(metrics=STILL), await rig.upstream(metrics=STILL)
    gateway = await rig.gateway(engine, other, policy=FIRST)
    engine.holds()
    request = gateway.later()
    [seen] = await until(lambda: engine.seen)
    late = []
    clock.Timer(2.95, lambda: late.append(1))
    time.sleep(3)  # the pause itself
    count = engine.checks
    await until(lambda: engine.checks > count)
    assert not late
    seen.send(whole())
    assert (await request).ok and "WARNING" not in caplog.text
    assert all(one.target != seen.target for one in other.seen)  # it may have had a trial


async def test_an_access_log_that_cannot_be_written_is_named_and_costs_no_request(rig, engine):
    gateway = await rig.gateway(engine, settings={"access_log": "/dev/full"})
    assert (await gateway.post()).ok

    async def warnings():
        return json.loads((await gateway.get("/status.json")).body)["warnings"]

    assert "/dev/full: No space left on device" in (await until(warnings))[0]
