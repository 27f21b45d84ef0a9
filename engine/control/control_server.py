"""The controller's port: the table for gateways, and what the command line asks."""

import asyncio
import difflib
import socket
from collections.abc import Collection, Iterable, Sequence

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ...routing.protocol.secrets import CLUSTER_TOKEN_VARIABLE, SecretSet, bearer
from ...routing.protocol.table import CONTROL_PATH
from ..config.spec import ModelSpec
from . import views
from .controller import Controller
from .ray_api import CallFailed
from .replica import Replica
from .survey import plan_live


class ControlServer:
    def __init__(self, controller: Controller, tokens: Sequence[str]) -> None:
        self.down_asked = asyncio.Event()
        self._controller = controller
        self._tokens = SecretSet(tokens)
        app = web.Application(middlewares=[self._guard])
        app.router.add_get(CONTROL_PATH, self._gateway)
        app.router.add_get("/status", self._status)
        app.router.add_get("/logs", self._logs)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/plan", self._plan)
        app.router.add_post("/restart", self._restart)
        app.router.add_post("/drain", self._drain)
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
        if request.method == "POST":
            await self._controller.clock.until(lambda: self._controller.has_adopted)
        try:
            return await handler(request)
        except CallFailed as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None

    async def _gateway(self, request: web.Request) -> web.StreamResponse:
        gateways, remote = self._controller.gateways, request.remote or ""
        if self._controller.refuses_gateway_at(remote):
            gateways.refuse_for_lack_of_store(remote)
            raise web.HTTPConflict()
        return await gateways.serve(request)

    async def _status(self, request: web.Request) -> web.Response:
        return _json(views.status(self._controller))

    async def _metrics(self, request: web.Request) -> web.Response:
        page = views.metrics_page(self._controller)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _plan(self, request: web.Request) -> web.Response:
        try:
            specs = msgspec.json.decode(await request.read(), type=list[ModelSpec])
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=f"The controller cannot read that: {error}.") from None
        return _json(await plan_live(self._controller.ray, specs, "tenants" in request.query))

    async def _restart(self, request: web.Request) -> web.Response:
        replica = _replica(request, self._controller.reconciler.replicas)
        for node in replica.nodes:
            if node.is_drained:
                raise web.HTTPConflict(
                    text=f"{replica.id} would not start again on {node.name}, which is drained. "
                    f"First run `warmgate drain {node.name} --undo`."
                )
        before = replica.restarts
        await self._controller.restart(replica)
        return _json(before)

    async def _drain(self, request: web.Request) -> web.Response:
        nodes, wanted, how = self._controller.nodes, request.query["node"], request.query["how"]
        known = nodes.by_name.values()
        found = [n for n in known if wanted in (n.name, n.info.name, n.info.address)]
        if not found and not (how == "undo" and wanted in nodes.drained):
            raise _unknown("node", wanted, nodes.by_name)
        names, ids = {node.info.name for node in found}, {node.info.id for node in found}
        if how == "undo":
            nodes.set_drains(nodes.drained - {wanted, *names}, nodes.leaving - ids)
        elif how == "leaving":
            nodes.set_drains(nodes.drained, nodes.leaving | ids)
        else:
            nodes.set_drains(nodes.drained | names, nodes.leaving)
        await self._controller.save_notes()
        return _json([node.name for node in found])

    async def _logs(self, request: web.Request) -> web.Response:
        reconciler, query = self._controller.reconciler, request.query
        replica = _replica(request, [*reconciler.gone.values(), *reconciler.replicas])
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
            raise web.HTTPNotFound(text=f"{replica.id} has one log for each part, of rank {ranks}.")
        return web.Response(text=await run.read_log(rank, max(lines, 1)))

    async def _down(self, request: web.Request) -> web.Response:
        self.down_asked.set()
        return web.Response()


def _replica(request: web.Request, replicas: Iterable[Replica]) -> Replica:
    known = {replica.id: replica for replica in replicas}
    if (wanted := request.query.get("replica", "")) not in known:
        raise _unknown("replica", wanted, known)
    return known[wanted]


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def _unknown(kind: str, wanted: str, known: Collection[str]) -> web.HTTPNotFound:
    near = difflib.get_close_matches(wanted, known, 1)
    hint = f" Did you mean {near[0]}?" if near else ""
    listed = ", ".join(known) or "none"
    return web.HTTPNotFound(text=f"There is no {kind} {wanted}.{hint} There are: {listed}.")
