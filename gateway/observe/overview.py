"""The whole cluster through any one gateway: its status, and its other processes' metrics."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ...routing.protocol.peer_messages import Topic
from ...routing.protocol.status import ModelStatus, ReplicaStatus, Status, total
from ...routing.protocol.tenants import expiry_warnings
from ..cluster.catalog import Catalog
from ..cluster.questions import Questions
from ..cluster.queues import Queues
from ..errors import Refusal, json_response
from ..store.ledger import Ledger
from ..store.report import USUAL_GROUPS, as_json, grouped
from ..tenants.keys import Keys
from ..upstream.endpoint import Endpoint
from .page import status_page
from .traffic import summary

PAGE_PATHS = ("/status", "/status.json")
METRICS = "/metrics/"
_ENGINES = "/metrics/engines/"
_CONTROLLER = "/metrics/controller"
# However many watch, the controller and each engine are asked this seldom.
_CACHE_SECONDS = 0.9
_TIMEOUT_SECONDS = 3.0


class Warns(Protocol):
    @property
    def warnings(self) -> Sequence[str]: ...


class Overview:
    def __init__(
        self,
        catalog: Catalog,
        queues: Queues,
        keys: Keys,
        parts: Sequence[Warns],
        ledger: Ledger,
        questions: Questions,
        session: aiohttp.ClientSession,
        sections: Mapping[str, Callable[[], Sequence[object]]],
    ) -> None:
        """`sections` are the parts of the status that only a gateway knows."""
        self.controller: str | None = None  # its URL
        self._catalog, self._queues, self._keys = catalog, queues, keys
        self._parts, self._ledger, self._questions = parts, ledger, questions
        self._session, self._sections = session, sections
        self._pages: dict[str, tuple[float, asyncio.Task[bytes | None]]] = {}

    @property
    def warnings(self) -> tuple[str, ...]:
        """For the controller, which knows of its file and of itself."""
        own = (self._keys.staleness.notes.get(cause) for cause in ("key_file", "two_homes"))
        return (*filter(None, own), *(text for part in self._parts for text in part.warnings))

    async def page(self, path: str) -> web.Response:
        headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        if path == "/status":
            html, headers["Content-Security-Policy"] = status_page()
            return web.Response(text=html, content_type="text/html", headers=headers)
        body = await self._cached(path, lambda: self._from_controller("/status"))
        body = body or msgspec.json.encode(self._own_status())
        own: dict[str, object] = {
            name: rows for name, section in self._sections.items() if (rows := section())
        }
        own["traffic"] = msgspec.Raw(await self._cached("traffic", self._traffic) or b"{}")
        day, totals = self._ledger.today
        if day:
            own["usage"] = {"day": day, "totals": grouped({day: totals}, USUAL_GROUPS[1:])}
        body = as_json(msgspec.json.decode(body) | own)
        return web.Response(body=body, content_type="application/json", headers=headers)

    async def metrics(self, request: web.BaseRequest, path: str) -> web.Response:
        endpoints = {
            _ENGINES + e.entry.id: e for e in self._catalog.endpoints.values() if not e.provider
        }
        if path == "/metrics/targets":
            return json_response(self._targets(request.host, endpoints))
        if path == _CONTROLLER and self.controller:
            page = await self._cached(path, lambda: self._from_controller("/metrics"))
        elif path in endpoints:
            page = await self._cached(path, lambda: _from_engine(endpoints[path]))
        else:
            raise Refusal(404, "route_not_found", "/metrics/targets lists what can be scraped.")
        if page is None:
            raise Refusal(502, "target_unreachable", "It does not answer with its metrics.")
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def _targets(self, host: str, endpoints: dict[str, Endpoint]) -> list[dict[str, Any]]:
        """In the format of Prometheus's HTTP service discovery."""
        found = {
            path: {"instance": e.entry.id, "replica": e.entry.id, "model": e.base, "role": "engine"}
            for path, e in endpoints.items()
            if e.base
        }
        if self.controller:
            found[_CONTROLLER] = {"instance": "controller", "role": "controller"}
        return [
            {"targets": [host], "labels": {"__metrics_path__": path, **labels}}
            for path, labels in found.items()
        ]

    async def _cached(
        self, key: str, fetch: Callable[[], Coroutine[Any, Any, bytes | None]]
    ) -> bytes | None:
        now = time.monotonic()
        self._pages = {k: v for k, v in self._pages.items() if v[0] > now or not v[1].done()}
        if key not in self._pages:
            self._pages[key] = now + _CACHE_SECONDS, asyncio.create_task(fetch())
        return await asyncio.shield(self._pages[key][1])

    async def _traffic(self) -> bytes:
        answers, _ = await self._questions.ask(Topic.TRAFFIC)
        return msgspec.json.encode(summary(answers))

    async def _from_controller(self, path: str) -> bytes | None:
        # Until its first table, a gateway does not know whether there are tenants to keep out.
        if self.controller is None or not self._catalog.has_table:
            return None
        headers = self._keys.cluster_headers()
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                self._session.get(self.controller + path, headers=headers) as reply,
            ):
                return await reply.read() if reply.status == 200 else None
        except (aiohttp.ClientError, OSError):
            return None

    def _own_status(self) -> Status:
        """Under `proxy`, or while the controller is away."""
        catalog, queues = self._catalog, self._queues
        replicas = [_status_of(endpoint) for endpoint in catalog.endpoints.values()]
        counts = Counter(replica.model for replica in replicas)
        models = []
        for name in dict.fromkeys([*(model.base for model in catalog.models.values()), *counts]):
            state = catalog.models[name].state if name in catalog.models else "unavailable"
            queue = queues.depth(name), queues.waits(name)
            wanted = None if self.controller else counts[name]
            models.append(ModelStatus(name, state, "", wanted, *queue))
        away = "The controller does not answer. This is what one gateway and its peers know."
        notes = catalog.table.file_note, *self._keys.staleness.notes.values(), *self.warnings
        notes += tuple(expiry_warnings(catalog.table.tenants, time.time()))
        figures = total([replica.figures for replica in replicas])
        return Status(
            [],
            replicas,
            [*[away] * bool(self.controller), *dict.fromkeys(filter(None, notes))],
            models,
            figures,
        )


def _status_of(endpoint: Endpoint) -> ReplicaStatus:
    entry, why = endpoint.entry, endpoint.problem and f"It {endpoint.problem}."
    state = "draining" if entry.draining else "ready" if endpoint.health.is_reachable else "failed"
    model = endpoint.base or entry.model or "unknown"
    figures = endpoint.replica.figures(time.monotonic())
    ejected = bool(endpoint.reputation.ejected)
    return ReplicaStatus(
        entry.id, model, state, why, entry.url, [], figures=figures, ejected=ejected
    )


async def _from_engine(endpoint: Endpoint) -> bytes | None:
    try:
        status, page = await endpoint.ask("/metrics", _TIMEOUT_SECONDS)
    except OSError:
        return None
    return page if status == 200 else None
