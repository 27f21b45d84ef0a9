"""Upstreams that cost next to nothing, so that a gateway's own cost shows."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import orjson
from aiohttp import web

from .rig import CHAT, MODEL, free_ports, url

_HEAD = {"id": "chatcmpl-0", "created": 0, "model": MODEL}
_CHOICE = {"index": 0, "logprobs": None, "finish_reason": None}
_USAGE = {"prompt_tokens": 500, "completion_tokens": 1, "total_tokens": 501}
TOKEN = b"data: %b\n\n" % orjson.dumps(
    _HEAD | {"object": "chat.completion.chunk", "choices": [_CHOICE | {"delta": {"content": "a"}}]}
)
WHOLE = orjson.dumps(
    {
        **_HEAD,
        "object": "chat.completion",
        "choices": [_CHOICE | {"message": {"role": "assistant", "content": "a"}}],
        "usage": _USAGE,
    }
)
_USAGE_EVENT = b"data: %b\n\n" % orjson.dumps(_HEAD | {"choices": [], "usage": _USAGE})
LARGE = b'{"data":[%b0],"usage":{"prompt_tokens":1}}' % (b"0.12345678," * 370_000)


async def _chat(request: web.Request) -> web.StreamResponse:
    """The request's `user` field can ask for a pause between tokens, an error or a death."""
    body = orjson.loads(await request.read())
    wish, _, number = body.get("user", "").partition(" ")
    if wish == "status":
        return web.json_response({"error": {"message": "as asked"}}, status=int(number))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    if body.get("stream"):
        await response.prepare(request)
        for _ in range(body["max_tokens"]):
            await response.write(TOKEN)
            await asyncio.sleep(float(number) if wish == "pause" else 0)
    if wish == "die" and request.transport:
        request.transport.abort()
    elif body.get("stream"):
        wants_usage = body.get("stream_options", {}).get("include_usage")
        await response.write_eof(_USAGE_EVENT * bool(wants_usage) + b"data: [DONE]\n\n")
    else:
        return web.Response(body=WHOLE, content_type="application/json")
    return response


async def _embeddings(request: web.Request) -> web.Response:
    await request.release()
    return web.Response(body=LARGE, content_type="application/json")


async def _score(request: web.Request) -> web.Response:
    """It does not parse the body, whatever that holds."""
    await request.release()
    return web.Response(body=WHOLE, content_type="application/json")


async def _facts(request: web.Request) -> web.Response:
    card = {"id": MODEL, "object": "model", "created": 0, "owned_by": "vllm"}
    return web.json_response({"object": "list", "data": [card], "version": "0.32.0"})


@contextlib.asynccontextmanager
async def upstreams(count: int) -> AsyncIterator[list[str]]:
    app = web.Application(client_max_size=2**27)
    app.router.add_post(CHAT, _chat)
    app.router.add_post("/v1/embeddings", _embeddings)
    app.router.add_post("/score", _score)
    for path in ("/health", "/version", "/v1/models"):
        app.router.add_get(path, _facts)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    ports = free_ports(count)
    for port in ports:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    try:
        yield [url(port) for port in ports]
    finally:
        await runner.cleanup()
