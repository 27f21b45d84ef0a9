"""Each error code, provoked in a sidecar gateway whose controller and engines are scripted."""

import asyncio
import contextlib
import functools
import json
import re
import resource

import aiohttp
from aiohttp import web

from tests.support.upstreams import Upstream, whole
from tests.support.waiting import free_port, until

CHAT = "/v1/chat/completions"
LIMITS = {"body_bytes": 5000, "header_bytes": 2048, "buffered_bytes": 4000, "send_seconds": 2}
LIMITS |= {"nesting": 8, "queue_requests": 1, "queue_seconds": 2, "start_seconds": 2}
# name: its replicas
MODELS = dict.fromkeys(["idle", "200", "400", "500", "full", "large", "dying"], 1)
MODELS |= {"poisoned": 4, "asleep": 0, "down": 0}
REQUESTS = {
    "broken JSON": {"data": "{"},
    "a model that is a number": {"json": {"model": 1}},
    "no model": {"json": {}},
    "deep JSON": {"data": '{"model": "idle", "a": ' + "[" * 20 + "]" * 20 + "}"},
    "an upload that is no form": {"path": "/v1/audio/transcriptions", "json": {}},
    "false gzip": {"data": "{}" * 20, "headers": {"Content-Encoding": "gzip"}},
    "an unknown encoding": {"data": "{}", "headers": {"Content-Encoding": "other"}},
    "the realtime WebSocket": {"method": "GET", "path": "/v1/realtime"},
    "a wrong key": {"json": {}, "headers": {"Authorization": "Bearer wrong"}},
    "another origin": {
        "method": "OPTIONS",
        "headers": {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"},
    },
    "an unknown model": {"json": {"model": "unknown"}},
    "an unknown model in Messages": {"path": "/v1/messages", "json": {"model": "unknown"}},
    "an unknown route": {"path": "/unknown"},
    "a wrong method": {"method": "GET"},
    "a large body": {"data": " " * 6000},
    "large headers": {"json": {}, "headers": {"x-large": "x" * 3000}},
    "a model that stays asleep": {"json": {"model": "asleep"}},
    "a model that is down": {"json": {"model": "down"}},
    **{f"an engine's {code}": {"json": {"model": code}} for code in ("200", "400", "500")},
    "a replica that dies": {"json": {"model": "dying", "user": "fatal"}},
    "a body that kills engines": {"json": {"model": "poisoned", "user": "fatal"}},
    "a controller without metrics": {"method": "GET", "path": "/metrics/controller"},
}
RAW = {
    "no HTTP": b"NOT HTTP\r\n\r\n",
    "a body that never comes": b"POST /tokenize HTTP/1.1\r\nHost: a\r\nx-api-key: key\r\n"
    b"Content-Length: 9\r\n\r\n",
}
# Only a bug or a lack of memory brings these about.
UNPROVOKED = ("internal_error", "body_not_parsed")


def _fact(case, status, headers, body):
    error = json.loads(body).get("error", {})
    fact = f"{case}: {status} {error.get('code')}, of type {error.get('type')}"
    return fact + ", with Retry-After" * ("Retry-After" in headers)


async def _answer_with(status, seen):
    seen.send(whole(status=status))


async def _die_if_fatal(engine, seen):
    await engine.stop() if b"fatal" in seen.body else seen.send(whole())


async def _engines(stack):
    engines = {}
    for name, count in MODELS.items():
        for number in range(count):
            host = f"127.0.0.{number + 1}"  # replicas on one host may die together by chance
            engines[f"{name}-{number}"] = engine = await Upstream([name]).start(host)
            stack.push_async_callback(engine.stop)
            if name in ("dying", "poisoned"):
                engine.answers(functools.partial(_die_if_fatal, engine))
            elif name.isdecimal():
                engine.answers(functools.partial(_answer_with, int(name)))
            elif name != "idle":
                engine.holds()
    return engines


async def _controller(stack, engines, may_speak, reports):
    replicas = [
        {"id": name, "url": engine.url, "model": name[:-2], "max_requests": 1}
        for name, engine in engines.items()
    ]
    models = [{"name": name, "hold": name == "asleep"} for name in MODELS]
    table = {"gateway": {"limits": LIMITS}, "models": models, "replicas": replicas}

    async def follow(request):
        await (
            socket := web.WebSocketResponse(protocols=[request.headers["Sec-WebSocket-Protocol"]])
        ).prepare(request)
        await may_speak.wait()
        await socket.send_bytes(json.dumps(table).encode())
        async for report in socket:
            reports.append(json.loads(report.data))
        return socket

    app = web.Application()
    app.router.add_get("/gateway", follow)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    return f"127.0.0.1:{port}"


async def errors(subject):
    async with contextlib.AsyncExitStack() as stack:
        engines, may_speak, reports, port = await _engines(stack), asyncio.Event(), [], free_port()
        controller = await _controller(stack, engines, may_speak, reports)
        env = {"WARMGATE_CLUSTER_TOKEN": "token", "WARMGATE_API_KEYS": "key"}
        gateway = subject.start("gateway", "--controller", controller, "--port", port, env=env)
        gateway.close = gateway.kill_family
        url = f"http://127.0.0.1:{port}"
        session = await stack.enter_async_context(aiohttp.ClientSession(url))

        async def ask(case, method="POST", path=CHAT, headers=(), **body):
            headers = {"Authorization": "Bearer key", **dict(headers)}
            async with session.request(method, path, headers=headers, **body) as reply:
                return _fact(case, reply.status, reply.headers, await reply.read())

        async def send(case, data):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(data)
            head, _, body = (await reader.readuntil(b"}}")).partition(b"\r\n\r\n")
            writer.close()
            return _fact(case, int(head.split()[1]), (), body)

        async def fill(model, padding, *cases):
            """One request stays at the engine, and the others meet a full replica."""
            body = {"model": model, "padding": "x" * padding}
            held = asyncio.ensure_future(ask("held", json=body))
            await until(lambda: engines[f"{model}-0"].seen)
            answers = await asyncio.gather(*(ask(case, json=body) for case in cases))
            held.cancel()
            await until(lambda: engines[f"{model}-0"].seen[0].hung_up)
            return answers

        def all_serve():
            states = [one["state"] for one in reports[-1]["replicas"].values()] if reports else []
            return states == ["serving"] * len(engines)

        await asyncio.to_thread(gateway.wait_for_output, "Listening")
        facts = [await ask("/readyz before the first table", "GET", "/readyz")]
        may_speak.set()
        await until(all_serve, 60)
        *answers, full, large = await asyncio.gather(
            *(ask(case, **request) for case, request in REQUESTS.items()),
            *(send(case, data) for case, data in RAW.items()),
            fill("full", 0, "a full model", "a full model"),
            fill("large", 3000, "a full buffer"),
        )
        facts += [*answers, *full, *large]

        # One connection, which is open before the gateway can open no more.
        session = await stack.enter_async_context(aiohttp.ClientSession(url))
        async with session.get("/metrics") as reply:
            outcomes = re.findall(r'outcome="(\w+)"', await reply.text())
        facts += [f"requests_total has the outcome {outcome}" for outcome in outcomes]
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (3, 3))
        facts.append(await ask("no descriptor left", json={"model": "idle"}))
    source = "".join(path.read_text() for path in subject.checkout.glob("gateway/**/*.py"))
    return facts + [f"the source has {code}" for code in UNPROVOKED if f'"{code}"' in source]
