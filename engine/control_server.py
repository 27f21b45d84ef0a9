"""The controller's port: the table for gateways, and status and logs for the command line."""

import asyncio
import difflib
import socket
from collections.abc import Sequence

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ..routing.table import CONTROL_PATH
from ..routing.tokens import CLUSTER_TOKEN_VARIABLE, SecretSet, bearer
from .controller import Controller
from .ray_calls import CallFailed
from .replica_life import ReplicaLife


class ControlServer:
    def __init__(self, controller: Controller, tokens: Sequence[str]) -> None:
        self.down_asked = asyncio.Event()
        self._controller = controller
        self._tokens = SecretSet(tokens)
        app = web.Application(middlewares=[self._guard])
        app.router.add_get(CONTROL_PATH, controller.gateways.serve)
        app.router.add_get("/status", self._status)
        app.router.add_get("/logs", self._logs)
        app.router.add_post("/down", self._down)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def start(self, listeners: Sequence[socket.socket]) -> None:
        await self._runner.setup()
        for listener in listeners:
            await web.SockSite(self._runner, listener).start()

    async def stop(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._tokens.accepts(bearer(request.headers.get("Authorization", ""))):
            raise web.HTTPUnauthorized(text=f"This needs the token in {CLUSTER_TOKEN_VARIABLE}.")
        return await handler(request)

    async def _status(self, request: web.Request) -> web.Response:
        body = msgspec.json.encode(self._controller.status())
        return web.Response(body=body, content_type="application/json")

    async def _logs(self, request: web.Request) -> web.Response:
        replica, query = self._replica(request), request.query
        run = replica.last_run if "previous" in query else replica.run or replica.last_run
        if run is None:
            which = "no previous run" if "previous" in query else f"not started. {replica.reason}"
            raise web.HTTPNotFound(text=f"{replica.id} has {which}".strip(" .") + ".")
        try:
            rank, lines = int(query.get("rank", 0)), int(query.get("lines", 200))
        except ValueError:
            raise web.HTTPBadRequest(text="`rank` and `lines` are numbers.") from None
        if not 0 <= rank < len(run.parts):
            ranks = ", ".join(map(str, range(len(run.parts))))
            raise web.HTTPNotFound(text=f"{replica.id} has one log for each node, of rank {ranks}.")
        try:
            return web.Response(text=await run.read_log(rank, max(lines, 1)))
        except CallFailed as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None

    async def _down(self, request: web.Request) -> web.Response:
        self.down_asked.set()
        return web.Response()

    def _replica(self, request: web.Request) -> ReplicaLife:
        wanted, replicas = request.query.get("replica", ""), self._controller.replicas
        if wanted in replicas:
            return replicas[wanted]
        near = difflib.get_close_matches(wanted, replicas, 1)
        hint = f" Did you mean {near[0]}?" if near else ""
        known = ", ".join(replicas) or "none"
        raise web.HTTPNotFound(text=f"There is no replica {wanted}.{hint} There are: {known}.")
