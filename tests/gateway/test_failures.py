"""Bodies that kill engines, engines that stand still, models that sleep, and a gateway's end."""

import asyncio
import json
import signal

import openai
import pytest
from msgspec.structs import replace

from tests.support.gateways import Running, chat
from tests.support.sick import FIRST, STILL
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.routing import health
from warmgate.routing.poison import BAN_SECONDS, HEAVY, LIGHT, Crash, Suspects
from warmgate.routing.protocol.table import ModelEntry

pytestmark = pytest.mark.slow

ABORTED = b'{"choices":[{"finish_reason":"abort"}]}'


def die_of_poison(engines, otherwise=lambda seen: seen.send(whole())):
    for engine in engines:

        async def answer(seen, engine=engine):
            await engine.stop() if b"poison" in seen.body else otherwise(seen)

        engine.answer = answer


def deaths(engines):
    return sum(b"poison" in seen.body for engine in engines for seen in engine.seen)


async def test_a_body_that_kills_two_engines_is_refused_by_every_gateway(rig):
    engines = [await rig.upstream() for _ in range(4)]
    first, second = await rig.peers(2, *engines)
    die_of_poison(engines)
    assert (await first.post(chat("poison"))).error["code"] == "request_kills_engines"
    await until(lambda: any(len(s) == 2 for s in second.inner.router.suspects.by_body.values()))
    assert (await second.post(chat("poison"))).status == 422
    assert (await second.post(chat("wholesome"))).ok and deaths(engines) == 2
    client = first.sdk().with_options(max_retries=5)
    with pytest.raises(openai.UnprocessableEntityError):
        await client.chat.completions.create(**chat("poison 2"))
    assert await first.metric("requests_total", outcome="invalid") == 2


async def test_its_neighbours_are_not_blamed(rig):
    engines = [await rig.upstream() for _ in range(3)]
    gateway = await rig.gateway(*engines, policy="round-robin")
    die_of_poison(engines, otherwise=lambda seen: None)
    neighbours = [gateway.later(chat(str(number))) for number in range(9)]
    await until(lambda: sum(len(engine.seen) for engine in engines) == 9)
    assert (await gateway.post(chat("poison"))).status == 422
    [survivor] = [engine for engine in engines if not deaths([engine])]
    die_of_poison([survivor])
    for seen in list(survivor.seen):
        seen.send(whole())
    assert [reply.status for reply in await asyncio.gather(*neighbours)] == [200] * 9


async def test_a_body_that_is_slow_to_kill_does_not_get_its_neighbour_banned(rig):
    engines = [await rig.upstream() for _ in range(4)]
    gateway = await rig.gateway(*engines, policy=FIRST)
    for engine in engines:
        engine.holds()
    neighbour = gateway.later(chat("wholesome"))
    await until(lambda: engines[0].seen)
    poison = gateway.later(chat("poison"))
    for engine in engines[:2]:
        await until(lambda engine=engine: len(engine.seen) == 2)
        await engine.stop()
    die_of_poison(engines[2:])
    assert ((await neighbour).status, (await poison).status) == (200, 422)


async def test_a_node_whose_engines_end_one_by_one_gets_no_request_banned(rig):
    engines = [await rig.upstream(host) for host in ("127.0.0.1", "127.0.0.1", "127.0.0.2")]
    gateway = await rig.gateway(*engines, policy=FIRST)
    table = gateway.inner.catalog.table
    ours = tuple(replace(entry, model="m") for entry in table.replicas)
    gateway.inner.apply(replace(table, replicas=ours))
    die_of_poison(engines[:2])
    assert (await gateway.post(chat("poison"))).ok and deaths(engines[:2]) == 2


async def test_two_broken_connections_to_a_living_engine_get_no_request_banned(
    gateway, engine, monkeypatch
):
    for module in ("routing.poison", "gateway.upstream.endpoint"):
        monkeypatch.setattr(f"warmgate.{module}.SAME_DEATH_SECONDS", 0)
    working = engine.answer

    @engine.answers
    async def reset(seen):
        seen.writer.transport.abort()

    assert [(await gateway.post()).status for _ in range(2)] == [502, 502]
    engine.answer = working
    assert (await gateway.post()).ok


async def test_engines_that_are_told_to_end_get_no_request_banned(rig):
    engines = [await rig.upstream() for _ in range(3)]
    gateway = await rig.gateway(*engines, policy=FIRST)
    for engine in engines[:2]:

        async def abort(seen, engine=engine):
            engine.health = 503
            seen.send(whole(ABORTED))

        engine.answer = abort
    assert (await gateway.post()).ok and all(engine.seen for engine in engines)


def test_crashes_count_once_per_death_and_expire():
    suspects = Suspects()
    for _ in range(20):
        suspects.add(1, Crash("a", HEAVY, 0.0))
    assert suspects.is_suspect(1, 1.0) and not suspects.is_banned(1, 1.0)
    suspects.add(1, Crash("a", LIGHT, 30.0))
    assert not suspects.is_banned(1, 31.0)
    suspects.add(1, Crash("b", LIGHT, 30.0))
    assert suspects.is_banned(1, 29 + BAN_SECONDS) and not suspects.is_banned(1, 31 + BAN_SECONDS)
    suspects.expire(31 + BAN_SECONDS)
    assert not suspects.by_body


@pytest.mark.parametrize(
    "sent",
    [whole(b"{}", 500), whole(ABORTED), STREAM_HEAD.replace(b"text/event-stream", b"text/json")],
)
async def test_a_dying_engines_answer_is_not_the_clients(rig, sent):
    dying, good = await rig.upstream(), await rig.upstream()
    gateway = await rig.gateway(dying, good, policy="round-robin")

    @dying.answers
    async def last_words(seen):
        dying.health = 503
        seen.send(sent)
        seen.writer.close()

    reply = await gateway.post()
    assert (reply.status, reply.headers["x-warmgate-replica"], len(dying.seen)) == (200, good.id, 1)


async def test_an_echo_of_a_dying_engines_words_is_passed_on(gateway, engine):
    @engine.answers
    async def echo(seen):
        seen.send(whole(ABORTED))

    assert (await gateway.post({"model": "m", "input": "a"}, "/v1/responses")).body == ABORTED


async def test_a_silent_replicas_request_moves_on(rig, impatient):
    frozen, good = await rig.upstream(), await rig.upstream()
    gateway = await rig.gateway(frozen, good, policy="round-robin")
    frozen.holds()
    request = gateway.later()
    await until(lambda: frozen.seen)
    frozen._get = lambda target: b""
    assert (await request).headers["x-warmgate-replica"] == good.id


async def test_so_does_an_unhealthy_ones(rig, impatient):
    unwell, good = await rig.upstream(), await rig.upstream()
    gateway = await rig.gateway(unwell, good, policy="round-robin")
    unwell.holds()
    request = gateway.later()
    await until(lambda: unwell.seen)
    unwell.health = 503
    assert (await request).headers["x-warmgate-replica"] == good.id


@pytest.mark.parametrize("field", [b"reasoning", b"content"])
async def test_a_stream_that_could_not_go_on_elsewhere_stays(rig, impatient, monkeypatch, field):
    for name in ("MOVE_BEGUN_SECONDS", "MOVE_WAITING_SECONDS"):
        monkeypatch.setattr(health, name, 0)
    slow, other = await rig.upstream(metrics=STILL), await rig.upstream()

    @other.answers
    async def has_no_tokenizer(seen):
        seen.send(whole(status=404))

    gateway = await rig.gateway(slow, other, policy="round-robin")
    slow.holds()
    request = gateway.later(chat(stream=True))
    [seen] = await until(lambda: slow.seen)
    seen.send(STREAM_HEAD + chunk(thought := event("Hm").replace(b"content", field)))
    await until(lambda: gateway.inner.catalog.endpoints[slow.url].problem)
    count = slow.checks
    await until(lambda: slow.checks > count + 2)
    seen.send(chunk(DONE) + END)
    assert (await request).body == thought + DONE


async def test_a_healthy_replica_without_progress_is_left_by_all_until_it_moves(rig, impatient):
    stuck, good = await rig.upstream(metrics=STILL), await rig.upstream()
    first, second = await rig.peers(2, stuck, good, policy="round-robin")
    working = stuck.answer

    @stuck.answers
    async def open_and_hang(seen):
        seen.send(STREAM_HEAD)

    @good.answers
    async def stream(seen):
        seen.send(STREAM_HEAD + chunk(DONE) + END)

    assert (await first.post(chat(stream=True))).body == DONE
    await until(lambda: second.metric("replica_up", replica=good.id))
    assert not await second.metric("replica_up", replica=stuck.id)
    replies = [await second.post() for _ in range(4)]
    assert {reply.headers["x-warmgate-replica"] for reply in replies} == {good.id}
    stuck.answer = working
    for gateway in (first, second):
        await until(lambda gateway=gateway: gateway.metric("replica_up", replica=stuck.id))


@pytest.mark.parametrize("case", ["counters move", "another stream flows", "slow reader", "blind"])
async def test_a_slow_replica_is_left_alone(rig, impatient, case):
    slow = await rig.upstream(metrics=None if case == "blind" else STILL)
    gateway = await rig.gateway(slow, await rig.upstream(), policy="round-robin")
    slow.holds()
    opening = asyncio.ensure_future(gateway.open())
    [seen] = await until(lambda: slow.seen)
    if case in ("slow reader", "another stream flows"):
        seen.send(STREAM_HEAD + chunk(event("x" * 60_000)) * (400 if case == "slow reader" else 1))
        await opening
    if case == "another stream flows":
        await gateway.post()
        waiting = gateway.later()
        await until(lambda: len(slow.seen) == 2)
    for step in range(40):  # of at least 30 ms each
        if case == "counters move":
            slow.metrics = f"{STILL}vllm:kv_cache_usage_perc {step / 100}\n"
        elif case == "another stream flows":
            seen.send(chunk(event("x")))
        count = slow.checks
        await until(lambda count=count: slow.checks > count)
        assert gateway.inner.catalog.endpoints[slow.url].standing == "serving"
    assert not seen.hung_up
    opening.cancel()
    if case == "another stream flows":
        waiting.cancel()


@pytest.mark.parametrize("metrics", [STILL, None])
async def test_comments_are_no_progress_and_no_answer(rig, impatient, metrics):
    stuck, good = await rig.upstream(metrics=metrics), await rig.upstream()
    gateway = await rig.gateway(stuck, good, policy="round-robin")
    stuck.holds()

    @good.answers
    async def stream(seen):
        seen.send(STREAM_HEAD + chunk(DONE) + END)

    request = gateway.later(chat(stream=True, n=2))
    [seen] = await until(lambda: stuck.seen)
    seen.send(STREAM_HEAD)
    await until(lambda: seen.hung_up or seen.send(chunk(b": keep-alive\n\n")))
    assert (await request).body.replace(b": keep-alive\n\n", b"") == DONE


async def test_requests_wait_for_a_model_that_sleeps_and_probes_wake_nothing(rig, engine):
    gateway = await rig.gateway(engine, queue_seconds=0.01, start_seconds=30)
    awake = gateway.inner.catalog.table
    asleep = ModelEntry("m", hold=True, adapters=("sql",))
    gateway.inner.apply(replace(awake, replicas=(), models=(asleep,)))
    assert (await gateway.get("/readyz")).ok
    listed = json.loads((await gateway.get("/v1/models")).body)["data"]
    assert [card["id"] for card in listed] == ["m", "sql"] and not gateway.inner.queues.arrivals
    request = gateway.later()
    await until(lambda: gateway.queued)
    await asyncio.wait([request], timeout=0.05)  # past queue_seconds
    woken = replace(awake.replicas[0], model="m")
    gateway.inner.apply(replace(awake, replicas=(woken,), models=(ModelEntry("m"),)))
    assert (await request).ok

    gateway.inner.apply(replace(awake, replicas=(), models=(asleep,)))
    request = gateway.later()
    await until(lambda: gateway.queued)
    gateway.inner.apply(replace(awake, replicas=(), models=(ModelEntry("m", "It has no GPU."),)))
    assert "It has no GPU." in (await request).error["message"]


async def test_a_model_that_stops_answers_its_queue_and_no_newcomer(rig, engine):
    gateway = await rig.gateway(engine, max_requests=1)
    engine.holds()
    requests = [gateway.later(chat(str(number))) for number in range(3)]
    await until(lambda: gateway.queued == 2 and engine.seen)
    table = gateway.inner.catalog.table
    gateway.inner.apply(replace(table, replicas=(replace(table.replicas[0], draining=True),)))
    assert (await gateway.post()).status == 503
    for count in (1, 2, 3):
        await until(lambda count=count: len(engine.seen) == count)
        engine.seen[-1].send(whole())
    assert all(reply.ok for reply in await asyncio.gather(*requests))


async def test_sigterm_turns_it_unready_first_and_its_requests_finish(rig, engine, launch):
    file = launch.folder / "proxy.yaml"
    file.write_text("gateway: {limits: {unready_seconds: 1, body_bytes: 1}}")
    proxy = await asyncio.to_thread(launch.proxy, [engine.url], "-c", file)
    gateway = Running(None, int(proxy.url.rpartition(":")[2]), rig.session, rig.stack)
    assert (await gateway.post()).status == 413
    file.write_text("gateway: {limits: {unready_seconds: 2}}")
    proxy.process.send_signal(signal.SIGHUP)

    async def answers(status, request):
        return (await request).status == status

    await until(lambda: answers(200, gateway.post()))
    engine.holds()
    requests = [gateway.later()]
    await until(lambda: len(engine.seen) == 2)
    proxy.process.terminate()
    await until(lambda: answers(503, gateway.get("/readyz")))
    requests.append(gateway.later())
    await until(lambda: len(engine.seen) == 3)

    async def refuses():
        try:
            await gateway.get("/livez")
        except OSError:
            return True

    await until(refuses)
    for seen in engine.seen[1:]:
        seen.send(whole())
    assert all(reply.ok for reply in await asyncio.gather(*requests))
    assert await asyncio.to_thread(proxy.process.wait, 20) == 0
