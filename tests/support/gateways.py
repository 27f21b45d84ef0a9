"""Real gateways on real sockets, inside the test's own event loop."""

import asyncio
import contextlib
import json
import socket

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.upstreams import Upstream
from tests.support.waiting import until
from warmgate.engine.config.file_watch import Poller
from warmgate.gateway.cluster.discovery import Discovery, parse_url
from warmgate.gateway.process import serving
from warmgate.gateway.server.buffers import CONNECTIONS
from warmgate.gateway.tenants.keys import Keys
from warmgate.gateway.upstream import checks
from warmgate.routing.protocol.table import (
    GatewaySettings,
    Limits,
    ResponseSettings,
    RoutingSettings,
    Table,
)

CHAT = "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}
TOKEN = {"WARMGATE_CLUSTER_TOKEN": "cluster-secret"}


def chat(*texts, model="m", **fields):
    """A system prompt, then user and assistant in turn. One text alone is the user's."""
    roles = ["user"] if len(texts) < 2 else ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": r, "content": t} for r, t in zip(roles, texts or ["hi"], strict=False)]
    return {"model": model, "messages": messages, **fields}


class Running:
    def __init__(self, inner, port, session, stack):
        self.inner, self.port, self.session = inner, port, session
        self.url = f"http://127.0.0.1:{port}"
        self.stack, self.stop = stack, stack.aclose

    def open(self, body=None, path=CHAT, headers=None):
        data = json.dumps(body or chat()).encode() if isinstance(body, dict | None) else body
        return self.session.post(self.url + path, data=data, headers=JSON | (headers or {}))

    async def post(self, *arguments, **named):
        return await self._read(self.open(*arguments, **named))

    def later(self, *arguments, **named):
        return asyncio.ensure_future(self.post(*arguments, **named))

    async def get(self, path, method="GET", **named):
        return await self._read(self.session.request(method, self.url + path, **named))

    async def _read(self, request):
        async with request as reply:
            reply.body = await reply.read()
            is_error = not reply.ok and reply.content_type == "application/json"
            reply.error = json.loads(reply.body).get("error") if is_error else None
            return reply

    async def raw(self, *pieces):
        """Sends bytes, and returns all that comes back until the gateway closes."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        for piece in pieces:
            writer.write(piece)
            await writer.drain()
        try:
            return await asyncio.wait_for(reader.read(), 20)
        finally:
            writer.close()

    def sdk(self, key="none"):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    async def metric(self, name, **labels):
        page = (await self.get("/metrics")).body.decode()
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        wanted = [s for s in samples if s.name == f"warmgate_{name}"]
        return sum(s.value for s in wanted if labels.items() <= s.labels.items())

    @property
    def load(self):
        return sum(replica.owned for replica in self.inner.router.replicas.values())

    @property
    def queued(self):
        return sum(map(self.inner.queues.depth, self.inner.queues.scheduler.queues))

    def is_idle(self):
        pinned = sum(r.index.pinned_bytes for r in self.inner.router.replicas.values())
        held = sum(size for name, size in self.inner.buffers.items() if name != CONNECTIONS)
        return not (self.load or self.queued or self.inner.pipeline.running or pinned or held)


class Rig:
    def __init__(self, stack, session, state_folder):
        self.stack, self.session, self.state_folder = stack, session, state_folder
        self.gateways = []

    async def upstream(self, host="127.0.0.1", ssl=None, port=0, **options):
        upstream = Upstream(**options)
        upstream.port = port
        self.stack.push_async_callback(upstream.stop)
        return await upstream.start(host, ssl)

    async def gateway(
        self,
        *upstreams,
        env=None,
        peers=(),
        listener=None,
        max_requests=256,
        policy="prefix",
        upstream_keys=(),
        settings=None,
        tenants=(),
        store=None,
        keep_days=None,
        wait=True,
        routes=(),
        cache_ports=(),
        sections=None,
        **limits,
    ):
        listener = listener or socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        table = Table(
            GatewaySettings(limits=Limits(**limits), **settings or {}),
            RoutingSettings(policy),
            routes=tuple(routes),
            tenants=tuple(tenants),
            store=store,
            responses=keep_days and ResponseSettings(keep_days),
            **sections or {},
        )
        urls = [parse_url(getattr(upstream, "url", upstream)) for upstream in upstreams]
        discovery = Discovery(
            table, urls, upstream_keys, list(map(parse_url, peers)), max_requests, cache_ports
        )
        stack = await self.stack.enter_async_context(contextlib.AsyncExitStack())
        inner, _ = await stack.enter_async_context(
            serving(
                listener,
                Keys(env or {}, Poller),
                discovery.key_for if upstream_keys else lambda entry: None,
                lambda g, _: discovery.follow(g.apply),
                self.state_folder,
            )
        )
        endpoints = inner.catalog.endpoints
        await until(lambda: endpoints and not (wait and any(e.problem for e in endpoints.values())))
        self.gateways.append(running := Running(inner, port, self.session, stack))
        stack.callback(self.gateways.remove, running)
        return running

    async def peers(self, count, *upstreams, **options):
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
        group = [
            await self.gateway(*upstreams, env=TOKEN, peers=urls, listener=listener, **options)
            for listener in listeners
        ]
        await until(lambda: not any(g.inner.router.is_cut_off for g in group))
        return group


@pytest.fixture
async def rig(monkeypatch, tmp_path):
    """At the end of every test, all load must have been released."""
    monkeypatch.setattr(checks, "_METRICS_SECONDS", 0.1)
    async with contextlib.AsyncExitStack() as stack:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), auto_decompress=False
        )
        made = Rig(stack, await stack.enter_async_context(session), tmp_path / "state")
        yield made
        await session.close()
        await until(lambda: all(gateway.is_idle() for gateway in made.gateways))


@pytest.fixture
async def engine(rig):
    return await rig.upstream()


@pytest.fixture
async def gateway(rig, engine):
    return await rig.gateway(engine)
