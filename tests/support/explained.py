"""Simulated engines in the test's own loop, and the records of what was sent to them."""

import asyncio
import json
import secrets

from aiohttp import web

from tests.support.waiting import until
from warmgate.engine.sim.batching import Hardware
from warmgate.engine.sim.engine import Engine
from warmgate.engine.sim.routes import Routes


async def sim(rig, name="m", **hardware):
    engine = Engine(
        Hardware(step_seconds=0.001, prefill_tokens_per_second=1e6, **hardware), 100_000
    )
    app = Routes(engine, name, [], False).app()
    runner = web.AppRunner(app, shutdown_timeout=0, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    rig.stack.callback(asyncio.create_task(engine.run()).cancel)
    rig.stack.push_async_callback(runner.cleanup)
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


async def settled(gateways):
    await until(lambda: not any(one.load or one.inner.pipeline.running for one in gateways))


async def record_of(gateway, reply, headers=None):
    found = await gateway.get(f"/v1/requests/{reply.headers['x-request-id']}", headers=headers)
    assert found.status == 200, found.body
    return json.loads(found.body)


def text(words=600):
    return " ".join(secrets.token_hex(2) for _ in range(words))
