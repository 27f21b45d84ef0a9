"""Everything that the gateway answers itself."""

import time
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from . import request_routes, response_routes, usage_route
from .cluster.adapters import Adapters
from .cluster.cards import for_anthropic
from .cluster.catalog import Catalog
from .cluster.peers import PEER_PATH, Peers
from .cluster.questions import Questions
from .errors import Refusal, check_method, json_response, not_supported
from .observe.metrics import Metrics
from .observe.overview import METRICS, PAGE_PATHS, Overview
from .observe.page import sign_in_page
from .routes import FORWARDED
from .server.tls import Certificate
from .store.store import Store
from .tenants.authenticate import (
    BROWSER_CHALLENGE,
    authenticate,
    authenticate_browser,
    check_admin,
    check_scraper,
)
from .tenants.keys import Keys

_MODELS = "/v1/models"
_PROBES = ("/livez", "/readyz", "/health")
_OPEN = (*_PROBES, "/metrics")
ANY_HOST = (*_PROBES, PEER_PATH)  # These tell a web page nothing, or need the cluster's token.


class OwnRoutes:
    def __init__(
        self,
        keys: Keys,
        catalog: Catalog,
        peers: Peers,
        metrics: Metrics,
        overview: Overview,
        store: Store,
        adapters: Adapters,
        certificate: Certificate,
        questions: Questions,
    ) -> None:
        self.draining = False
        self.probed_at = float("-inf")  # when it was last asked whether it is ready
        self._keys, self._catalog, self._peers = keys, catalog, peers
        self._metrics, self._overview = metrics, overview
        self._store, self._adapters = store, adapters
        self._requests = request_routes.RequestRoutes(questions)
        self._usage, self._certificate = usage_route.UsageRoute(store), certificate

    @property
    def ready(self) -> bool:
        is_held_up = self.draining or self._store.is_starting or self._certificate.is_missing
        return self._catalog.ready and not is_held_up

    async def answer(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            return self._preflight(request)
        if path == PEER_PATH:
            if not self._catalog.has_table:  # it could not yet place what a peer would tell it
                self._keys.check_cluster(request)
                raise self._not_ready()
            return await self._peers.accept(request)
        if path in _OPEN:
            # HAProxy's default check is an OPTIONS request.
            check_method(request, "GET", "HEAD", "OPTIONS")
            if path == "/metrics":
                await check_scraper(self._keys, request)
                page = await self._metrics.page()
                return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
            return self._probe(path)
        if path in PAGE_PATHS:
            return await self._page(request, path)
        tenant = (await authenticate(self._keys, request)).tenant
        if path == usage_route.PATH:
            return await self._usage.answer(request, tenant.name)
        if f"{path}/".startswith(f"{request_routes.PATH}/"):
            return await self._requests.answer(request, tenant)
        if path.startswith(METRICS):
            check_admin(tenant)
            check_method(request, "GET", "HEAD")
            return await self._overview.metrics(request, path)
        if path.startswith(_MODELS):
            await self._adapters.look_again()
        if path == _MODELS:
            check_method(request, "GET", "HEAD")
            return json_response(self._list(request, self._catalog.names(tenant)))
        if path.startswith(f"{_MODELS}/"):
            check_method(request, "GET", "HEAD")
            name = request.path.removeprefix(f"{_MODELS}/")
            name = name if name in self._catalog.names(tenant) else name.rstrip("/")
            return json_response(self._list(request, [self._catalog.find(name, tenant)])["data"][0])
        if path.startswith(response_routes.PREFIX):
            return await response_routes.answer(self._store, request, path, tenant.name)
        if path == "/v1/realtime":
            raise not_supported("The realtime WebSocket is", "Upload to /v1/audio/transcriptions.")
        if path in FORWARDED and request.headers.get("Upgrade", "").lower() == "websocket":
            # Codex tries a WebSocket first, and takes this very status for the sign to use HTTP.
            raise Refusal(426, "websocket_not_supported", "This route takes only POST, over HTTP.")
        if path in FORWARDED:
            check_method(request, "POST")
        message = f"There is no such route. These are served: {', '.join([_MODELS, *FORWARDED])}."
        raise Refusal(404, "route_not_found", message)

    async def _page(self, request: web.BaseRequest, path: str) -> web.Response:
        try:
            check_admin((await authenticate_browser(self._keys, request)).tenant)
        except Refusal as refusal:
            if refusal.status > 403 or "text/html" not in request.headers.get("Accept", ""):
                raise
            # A browser asks for another key only after a 401.
            headers = {"WWW-Authenticate": BROWSER_CHALLENGE}
            html = sign_in_page()
            return web.Response(status=401, text=html, content_type="text/html", headers=headers)
        check_method(request, "GET", "HEAD")
        return await self._overview.page(path)

    def _list(self, request: web.BaseRequest, names: list[str]) -> dict[str, Any]:
        cards = [self._catalog.card(name) for name in names]
        if "anthropic-version" not in request.headers:
            return {"object": "list", "data": cards}
        first, last = (names[0], names[-1]) if names else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        return {"object": "list", "data": list(map(for_anthropic, cards)), **page}

    def _probe(self, path: str) -> web.Response:
        if path != "/livez":
            self.probed_at = time.monotonic()
        if path == "/livez" or self.ready:
            return web.Response()
        return self._not_ready().response()

    def _not_ready(self) -> Refusal:
        if self.draining:
            why = "The gateway is shutting down."
        elif not self._catalog.has_table:
            why = "The gateway has not heard from its controller yet."
        elif self._certificate.is_missing:
            why = "The gateway cannot load its certificate. Its log says why."
        elif self._store.is_starting:
            why = "The gateway is reading today's usage from the store."
        else:
            why = "No replica is serving. A request for a model is answered with the reason."
        return Refusal(503, "not_ready", why)

    def _preflight(self, request: web.BaseRequest) -> web.Response:
        origins = self._catalog.table.gateway.cors_origins
        if "*" not in origins and request.headers.get("Origin") not in origins:
            message = "This origin is not in gateway.cors_origins."
            raise Refusal(403, "origin_not_allowed", message)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        allowed = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=allowed)
