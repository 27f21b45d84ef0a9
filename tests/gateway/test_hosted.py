"""Models with a `url`, at a provider that refuses all that it does not know."""

import json

import pytest

from tests.support.gateways import chat
from tests.support.outside import PROVIDER_KEY, Provider
from tests.support.tenants import as_, tenant
from tests.support.upstreams import whole
from tests.support.waiting import until
from warmgate.routing.protocol.table import HostedModel, RouteEntry

TENANTS = [
    tenant("named", models=["r", "m", "hosted"], priority="high"),
    tenant("all", admin=True),
    tenant("local", models=["r"]),
]
NAMED = as_("named")


@pytest.fixture
async def provider(rig):
    return await Provider().start(rig.stack, "/v1beta/openai")


@pytest.fixture
def start(rig, engine, provider):
    async def start(key=PROVIDER_KEY, route=RouteEntry("r", "m", ("hosted",), 0.05)):  # noqa: B008
        sections = {"hosted": (HostedModel("hosted", provider.url, "theirs", key),)}
        terms = {"tenants": TENANTS, "routes": [route], "max_requests": 1}
        return await rig.gateway(engine, sections=sections, **terms)

    return start


async def fill(gateway, engine):
    engine.holds()
    holder = gateway.later(headers=NAMED)
    await until(lambda: engine.seen)
    return holder


async def free(engine, holder):
    """The request that waited is then answered too."""
    engine.seen[0].send(whole())
    await until(lambda: len(engine.seen) == 2)
    engine.seen[1].send(whole())
    await holder


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["Hello", "Long. " * 100_000], ids=["short", "long"])
async def test_it_gets_nothing_of_ours_and_its_usage_counts(start, provider, stream, text):
    gateway = await start()
    body = chat(text, model="hosted", stream=stream, cache_salt="mine", priority=3)
    headers = NAMED | {"Cookie": "a=b", "x-warmgate-priority": "low", "x-request-id": "ours"}
    reply = await gateway.post(body, headers=headers)
    assert reply.status == 200 and b"From afar." in reply.body and len(provider.seen) == 1
    assert not {"Set-Cookie", "openai-organization", "x-ratelimit-limit-tokens"} & set(
        reply.headers
    )
    [usage] = await until(gateway.inner.ledger.totals)
    assert (usage.model, usage.prompt_tokens, usage.cached_tokens) == ("hosted", 1000, 600)


@pytest.mark.parametrize("name", ["all", "local"])
async def test_a_prompt_leaves_only_for_a_tenant_that_names_the_model(
    start, engine, provider, name
):
    gateway = await start(route=RouteEntry("r", {"m": 1, "hosted": 99}, ("hosted",), 0))
    assert (await gateway.post(chat(model="hosted"), headers=as_(name))).status == 404
    assert b"hosted" not in (await gateway.get("/v1/models", headers=as_(name))).body
    assert (await gateway.post(chat(model="r"), headers=as_(name))).ok
    await engine.stop()
    assert (await gateway.post(chat(model="r"), headers=as_(name))).status >= 500
    assert not provider.seen


async def test_a_request_waits_for_our_engines_only_so_long(start, engine):
    holder = await fill(gateway := await start(), engine)
    reply = await gateway.post(chat(model="r"), headers=NAMED)
    assert reply.headers["x-warmgate-model"] == "hosted"
    engine.seen[0].send(whole())
    await holder


@pytest.mark.parametrize(
    ("path", "fields", "instead", "asked_again"),
    [
        ("/v1/messages", {}, None, 0),
        ("/v1/chat/completions", {}, (429, "Slow down", {"Retry-After": "30"}), 0),
        ("/v1/chat/completions", {}, (500, "Sorry"), None),
        ("/v1/chat/completions", {"top_k": 5}, None, None),
    ],
)
async def test_what_it_does_not_answer_comes_back_to_our_engines(
    start, engine, provider, path, fields, instead, asked_again
):
    provider.instead = instead
    holder = await fill(gateway := await start(), engine)
    asking = gateway.later(chat(model="r", **fields), path, NAMED)
    await until(lambda: provider.seen and gateway.queued)
    await free(engine, holder)
    assert (
        (await asking).headers["x-warmgate-model"]
        == json.loads(engine.seen[1].body)["model"]
        == "m"
    )
    if asked_again == 0:
        reply = await gateway.post(chat(model="hosted"), path, NAMED)
        assert len(provider.seen) == 1 and reply.status == (429 if instead else 404)
        assert not instead or 20 < int(reply.headers["Retry-After"]) <= 30


async def test_a_refused_key_is_our_trouble_and_is_shown_to_nobody(start):
    gateway = await start(key="sk-wrong")
    reply = await gateway.post(chat(model="hosted"), headers=NAMED)
    status = (await gateway.get("/status.json", headers=as_("all"))).body
    assert reply.status == 503 and b"refuses our key" in status
    assert b"sk-wrong" not in reply.body + status
