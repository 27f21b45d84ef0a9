"""What agents' clients need of the gateway: errors in their dialect, and signs of life."""

import asyncio
import typing

import anthropic
import pytest

from tests.support.dialects import APIS
from tests.support.gateways import chat
from tests.support.upstreams import END, STREAM_HEAD, chunk, whole
from tests.support.waiting import until
from warmgate.gateway.stream import keep_alive

ASKED = chat(max_tokens=1)
COMMENT = b": keep-alive\n\n"


def claude(gateway, key="none"):
    headers = {"x-request-id": "r1"}
    return anthropic.AsyncAnthropic(
        base_url=gateway.url, api_key=key, max_retries=0, default_headers=headers
    )


async def error_of(call):
    with pytest.raises(anthropic.APIStatusError) as raised:
        await call
    error = raised.value
    # Anthropic's API reference has this type for 413, and the SDK's list lacks it.
    known = (*typing.get_args(anthropic.types.ErrorType), "request_too_large")
    assert error.body["type"] == "error" and error.type in known
    assert error.response.headers["request-id"] == "r1"
    assert error.body["error"].keys() >= {"message", "type", "param", "code"}
    assert error.body["error"]["code"] == error.error_code
    return error.status_code, error.type, error.error_code, error.request_id


async def test_anthropics_sdk_understands_every_refusal(rig, engine):
    gateway = await rig.gateway(engine, env={"WARMGATE_API_KEYS": "k"}, body_bytes=1000)
    client = claude(gateway, "k")
    assert [
        await error_of(call)
        for call in (
            claude(gateway).messages.create(**ASKED),
            client.messages.create(**ASKED | {"model": "other"}),
            client.messages.count_tokens(**chat("x" * 2000)),
            client.messages.batches.list(),
            client.get("/v1/messages", cast_to=object),
        )
    ] == [
        (401, "authentication_error", "invalid_api_key", "r1"),
        (404, "not_found_error", "model_not_found", "r1"),
        (413, "request_too_large", "body_bytes_exceeded", "r1"),
        (404, "not_found_error", "route_not_found", "r1"),
        (405, "invalid_request_error", "method_not_allowed", "r1"),
    ]


async def test_anthropics_sdk_understands_failures(gateway, engine):
    client = claude(gateway)

    @engine.answers
    async def _(seen):
        seen.send(STREAM_HEAD + chunk(APIS["messages"].opening) + END)

    async def read():
        async for _ in await client.messages.create(**ASKED, stream=True):
            pass

    assert (await error_of(read()))[1:3] == ("api_error", "replica_failed")
    await engine.stop()
    await until(lambda: not gateway.inner.catalog.ready)
    failure = await error_of(client.messages.create(**ASKED))
    assert failure == (503, "overloaded_error", "model_unavailable", "r1")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(keep_alive, "SECONDS", 0.01)


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
async def test_a_silent_stream_gets_comments_between_whole_events(impatient, gateway, engine, api):
    engine.holds()
    opening = asyncio.ensure_future(gateway.open(chat(stream=True), api.path))
    await until(lambda: engine.seen)
    [seen], rest = engine.seen, api.reason + api.last
    seen.send(STREAM_HEAD)
    async with await opening as reply:
        assert await reply.content.readexactly(2 * len(COMMENT)) == 2 * COMMENT
        seen.send(chunk(api.opening + rest[:9]))
        body = await reply.content.readuntil(api.opening + COMMENT)
        seen.send(chunk(rest[9:]) + END)
        body += await reply.read()
    assert body.replace(COMMENT, b"") == api.stream and body.endswith(rest)


async def test_nothing_is_sent_while_the_status_is_open(impatient, rig, engine):
    gateway = await rig.gateway(engine, max_requests=1, queue_seconds=0.1)
    engine.holds()
    first = gateway.later(chat(stream=True))
    await until(lambda: engine.seen)
    assert (await gateway.post(chat(stream=True))).status == 429
    engine.seen[0].send(whole(b"{}", 400))
    assert ((await first).status, (await first).body) == (400, b"{}")
