"""Pulls and hand-overs through real gateways, onto simulated engines with a host cache."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from msgspec.structs import replace

from tests.support import three_apis
from tests.support.gateways import chat
from tests.support.tenants import as_, tenant
from tests.support.waiting import until
from warmgate.engine.sim import peers
from warmgate.engine.sim.batching import Hardware
from warmgate.engine.sim.engine import Engine
from warmgate.engine.sim.routes import Routes
from warmgate.gateway.dialects.chat import CHAT, Tokens
from warmgate.gateway.dialects.messages import Messages
from warmgate.gateway.stream.meter import Meter
from warmgate.gateway.upstream.connection import Head
from warmgate.routing.balance.shared_cache import SharedCache

LONG = "Once upon a time there was a river. " * 200


class Sim:
    async def start(self, stack):
        hardware = Hardware(step_seconds=0.001, prefill_tokens_per_second=50_000, host_tokens=10**5)
        self.engine, self.bodies, self.before = Engine(hardware, 100_000), [], None
        app = Routes(self.engine, "m", [], False).app()
        app.middlewares.append(self._note)
        self.runner = web.AppRunner(app, shutdown_timeout=0, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.cache = await peers.listen(self.engine.host_tier, "127.0.0.1", 0)
        self.id = f"127.0.0.1:{self.runner.addresses[0][1]}"
        self.url, self.cache_port = f"http://{self.id}", self.cache.sockets[0].getsockname()[1]
        stack.callback(asyncio.create_task(self.engine.run()).cancel)
        stack.callback(self.cache.close)
        stack.push_async_callback(self.runner.cleanup)
        return self

    @web.middleware
    async def _note(self, request, handler):
        if request.method == "POST" and len(body := await request.read()) > 1000:
            self.bodies.append(json.loads(body))
            if self.before and (instead := await self.before(request)):
                return instead
        return await handler(request)


@pytest.fixture
async def sims(rig, monkeypatch):
    """The decoder, and the one that prefills for it. A noisy machine must not make pulls slow."""
    monkeypatch.setattr(SharedCache, "pull_speed", None)
    return sorted([await Sim().start(rig.stack) for _ in range(2)], key=lambda one: one.url)


@contextlib.asynccontextmanager
async def busy(rig, sims, headers=None, **options):
    """Two gateways. Long prompts have lately come, and the other gateway has a stream running."""
    ports = [sim.cache_port for sim in sims]
    gateways = await rig.peers(2, *sims, cache_ports=ports, **options)
    for gateway in gateways:
        await until(
            lambda g=gateway: all(r.reading.host_tokens for r in g.inner.router.replicas.values())
        )
        [shared] = gateway.inner.catalog.shared_caches.values()
        shared.prefill_load.at = lambda now: 0.7
    async with gateways[1].open(chat(max_tokens=90_000, stream=True), headers=headers) as stream:
        assert stream.headers["x-warmgate-replica"] == sims[0].id
        await until(lambda: gateways[0].load == 1)
        yield gateways[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", three_apis.NAMES)
async def test_the_client_sees_one_request_and_only_what_nobody_computed(rig, sims, api, stream):
    decoder, prefiller = sims
    expected = await three_apis.ask(prefiller.url, api, LONG, stream=stream, cache_salt="apart")
    tenants = [tenant("a")]
    async with busy(rig, sims, as_("a"), tenants=tenants) as gateway:
        assert await three_apis.ask(gateway.url, api, LONG, stream=stream, key="sk-a") == expected
        [usage] = await until(gateway.inner.ledger.totals)
        again = await three_apis.ask(gateway.url, api, LONG, stream=stream, key="sk-a")
    assert decoder.engine.host_tier.pulled_tokens > expected.prompt_tokens - 32
    assert prefiller.bodies[1]["cache_salt"] == decoder.bodies[0]["cache_salt"]
    assert (usage.prompt_tokens, usage.completion_tokens) in [
        (expected.prompt_tokens * n, 8 * n) for n in (1, 2)
    ]
    assert again.cached_tokens > expected.prompt_tokens - 32


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", chat("Short. " * 200)),
        ("/v1/chat/completions", chat(LONG, n=2)),
        ("/v1/chat/completions", chat(LONG, max_tokens=1)),
        ("/v1/chat/completions", chat(LONG, kv_transfer_params={"mine": 1})),
        ("/v1/embeddings", {"model": "m", "input": LONG}),
    ],
)
async def test_what_would_gain_nothing_takes_one_call_and_is_not_changed(rig, sims, path, body):
    async with busy(rig, sims) as gateway:
        assert (await gateway.post(body, path)).ok
    assert [one for sim in sims for one in sim.bodies] == [body]


@pytest.mark.parametrize("fault", ["dies", "refuses", "fails", "loses it", "has no cache port"])
async def test_a_prefiller_in_trouble_costs_no_request(rig, sims, fault):
    decoder, prefiller = sims
    expected = await three_apis.ask(prefiller.url, "chat", LONG, cache_salt="apart")

    async def misbehave(request):
        if fault == "dies":
            request.transport.abort()
        if fault in ("dies", "refuses", "fails"):
            return web.Response(status=400 if fault == "refuses" else 500)
        if fault == "loses it":
            prefiller.engine.host_tier.store = lambda blocks: None
        else:
            prefiller.cache.close()
        return None

    prefiller.before = misbehave
    async with busy(rig, sims) as gateway:
        assert await three_apis.ask(gateway.url, "chat", LONG, stream=True) == expected
    assert len(prefiller.bodies) == 2 and len(decoder.bodies) == 1


async def test_when_the_decoder_fails_the_prefiller_answers(rig, sims):
    decoder, prefiller = sims
    expected = await three_apis.ask(prefiller.url, "chat", LONG, cache_salt="apart")
    decoder.before = lambda request: asyncio.sleep(0, web.Response(status=500))
    async with busy(rig, sims) as gateway:
        assert await three_apis.ask(gateway.url, "chat", LONG, stream=True) == expected


async def test_a_replica_that_drains_hands_on_its_conversations(rig, sims):
    decoder, leaving = sims
    async with busy(rig, sims) as gateway:
        await gateway.post(chat(LONG, max_tokens=1))
        table = gateway.inner.catalog.table
        entries = [replace(one, draining=one.url == leaving.url) for one in table.replicas]
        gateway.inner.apply(replace(table, replicas=tuple(entries)))
        answer = await three_apis.ask(gateway.url, "chat", LONG, stream=True)
    assert answer.cached_tokens > answer.prompt_tokens - 32 and len(decoder.bodies) == 1


async def test_only_replicas_that_run_alike_share_and_they_are_introduced(rig):
    roots = "a", "a", "b"
    engines = [await rig.upstream(models=[{"id": "m", "root": root}]) for root in roots]
    gateway = await rig.gateway(*engines, cache_ports=[1, 2, 3])
    assert sorted(len(one.sources) for one in gateway.inner.catalog.shared_caches.values()) == [
        1,
        2,
    ]
    first, second = sorted(engines[:2], key=lambda one: one.url)
    [seen] = await until(lambda: second.seen)
    source = json.loads(seen.body)["kv_transfer_params"]["remote_kv_source"]
    assert source["remote_port"] == 1 + engines.index(first) and not first.seen + engines[2].seen


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("dialect", "usage"),
    [
        (CHAT, {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 99}}),
        (Messages(), {"input_tokens": 1, "cache_read_input_tokens": 99}),
    ],
)
def test_usage_is_corrected_however_a_body_is_cut(dialect, usage, size):
    body = json.dumps({"tools": {"usage": usage}, "usage": usage, "rest": "x" * 2000}).encode()
    meter, cuts = Meter(dialect), range(0, len(body), size)
    meter.most_cached = 5
    meter.begin(Head(200, [(b"content-type", b"application/json")]))
    shown = b"".join(meter.feed(body[at : at + size], at == cuts[-1]) for at in cuts)
    assert dialect.usage(shown) == meter.tokens == Tokens(100, 5, 0)
    assert json.loads(shown)["tools"] == {"usage": usage}
