"""Tokens, from an engine's answer to the metrics, the access log and the store."""

import asyncio
import io
import itertools
import json
import shutil
import wave

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.dialects import APIS, choice, compact, data, named
from tests.support.gateways import CHAT, chat
from tests.support.recorded import NOTED_HEAD
from tests.support.stores import TENANTS, A, B
from tests.support.tenants import tenant
from tests.support.upstreams import DONE, END, STREAM_HEAD, chunk, event, whole
from tests.support.waiting import until
from warmgate.gateway.dialects.chat import CHAT as CHAT_DIALECT
from warmgate.gateway.dialects.chat import Tokens
from warmgate.gateway.store.usage import Usage
from warmgate.gateway.stream.meter import Meter
from warmgate.gateway.upstream.connection import Head

OLDER = {"prompt_tokens": 100, "total_tokens": 107, "completion_tokens": 7}
OLDER["prompt_tokens_details"] = {"cached_tokens": 32}
USAGE_EVENT = data({"id": "c", "choices": [], "usage": OLDER})
RESPONSES = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 32}, "output_tokens": 7}
MESSAGES = {"input_tokens": 4, "cache_read_input_tokens": 32, "cache_creation_input_tokens": 64}
# What a client can have repeated in a response.
FORGED = {"tools": [{"parameters": {"usage": {"input_tokens": 1, "output_tokens": 1}}}]}
STREAMED = chat(stream=True)


@pytest.fixture
async def gateway(rig, engine):
    return await rig.gateway(engine, tenants=TENANTS)


async def counted(gateway):
    await until(gateway.is_idle)
    await gateway.inner.ledger.step()
    return [replace(one, key="") for one in gateway.inner.ledger.today[1]]


def streams(engine, *events):
    @engine.answers
    async def _(seen):
        for piece in [STREAM_HEAD, *map(chunk, events), END]:
            seen.send(piece)
            await asyncio.sleep(0.002)  # so that most arrive alone, as tokens do


@pytest.mark.parametrize(
    ("path", "answer", "tokens"),
    [
        (CHAT, choice("stop") | {"usage": OLDER}, (100, 32, 7)),
        ("/v1/chat/completions/batch", {"usage": OLDER}, (100, 32, 7)),
        ("/v1/responses", FORGED | {"usage": RESPONSES, "user": "usage"}, (100, 32, 7)),
        ("/v1/messages", {"usage": MESSAGES | {"output_tokens": 7}}, (100, 32, 7)),
        ("/v1/embeddings", {"usage": {"prompt_tokens": 9, "completion_tokens": None}}, (9, 0, 0)),
        ("/v2/embed", {"meta": {"billed_units": {"input_tokens": 9}}}, (9, 0, 0)),
        ("/v1/rerank", {"usage": {"total_tokens": 9}, "results": ["x" * 5 * 2**20]}, (9, 0, 0)),
    ],
)
async def test_a_whole_answer_is_counted_as_the_engine_says(gateway, engine, path, answer, tokens):
    engine.holds()
    asking = gateway.later(chat(), path, A)
    await until(lambda: engine.seen)
    engine.seen[0].send(whole(compact(answer)))
    assert (await asking).body == compact(answer)
    assert await counted(gateway) == [Usage("a", "m", 1, *tokens)]


async def test_embeddings_as_bytes_have_their_usage_in_a_header(gateway, engine):
    @engine.answers
    async def _(seen):
        header = b'metadata: {"usage": {"prompt_tokens": 9}}\r\n'
        seen.send(whole(b"\0\1", headers=header).replace(b"/json", b"/octet-stream"))

    await gateway.post({"model": "m", "input": "a"}, "/v1/embeddings", A)
    assert await counted(gateway) == [Usage("a", "m", 1, 9)]


@pytest.mark.parametrize(
    ("path", "events"),
    [
        (
            "/v1/responses",
            [
                named("response.created", response=FORGED | {"usage": None}),
                named("response.output_text.delta", delta="a"),
                named("response.completed", response=FORGED | {"usage": RESPONSES}),
            ],
        ),
        (
            "/v1/messages",
            [
                named("message_start", message={"usage": MESSAGES | {"output_tokens": 1}}),
                named("content_block_delta", delta={"text": "a"}),
                named("message_delta", delta={"stop_reason": "x"}, usage={"output_tokens": 7}),
                named("message_stop"),
            ],
        ),
    ],
)
async def test_streams_that_always_have_usage_are_left_alone(gateway, engine, path, events):
    streams(engine, *events)
    assert (await gateway.post(STREAMED, path, A)).body == b"".join(events)
    assert "stream_options" not in json.loads(engine.seen[0].body)
    assert await counted(gateway) == [Usage("a", "m", 1, 100, 32, 7)]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
@pytest.mark.parametrize(
    ("options", "has_asked"),
    [
        (None, False),
        ({"include_usage": False, "continuous_usage_stats": True}, False),
        ({"include_usage": True}, True),
        ({"include_usage": "true"}, True),
    ],
)
async def test_only_a_client_that_asks_sees_usage(gateway, engine, path, options, has_asked):
    text = [event("a"), event('"usage": {"prompt_tokens": 1}'), data(choice("stop"))]
    streams(engine, *text, USAGE_EVENT, DONE)
    reply = await gateway.post(STREAMED | {"stream_options": options}, path, B)
    assert reply.body == b"".join([*text, USAGE_EVENT * has_asked, DONE])
    sent = json.loads(engine.seen[0].body)["stream_options"]
    assert sent == (options if has_asked else {"include_usage": True})
    assert await counted(gateway) == [Usage("b", "m", 1, 100, 32, 7)]


@given(st.sets(st.integers(1, 4)), st.sampled_from([b"\n", b"\r\n"]))
def test_usage_is_found_and_hidden_however_events_share_their_writes(cuts, newline):
    events = [event("a"), b": alive\n\n", data(choice("stop")), USAGE_EVENT, DONE]
    events = [one.replace(b"\n", newline) for one in events]
    meter, bounds = Meter(CHAT_DIALECT), [0, *sorted(cuts), 5]
    meter.hides_usage = True
    meter.begin(Head(200, [(b"content-type", b"text/event-stream")]))
    shown = [meter.feed(b"".join(events[a:b]), b == 5) for a, b in itertools.pairwise(bounds)]
    assert b"".join(shown) == b"".join(events[:3] + events[4:])
    assert meter.tokens == Tokens(100, 32, 7)


async def test_a_request_that_is_retried_counts_once(rig):
    engines = [await rig.upstream(), await rig.upstream()]
    gateway = await rig.gateway(*engines, tenants=TENANTS)

    async def answer(seen):
        is_first = sum(len(one.seen) for one in engines) == 1
        seen.send(whole(compact({"usage": OLDER}), 500 if is_first else 200))

    for engine in engines:
        engine.answer = answer
    assert (await gateway.post(headers=A)).status == 200
    assert await counted(gateway) == [Usage("a", "m", 1, 100, 32, 7)]


async def test_a_stream_that_is_hung_up_on_is_an_estimate(gateway, engine):
    engine.holds()
    opening = asyncio.ensure_future(gateway.open(chat("four" * 100, stream=True), headers=A))
    await until(lambda: engine.seen)
    engine.seen[0].send(STREAM_HEAD + chunk(event("")) + chunk(event("a") * 9 + event("last")))
    reply = await opening
    await reply.content.readuntil(b"last")
    reply.close()
    [usage] = await counted(gateway)
    assert (usage.requests, usage.estimated_requests, usage.completion_tokens) == (1, 1, 10)
    assert 100 <= usage.prompt_tokens <= 110


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize(
    ("text", "note"), [(" one two, three", b""), (" 日本語 は12\n", b""), ("x", b"[1, 2, 3, 4]\n")]
)
async def test_an_estimate_counts_every_token_of_an_event(rig, engine, resume, text, note):
    engine.holds()
    gateway = await rig.gateway(engine, tenants=TENANTS, settings={"resume": resume or bool(note)})
    opening = asyncio.ensure_future(gateway.open(STREAMED, headers=A))
    await until(lambda: engine.seen)
    one = event(text)[:-2] + b"\x1e%b\x1e" % note * bool(note) + b"\n\n"
    engine.seen[0].send(NOTED_HEAD + chunk(event("")) + chunk(one) * 100)
    reply = await opening
    await reply.content.readexactly(len(event("") + event(text) * 100))
    reply.close()
    [usage] = await counted(gateway)
    assert usage.completion_tokens == 400


async def test_who_hangs_up_pays_for_a_prompt_only_if_an_engine_had_it(rig, engine):
    engine.holds()
    gateway = await rig.gateway(engine, tenants=TENANTS, max_requests=1)
    running = gateway.later(chat("four" * 100), headers=A)
    await until(lambda: engine.seen)
    waiting = gateway.later(headers=B)
    await until(lambda: gateway.queued)
    waiting.cancel()
    await until(lambda: not gateway.queued)
    running.cancel()
    [usage] = await counted(gateway)
    assert (usage.tenant, usage.estimated_requests, usage.completion_tokens) == ("a", 1, 0)
    assert 100 <= usage.prompt_tokens <= 110


async def test_refusals_and_tokenizing_count_nothing(gateway, engine):
    @engine.answers
    async def _(seen):
        seen.send(whole(compact({"usage": OLDER}), 400 if seen.target == CHAT else 200))

    replies = [
        await gateway.post(headers=A),
        await gateway.post(chat(model="other"), headers=A),
        await gateway.post(),
        await gateway.post(path="/tokenize", headers=A),
    ]
    assert [reply.status for reply in replies] == [400, 404, 401, 200]
    assert await counted(gateway) == []


async def test_it_shows_in_the_metrics_the_log_and_the_status(rig, engine, tmp_path):
    log = tmp_path / "access.log"
    gateway = await rig.gateway(engine, tenants=TENANTS, settings={"access_log": str(log)})
    streams(engine, event("a"), USAGE_EVENT, DONE)
    await gateway.post(STREAMED, headers=B)
    await counted(gateway)
    page = (await gateway.get("/metrics", headers=A)).body.decode()
    for kind, count in (("prompt", 100), ("cached", 32), ("completion", 7)):
        assert f'warmgate_tokens_total{{kind="{kind}",model="m",tenant="b"}} {count}.0' in page
    assert "warmgate_store_up 1.0" in page
    wanted = {"tenant": "b", "prompt_tokens": 100, "cached_tokens": 32, "completion_tokens": 7}
    line = json.loads(await until(lambda: log.exists() and log.read_text()))
    assert wanted.items() <= line.items() and line["tokens_estimated"] is False
    [row] = json.loads((await gateway.get("/status.json", headers=A)).body)["usage"]["totals"]
    assert wanted.items() <= row.items()


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_without_tenants_nothing_is_changed_and_no_file_is_made(rig, engine, api):
    gateway, body = await rig.gateway(engine), b'{ "model":"m", "stream" : true,"input":"a" }'
    streams(engine, api.stream)
    assert (await gateway.post(body, api.path)).body == api.stream
    assert engine.seen[0].body == body
    assert "usage" not in json.loads((await gateway.get("/status.json")).body)
    await gateway.stop()
    assert not rig.state_folder.exists()


async def test_a_store_alone_changes_no_body(rig, engine, valkey):
    gateway, body = await rig.gateway(engine, store=valkey.url), b'{"model":"m", "stream":true}'
    streams(engine, APIS["chat"].stream)
    await gateway.post(body)
    [usage] = await counted(gateway)
    assert engine.seen[0].body == body
    assert (usage.tenant, usage.requests, usage.estimated_requests) == ("default", 1, 1)


async def test_a_gateway_that_stops_writes_what_it_has(rig, engine, store_url, backend):
    gateway = await rig.gateway(engine, tenants=TENANTS, store=store_url)
    streams(engine, event("a"), USAGE_EVENT, DONE)
    await gateway.post(STREAMED, headers=A)
    await gateway.stop()
    [day] = await backend.days()
    assert await backend.read_usage(day) == [Usage("a", "m", 1, 100, 32, 7, key="sha256:a4a6d307")]


async def test_a_restart_does_not_reset_the_day(rig, engine, store_url):
    options = {"tenants": [tenant("a", limits={"tokens_per_day": 100})], "store": store_url}
    streams(engine, event("a"), USAGE_EVENT, DONE)
    for code in (None, "insufficient_quota"):
        gateway = await rig.gateway(engine, **options)
        await until(lambda gateway=gateway: gateway.inner.own_routes.ready)
        assert ((await gateway.post(STREAMED, headers=A)).error or {}).get("code") == code
        await gateway.stop()


async def test_an_unstreamed_answer_that_is_left_counts_what_was_written(gateway, engine):
    engine.holds()
    asking = gateway.later(chat(max_tokens=50), headers=A)
    await until(lambda: engine.seen)
    [lease] = gateway.inner.router.leases.values()
    lease.began_at -= 3600
    asking.cancel()
    [usage] = await counted(gateway)
    assert (usage.estimated_requests, usage.completion_tokens) == (1, 50)


@pytest.mark.parametrize(("usage", "seconds"), [({"type": "duration", "seconds": 7}, 7), (None, 3)])
async def test_audio_is_counted_in_seconds(gateway, engine, usage, seconds):
    engine.answer = lambda seen: asyncio.sleep(0, seen.send(whole(compact({"usage": usage}))))
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(40_000))
    async with gateway.sdk("sk-a") as sdk:
        await sdk.audio.transcriptions.create(model="m", file=("a.wav", sound.getvalue()))
    assert [one.audio_seconds for one in await counted(gateway)] == [seconds]


async def test_a_gateway_that_stops_while_the_store_is_away_leaves_its_counts_to_a_peer(
    rig, engine, valkey
):
    leaving, staying = await rig.peers(2, engine, tenants=TENANTS, store=valkey.url)
    valkey.kill()
    streams(engine, event("a"), USAGE_EVENT, DONE)
    await leaving.post(STREAMED, headers=A)
    await leaving.stop()
    shutil.rmtree(rig.state_folder)
    valkey.start()
    assert await counted(staying) == [Usage("a", "m", 1, 100, 32, 7)]


async def test_others_are_served_during_a_long_scrape(gateway):
    for number in range(3000):
        gateway.inner.ledger.add(Usage(f"t{number}", "m", 1, 1))
    scrape, turns = asyncio.create_task(gateway.inner.metrics.page()), 0
    while not scrape.done():
        turns += await asyncio.sleep(0, 1)
    assert turns >= 10 and scrape.result().count(b"# TYPE warmgate_tokens_total") == 1
    assert scrape.result().count(b'warmgate_tokens_total{kind="prompt"') == 3000
