"""Simulated engines in one process, faster than life: python -m bench.fleet SPEED PORT..."""

import asyncio
import sys
from array import array
from dataclasses import replace

import orjson
import uvloop
from aiohttp import web

from warmgate.engine.sim.engine import Engine
from warmgate.engine.sim.routes import Routes
from warmgate.engine.sim.text import render_chat

from .rig import CHAT, MODEL
from .simulator import HARDWARE


async def _render(request: web.Request) -> web.Response:
    """vllm-router has an upstream tokenize each prompt."""
    text = render_chat(orjson.loads(await request.read()))
    ids = array("I", text[: len(text) // 4 * 4]).tolist()
    return web.Response(body=orjson.dumps({"token_ids": ids}), content_type="application/json")


async def _version(request: web.Request) -> web.Response:
    return web.json_response({"version": "0.32.0"})


async def _serve(speed: float, ports: list[int]) -> None:
    hardware = replace(
        HARDWARE,
        step_seconds=HARDWARE.step_seconds / speed,
        prefill_tokens_per_second=HARDWARE.prefill_tokens_per_second * speed,
        decode_seconds_per_context_token=HARDWARE.decode_seconds_per_context_token / speed,
    )
    engines = [Engine(hardware, 262_144) for _ in ports]
    for engine, port in zip(engines, ports, strict=True):
        app = Routes(engine, MODEL, (), guarded=False).app()
        app.router.add_post(f"{CHAT}/render", _render)
        app.router.add_get("/version", _version)
        await (runner := web.AppRunner(app, access_log=None, handler_cancellation=True)).setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    await asyncio.gather(*(engine.run() for engine in engines))


if __name__ == "__main__":
    uvloop.run(_serve(float(sys.argv[1]), list(map(int, sys.argv[2:]))))
