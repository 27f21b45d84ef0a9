"""Puts a gateway's parts together, and takes each request to the one that answers it."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import aiohttp
from aiohttp import web
from msgspec.structs import replace

from ..routing.balance.router import Router
from ..routing.protocol.peer_messages import Topic
from ..routing.protocol.table import Limits, ReplicaEntry, Table
from .cluster.adapters import Adapters
from .cluster.catalog import Catalog
from .cluster.descriptors import Descriptors
from .cluster.outbox import Outbox
from .cluster.peers import Peers
from .cluster.questions import Questions, Source
from .cluster.queues import Queues
from .errors import Refusal
from .observe.access_log import AccessLog
from .observe.adapter_counts import AdapterCounts
from .observe.metrics import Metrics
from .observe.overview import Overview
from .observe.recent import Recent
from .observe.traffic import Traffic
from .observe.usage import UsageCounter
from .own_routes import ANY_HOST, OwnRoutes
from .request.admit import Admission
from .request.decide import Decider
from .request.finish import Finisher
from .request.misses import AnsweredTurns, Misses
from .request.pipeline import Pipeline
from .request.read import Reader
from .request.recorder import Recorder
from .request.state import Request
from .request.stored import StoredResponses
from .routes import FORWARDED, dialect_of
from .server import headers
from .server.buffers import Buffers
from .server.clients import Clients
from .server.connection import ClientConnection, Written
from .server.foreign import check_not_foreign
from .server.tls import Certificate
from .store.ledger import Ledger
from .store.store import Store
from .stream.writer import Writer
from .tasks import KeyedTasks
from .tenants.keys import Keys
from .tenants.quotas import Quotas
from .upstream.checks import Watcher
from .upstream.endpoint import Endpoint

if TYPE_CHECKING:
    from .observe.tracing import Tracing


def _tracing() -> "Tracing | None":
    if not any(os.environ.get(f"OTEL_EXPORTER_OTLP{part}_ENDPOINT") for part in ("", "_TRACES")):
        return None
    from .observe.tracing import Tracing

    return Tracing()


class Gateway:
    def __init__(
        self,
        keys: Keys,
        session: aiohttp.ClientSession,
        upstream_key: Callable[[ReplicaEntry], str | None],
        state_folder: Path,
    ) -> None:
        # Keyed by the cluster's token, so that a hash confirms no guess at a prompt.
        token = keys.cluster_tokens[0] if keys.cluster_tokens else ""
        seed = int.from_bytes(hashlib.sha256(f"prefixes:{token}".encode()).digest()[:8])
        self.keys = keys
        self.buffers: Buffers = defaultdict(int)
        self.router = router = Router(outbox := Outbox())
        self.catalog = catalog = Catalog(router, outbox, upstream_key, self._on_catalog_change)
        self.queues = queues = Queues(catalog, router, outbox)
        self.store = store = Store(state_folder)
        self.ledger = Ledger(store)
        self.quotas = quotas = Quotas(outbox, self.ledger.spending)
        self.certificate, self._session = Certificate(), session
        self.traffic, recent, answered = Traffic(catalog), Recent(), AnsweredTurns()
        sources: dict[Topic, Source] = {
            Topic.RECORD: recent.find,
            Topic.SLOWEST: recent.slowest,
            Topic.TURN: answered.find,
            Topic.TRAFFIC: self.traffic.lately,
        }
        sources = {topic: partial(self._answer, source) for topic, source in sources.items()}
        questions, self.tracing = Questions(outbox, sources), _tracing()
        self.peers = Peers(
            router, outbox, catalog, queues, quotas, self.ledger, questions, keys, session
        )
        self.metrics = Metrics(catalog, queues, self.buffers, self.peers, self.traffic)
        self.metrics.registry.register(keys.staleness)
        self.access_log = AccessLog()
        self.recorder = Recorder(self.metrics, self.access_log, recent)
        self.metrics.registry.register(UsageCounter(store, self.ledger, quotas))
        self.adapters = adapters = Adapters(catalog)
        self.metrics.registry.register(counts := AdapterCounts(catalog, adapters))
        self.overview = Overview(
            catalog,
            queues,
            keys,
            (self.access_log, self.ledger, quotas, keys.sign_in, self.certificate, catalog),
            self.ledger,
            questions,
            session,
            {
                "routes": self.metrics.routes.status,
                "adapters": counts.status,
                "budgets": lambda: list(quotas.budgets().items()),
            },
        )
        self.own_routes = OwnRoutes(
            keys,
            catalog,
            self.peers,
            self.metrics,
            self.overview,
            store,
            adapters,
            self.certificate,
            questions,
        )
        admission, decider = (
            Admission(catalog, queues, router, seed),
            Decider(catalog, queues, router, seed),
        )
        finisher = Finisher(admission, quotas, catalog, self.metrics, self.ledger, self.recorder)
        descriptors = Descriptors(catalog)
        self.clients = Clients(self.buffers, lambda: self.limits, descriptors.for_clients)
        responses = StoredResponses(store, self.buffers)
        self.pipeline = Pipeline(
            keys,
            Reader(seed),
            catalog,
            quotas,
            admission,
            descriptors,
            decider,
            finisher,
            adapters,
            responses,
            Misses(router, questions, answered),
        )
        self._watchers = KeyedTasks[Endpoint](lambda one: Watcher(one, router, queues.wake).watch())

    def _answer(self, source: Source, tenant: str | None, key: str) -> bytes:
        self.recorder.flush()
        return source(tenant, key)

    def _on_catalog_change(self) -> None:
        for endpoint in self.catalog.endpoints.values():
            self._watchers.start(endpoint)
        self.queues.review()

    @property
    def limits(self) -> Limits:
        return self.catalog.table.gateway.limits

    def apply(self, table: Table) -> None:
        table = replace(table, tenants=self.keys.set_tenants(table.tenants))
        if table.tenants != self.catalog.table.tenants:
            self.quotas.set_tenants(table.tenants)
        self.keys.sign_in.follow(table.oidc, table.tenants, self._session)
        self.certificate.use(table.gateway.tls)
        self.keys.staleness.note("file", table.file_note if table.tenants else "")
        self.catalog.apply(table)
        self.pipeline.reader.splits = any(len(route.sides) > 1 for route in table.routes)
        self.adapters.follow(table)
        self.peers.set_urls(table.peers)
        self.metrics.tidy(time.monotonic())
        self.access_log.open(table.gateway.access_log)
        self.store.apply(table)
        self.pipeline.counts_tokens = self.store.is_on or bool(
            table.tenants or table.gateway.access_log
        )

    def close(self) -> None:
        self._watchers.keep(())
        self.keys.sign_in.close()
        self.adapters.follow(Table())
        self.pipeline.reader.close()
        self.access_log.open(None)

    def count_refusal(self, refusal: Refusal) -> None:
        self.metrics.count_unrouted(refusal)

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        client, settings = cast(ClientConnection, http.protocol), self.catalog.table.gateway
        path = http.raw_path if http.raw_path in FORWARDED else http.path.rstrip("/")
        route, request = FORWARDED.get(path) if http.method == "POST" else None, None
        id = headers.request_id(http)
        try:
            client.begin_request(http, settings.limits)
            if settings.tls and not http.secure and path not in ANY_HOST:
                raise Refusal(
                    400, "https_required", "This gateway uses TLS. Write https:// in its URL."
                )
            if not self.keys.required and path not in ANY_HOST:
                check_not_foreign(http, settings)
            if route:
                if not client.transport:
                    raise ConnectionResetError
                keep_alive = http.keep_alive and not self.own_routes.draining
                writer = Writer(client, client.transport, http.version, keep_alive)
                now = time.monotonic()
                request = Request(
                    http, route, settings, writer, client.body, id=id, started=now, path=route.path
                )
                if self.tracing:
                    request.trace = self.tracing.begin(http.headers)
                response = await self.pipeline.serve(request)
            else:
                self.recorder.flush()
                response = await self.own_routes.answer(http, path)
        except Refusal as refusal:
            self.count_refusal(refusal)
            response = refusal.response(dialect_of(path), id)
        finally:
            client.end_request()
        if type(response) is not Written and not response.prepared:
            response.headers.update(headers.cors(http, settings.cors_origins))
            for name in dialect_of(path).id_headers:
                response.headers[name] = id.encode(errors="replace").decode()
            if request and request.permit:
                response.headers.update(headers.decode(request.permit.headers))
            if request and request.replica:
                response.headers["x-warmgate-replica"] = request.replica
            if self.own_routes.draining or not http.content.is_eof():
                response.force_close()
        return response
