"""For each API and each way to end: what the client sees, the metric's outcome, the log's line."""

import asyncio
import json
import socket
import struct
import time
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from tests.support.breaking import USAGE
from tests.support.dialects import APIS, data, named
from tests.support.gateways import chat
from tests.support.sick import FIRST, OWN, STILL, always, fleet, stream
from tests.support.upstreams import DONE, event, whole
from tests.support.waiting import until
from warmgate.gateway.request import decide
from warmgate.gateway.routes import FORWARDED
from warmgate.gateway.upstream import call

UNFRAMED = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n"


def reset(seen):
    linger = struct.pack("ii", 1, 0)
    seen.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    seen.writer.transport.abort()


async def asks(request, log, gateway):
    """The reply, and its one line in the log, which the metrics must agree with."""
    reply = await request
    await until(lambda: log.exists() and log.read_text())
    [line] = map(json.loads, log.read_text().splitlines())
    assert await gateway.metric("requests_total") == 1
    labels = {"outcome": line["outcome"], "replica": line["replica"] or ""}
    assert await gateway.metric("requests_total", **labels) == 1
    assert await gateway.metric("retries_total") == line["retries"]
    return reply, line


@pytest.fixture
def log(tmp_path):
    return tmp_path / "access.jsonl"


# What the first engine sends before it closes, and whether it is dead by then. The second would
# answer, but cannot resume. Then what the client gets: the first's answer, the second's, or the
# first's opening and our error.
STREAMED = {
    "whole": (lambda a: stream(a.stream), False, "first", "ok"),
    "whole, then cut": (lambda a: stream(a.stream, b""), True, "first", "ok"),
    "closed at once": (lambda a: b"", True, "second", "ok"),
    "opened, then cut": (lambda a: stream(b"", b""), True, "second", "ok"),
    "empty": (lambda a: stream(b""), False, "second", "ok"),
    "dying error first": (lambda a: stream(a.error), True, "second", "ok"),
    "abort first": (lambda a: stream(a.abort), False, "second", "ok"),
    "dying 500": (lambda a: whole(OWN, 500), True, "second", "ok"),
    "cut": (lambda a: stream(a.opening, b""), True, "our error", "broken"),
    "ended early": (lambda a: stream(a.opening), False, "our error", "broken"),
    "dying error": (lambda a: stream(a.opening + a.error), True, "our error", "broken"),
    "abort": (lambda a: stream(a.opening + a.abort), False, "our error", "broken"),
    "living error": (lambda a: stream(a.opening + a.error), False, "first", "engine_error"),
    "refused": (lambda a: whole(OWN, 400), False, "first", "engine_refused"),
}
UNSTREAMED = {
    "whole": (lambda a: whole(a.body), False, "first", "ok"),
    "whole, unframed": (lambda a: UNFRAMED + a.body, True, "first", "ok"),
    "closed at once": (lambda a: b"", True, "second", "ok"),
    "cut": (lambda a: whole(a.body)[:-1], True, "second", "ok"),
    "cut, unframed": (lambda a: UNFRAMED + a.body[:-1], True, "second", "ok"),
    "abort": (lambda a: whole(a.aborted_body), False, "second", "ok"),
    "dying 500": (lambda a: whole(OWN, 500), True, "second", "ok"),
    "refused": (lambda a: whole(OWN, 400), False, "first", "engine_refused"),
}
ENDS = {f"streamed, {name}": (True, *row) for name, row in STREAMED.items()}
ENDS |= {f"unstreamed, {name}": (False, *row) for name, row in UNSTREAMED.items()}


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@pytest.mark.parametrize(("streamed", "sends", "dies", "sees", "outcome"), ENDS.values(), ids=ENDS)
async def test_each_end(rig, log, api, streamed, sends, dies, sees, outcome):
    first, second = await rig.upstream(), await rig.upstream()
    settings = {"access_log": str(log), "resume": False}
    gateway = await rig.gateway(first, second, policy=FIRST, settings=settings)
    good = api.stream if streamed else api.body

    @first.answers
    async def end(seen):
        first.health = 503 if dies else 200
        seen.send(sends(api))
        seen.writer.close()

    @second.answers
    async def answer(seen):
        seen.send(stream(good) if streamed else whole(good))

    reply, line = await asks(gateway.post(chat(stream=streamed), api.path), log, gateway)
    if sees == "our error":
        assert reply.body.startswith(api.opening)
        *name, ours = reply.body.removeprefix(api.opening).strip().split(b"\n")
        assert name == [b"event: error"] * (api.last != DONE)
        ours = json.loads(ours.removeprefix(b"data: "))
        assert ours["error"]["code"] == "replica_failed" and ours.get("sequence_number", 2) == 2
    else:
        own = {"ok": good, "engine_refused": OWN, "engine_error": api.opening + api.error}
        assert reply.body == own[outcome]
    assert line["status"] == reply.status == (400 if outcome == "engine_refused" else 200)
    answered = second if sees == "second" else first
    assert (line["outcome"], line["replica"], line["route"]) == (outcome, answered.id, api.path)
    assert line["retries"] == len(second.seen) == (sees == "second")


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("end", "status", "outcome"),
    [
        ("its own 500", 500, "engine_error"),
        ("nobody is left", 502, "broken"),
        ("client leaves", None, "abandoned"),
        ("our bug", 500, "gateway_error"),
    ],
)
async def test_each_end_without_an_answer(
    rig, log, monkeypatch, api, streamed, end, status, outcome
):
    engine = await rig.upstream()
    gateway = await rig.gateway(engine, settings={"access_log": str(log)})
    engine.holds()
    request = gateway.later(chat(stream=streamed), api.path)
    [seen] = await until(lambda: engine.seen)
    if end == "our bug":
        monkeypatch.delattr(decide, "outcome")
    if end == "client leaves":
        request.cancel()
    elif end == "its own 500":
        seen.send(whole(OWN, 500))
    else:
        await engine.stop()
    [reply], line = await asks(asyncio.gather(request, return_exceptions=True), log, gateway)
    assert (line["status"], line["outcome"], line["replica"]) == (status, outcome, engine.id)
    if status:
        assert reply.status == status and reply.error["message"]


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_a_stream_that_is_cut_at_shutdown_is_told_and_logged(rig, engine, log, api):
    gateway = await rig.gateway(engine, settings={"access_log": str(log)})
    engine.holds()
    request = gateway.later(chat(stream=True), api.path)
    [seen] = await until(lambda: engine.seen)
    seen.send(stream(api.opening, b""))
    await until(lambda: not gateway.inner.buffers["m"])
    await gateway.stop()
    assert b"shutting down" in (await request).body.removeprefix(api.opening)
    assert json.loads(log.read_text())["outcome"] == "unavailable"


@pytest.mark.parametrize("name", ["chat", "completions", "messages"])
async def test_a_finish_reason_is_end_enough(gateway, engine, name):
    api = APIS[name]

    @engine.answers
    async def answer(seen):
        seen.send(stream(api.opening + api.reason))

    assert (await gateway.post(chat(stream=True), api.path)).body == api.opening + api.reason
    assert await gateway.metric("requests_total", outcome="ok") == 1


async def test_text_of_unknown_length_that_is_cut_by_a_reset_is_not_whole(gateway, engine):
    engine.holds()
    opening = asyncio.ensure_future(gateway.open())
    [seen] = await until(lambda: engine.seen)
    seen.send(UNFRAMED.replace(b"application/json", b"text/plain") + b"half")
    async with await opening as reply:
        reset(seen)
        with pytest.raises(Exception, match="payload"):
            await reply.read()


async def test_errors_on_shared_connections_repeat_no_answer(gateway, engine):
    sent = event("a") + APIS["chat"].error

    @engine.answers
    async def answer(seen):
        seen.send(stream(sent))

    async def client():
        return {(await gateway.post(chat(stream=True))).body for _ in range(20)}

    assert await asyncio.gather(*(client() for _ in range(10))) == [{sent}] * 10
    assert len(engine.seen) == 200


@pytest.mark.parametrize("how", ["freezes later", "was down, and finishes"])
async def test_an_endpoint_is_watched_after_it_has_left_the_table(rig, impatient, how):
    leaving, good = await rig.upstream(metrics=STILL), await rig.upstream()
    gateway = await rig.gateway(leaving, *[good] * (how == "freezes later"), policy=FIRST)
    leaving.holds()
    request = gateway.later()
    [seen] = await until(lambda: leaving.seen)
    if how == "was down, and finishes":
        leaving.health = 503
        await until(lambda: not gateway.inner.own_routes.ready)
    table = gateway.inner.catalog.table
    gateway.inner.apply(replace(table, replicas=table.replicas[1:]))
    count = leaving.checks
    await until(lambda: leaving.checks > count)
    if how == "was down, and finishes":
        seen.send(whole())
    reply = await request
    assert reply.ok and reply.headers["x-warmgate-replica"] == (good if good.seen else leaving).id
    assert bool(good.seen) == (how == "freezes later")
    await until(lambda: not leaving._connections)


async def test_a_replicas_failures_outlive_it_for_a_while(gateway, engine):
    assert b'outcome="broken"' in (await gateway.get("/metrics")).body

    @engine.answers
    async def die(seen):
        await engine.stop()

    await gateway.post()
    gateway.inner.apply(replace(gateway.inner.catalog.table, replicas=()))
    assert await gateway.metric("requests_total", replica=engine.id, outcome="broken") == 1
    gateway.inner.metrics.tidy(time.monotonic() + 3600)
    assert not await gateway.metric("requests_total")


async def test_a_kept_connection_that_closes_late_was_not_stale(gateway, engine, monkeypatch):
    monkeypatch.setattr(call, "STALE_SECONDS", 0)
    await gateway.post()

    @engine.answers
    async def close(seen):
        seen.writer.close()

    assert (await gateway.post()).status == 502 and len(engine.seen) == 2
    assert not await gateway.metric("retries_total", reason="stale_connection")


async def test_a_body_that_a_dead_engine_never_had_is_not_blamed(rig, monkeypatch):
    dead, good = await rig.upstream(), await rig.upstream()
    gateway = await rig.gateway(dead, good, policy=FIRST)
    await gateway.post()
    pool = gateway.inner.catalog.endpoints[dead.url].pool
    take = pool.take

    def die_as_it_is_taken():
        monkeypatch.setattr(pool, "connect", AsyncMock(side_effect=ConnectionRefusedError))
        dead.health = 503
        with dead.seen[0].writer.get_extra_info("socket").dup() as its_end:
            its_end.shutdown(socket.SHUT_RDWR)
        return take()

    monkeypatch.setattr(pool, "take", die_as_it_is_taken)
    assert (await gateway.post()).headers["x-warmgate-replica"] == good.id
    assert not gateway.inner.router.suspects.by_body


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_a_stream_that_kills_engines_after_its_first_token_is_banned(rig, api):
    engines, gateway = await fleet(rig, 4, policy=FIRST, settings={"resume": False})
    for engine in engines:
        dies_after(engine, api.opening)
    found = [(await gateway.post(chat(stream=True), api.path)).status for _ in range(4)]
    assert found == [200, 200, 200, 422]


def dies_after(engine, events):
    @engine.answers
    async def die(seen):
        engine.health = 503
        seen.send(stream(events, b""))
        seen.writer.close()


def responses(id, *kinds):
    return b"".join(named(f"response.{kind}", response={"id": id}) for kind in kinds)


async def test_so_is_a_responses_stream_that_kills_them_before_it(rig):
    engines, gateway = await fleet(rig, 4, policy=FIRST)
    for engine in engines:
        dies_after(engine, responses("a", "created", "in_progress"))
    assert b"request_kills_engines" in (await gateway.post(chat(stream=True), "/v1/responses")).body
    assert (await gateway.post(chat(stream=True), "/v1/responses")).status == 422


@pytest.mark.parametrize("sent", [1, 2])
async def test_a_responses_stream_without_output_goes_on_under_its_first_id(rig, sent):
    (dying, good), gateway = await fleet(rig, 2, policy=FIRST)
    kinds = "created", "in_progress", "output_item.added", "completed"
    dies_after(dying, responses("resp_a", *kinds[:sent]))
    always(good, stream(responses("resp_b", *kinds)))
    reply = await gateway.post(chat(stream=True), "/v1/responses")
    assert reply.body == responses("resp_a", *kinds)


async def test_a_break_is_charged_to_the_replica_that_broke(rig, log):
    dying, other = await rig.upstream(), await rig.upstream()
    gateway = await rig.gateway(dying, other, policy=FIRST, settings={"access_log": str(log)})

    @dying.answers
    async def die(seen):
        seen.send(stream(event("a"), b""))
        seen.writer.close()

    @other.answers
    async def has_no_tokenizer(seen):
        seen.send(whole(status=404))

    _, line = await asks(gateway.post(chat(**USAGE)), log, gateway)
    assert (line["outcome"], line["replica"], line["retries"]) == ("broken", dying.id, 0)
    assert other.seen and not len(gateway.inner.router.replicas[other.url].index)


@pytest.mark.parametrize(
    ("name", "usage"),
    [
        ("chat", {"prompt_tokens": 7, "completion_tokens": 2, "details": {"cached_tokens": 1}}),
        ("responses", {"input_tokens": 7, "output_tokens": 2}),
        ("messages", {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 2}),
    ],
)
def test_usage_is_found_in_each_api(name, usage):
    tail = data({"text": '"usage":{"prompt_tokens":1}', "usage": usage, "more": "x" * 5000})
    tokens = FORWARDED[APIS[name].path].dialect.usage(tail + DONE)
    assert (tokens.prompt, tokens.completion) == (7, 2)


@pytest.mark.parametrize(
    ("fields", "is_whole"),
    [
        ({"n": 1}, True),
        ({"prompt": [1, 2]}, True),
        ({"n": 2}, False),
        ({"prompt": ["a", "b"]}, False),
    ],
)
async def test_one_finish_reason_does_not_end_a_stream_of_several_choices(rig, fields, is_whole):
    engine = await rig.upstream()

    @engine.answers
    async def closes_cleanly(seen):
        seen.send(stream(event("a") + event("b").replace(b"null", b'"stop"')))

    gateway = await rig.gateway(engine)
    reply = await gateway.post(
        {"model": "m", "prompt": "a", "stream": True} | fields, "/v1/completions"
    )
    assert (b"replica_failed" not in reply.body) == is_whole
