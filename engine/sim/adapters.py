"""Adapters in the simulated engine, kept by the same loader as in vLLM."""

import asyncio
import json
from pathlib import Path
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from xxhash import xxh3_64

from ..node.guard.warmgate_adapters.loader import (
    DIGEST_HEADER,
    HEADER,
    REPORT_PATH,
    AdapterError,
    Loader,
    Order,
)


class Adapter(NamedTuple):
    name: str
    path: str  # with the name, this keys the cache, as in vLLM
    weights: bytes  # what makes its answers its own


NO_ADAPTER = Adapter("", "", b"")
ADAPTER = web.RequestKey("adapter", Adapter)


class Adapters:
    def __init__(self, settings: str) -> None:
        self._loader = Loader.from_json(self, settings)
        self._weights: dict[str, bytes] = {}  # a digest, by path

    def add_to(self, app: web.Application) -> None:
        app.middlewares.append(self._use)
        app.on_response_prepare.append(_name_the_weights)
        app.router.add_get(REPORT_PATH, self._report)

    async def load(self, name: str, path: str) -> None:
        self._weights[path] = await asyncio.to_thread(_digest, name, Path(path))

    async def unload(self, name: str) -> None:
        pass

    @web.middleware
    async def _use(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if HEADER not in request.headers:
            return await handler(request)
        try:
            async with self._loader.using(Order(*json.loads(request.headers[HEADER]))) as version:
                weights = self._weights[version.path] + version.order.source.encode()
                request[ADAPTER] = Adapter(version.order.name, version.path, weights)
                return await handler(request)
        except AdapterError as error:
            body = error.body
            return web.Response(status=error.status, body=body, content_type="application/json")

    async def _report(self, request: web.Request) -> web.Response:
        return web.json_response(await self._loader.report(request.query.get("folder", "")))


async def _name_the_weights(request: web.Request, response: web.StreamResponse) -> None:
    if adapter := request.get(ADAPTER):
        response.headers[DIGEST_HEADER] = xxh3_64(adapter.weights).hexdigest()


def _digest(name: str, folder: Path) -> bytes:
    state = xxh3_64(name.encode())
    for path in sorted(folder.glob("adapter_*")):
        state.update(path.read_bytes())
    return state.hexdigest().encode()
