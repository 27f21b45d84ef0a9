"""The gateway's Prometheus metrics."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ...routing.health import Use
from ...routing.misses import Reason
from ...routing.protocol.tenants import DEFAULT_TENANT
from ...routing.schedule.ticket import Cause
from ..cluster.catalog import Catalog
from ..cluster.peers import Peers
from ..cluster.queues import Queues
from ..errors import Refusal
from ..server.buffers import Buffers
from .record import Record, outcome_of_refusal
from .route_counts import RouteCounts
from .timings import Timings
from .traffic import Traffic

# A replica's counts outlive it by this long, so that its last failures are scraped.
_OUTLIVE_SECONDS = 900.0
_LAG_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
_SLICE_SAMPLES = 1000
_LAG_PERIOD = 0.25
_RETRY_REASONS = ("stale_connection", "replica_failed", "resumed", "engine_error", "replica_full")
_CACHE_COUNTERS = {
    "prompt_bytes": "Of the prompts that this gateway had answered.",
    "predicted_cached_bytes": "Of those, what it expected in the replica's cache.",
    "reported_prompt_tokens": "Looked up in its cache, by the engine's count, whoever sent them.",
    "reported_cached_tokens": "Of those, what the engine found.",
}


class _Slice:
    def __init__(self, family: prometheus.Metric) -> None:
        self._family = family

    def collect(self) -> list[prometheus.Metric]:
        return [self._family]


class Metrics:
    def __init__(
        self, catalog: Catalog, queues: Queues, buffers: Buffers, peers: Peers, traffic: Traffic
    ) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = prometheus.CollectorRegistry()
        self._catalog, self._queues, self._buffers, self._peers = catalog, queues, buffers, peers
        self._absent_since: dict[str, float] = {}
        self.routes = RouteCounts(catalog)
        self.retries = prometheus.Counter(
            "warmgate_retries", "Requests sent again.", ["model", "reason"], registry=registry
        )
        self._waited = prometheus.Counter(
            "warmgate_queued_seconds",
            "Time in the gateway's queue, by what each request last waited for.",
            ["model", "cause"],
            registry=registry,
        )
        self._handovers = prometheus.Counter(
            "warmgate_handovers",
            "Requests that had a call for their prefill alone.",
            ["model"],
            registry=registry,
        )
        self._lag = prometheus.Histogram(
            "warmgate_event_loop_lag_seconds",
            "How late a timer fires.",
            registry=registry,
            buckets=_LAG_SECONDS,
        )
        self._traffic, self._requests, self._timings = traffic, traffic.requests, Timings()
        self._refusals = defaultdict[tuple[str, str], int](int)  # By tenant and code.
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def note(self, record: Record) -> None:
        self._traffic.note(record)
        if record.error_code:
            self._refusals[record.tenant_name, record.error_code] += 1
        if not record.model:
            return
        if record.model_route:
            self.routes.note(record)
        self._timings.note(record)
        if record.prefilled_at:
            self._handovers.labels(record.model).inc()
        if record.waited_for:
            self._waited.labels(record.model, record.waited_for).inc(record.queued)

    def count_unrouted(self, refusal: Refusal) -> None:
        self._requests["", "", outcome_of_refusal(refusal)] += 1
        self._refusals["", refusal.code] += 1

    def tidy(self, now: float) -> None:
        """A series that starts at 1 shows no increase, and addresses come and go without end."""
        # There may be thousands of adapters that are never asked for.
        names = [name for name, model in self._catalog.models.items() if not model.order]
        for model, reason in itertools.product(names, _RETRY_REASONS):
            self.retries.labels(model, reason)
        for model, cause in itertools.product(names, Cause):
            self._waited.labels(model, cause)
        for model, miss in itertools.product(names, Reason):
            self._traffic.missed[model, miss] += 0
        tenants = {"", DEFAULT_TENANT.name, *(one.name for one in self._catalog.table.tenants)}
        for gone in [key for key in self._refusals if key[0] not in tenants]:
            del self._refusals[gone]
        self._refusals["", "invalid_api_key"] += 0
        endpoints = self._catalog.endpoints.values()
        present = {endpoint.entry.id: endpoint.base for endpoint in endpoints}
        for replica, base in present.items():
            if base:
                self._requests[base, replica, "broken"] += 0
        absent = {replica for _, replica, _ in self._requests if replica} - present.keys()
        self._absent_since = {replica: self._absent_since.get(replica, now) for replica in absent}
        for key in list(self._requests):
            if now - self._absent_since.get(key[1], now) > _OUTLIVE_SECONDS:
                del self._requests[key]

    async def page(self) -> bytes:
        """It is written in slices, between which requests are served."""
        self.tidy(time.monotonic())
        pieces, last = [], ""
        for family in self.registry.collect():
            samples = family.samples
            for start in range(0, len(samples) or 1, _SLICE_SAMPLES):
                family.samples = samples[start : start + _SLICE_SAMPLES]
                text = prometheus.generate_latest(_Slice(family))
                # The two lines that name a family may stand only once.
                pieces.append(text.split(b"\n", 2)[2] if family.name == last else text)
                last = family.name
                await asyncio.sleep(0)
        return b"".join(pieces)

    async def measure_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_PERIOD
            await asyncio.sleep(_LAG_PERIOD)
            self._lag.observe(max(0.0, time.monotonic() - due))

    def collect(self) -> Iterator[prometheus.Metric]:
        yield _counter(
            "requests", "Requests that ended.", self._requests, "model", "replica", "outcome"
        )
        text = "Requests that ended in an error, by its code."
        yield _counter("refusals", text, self._refusals, "tenant", "code")
        text = "Tokens of prompts that were not in the cache, by the reason."
        yield _counter("cache_missed_tokens", text, self._traffic.missed, "model", "reason")
        yield from self._timings.collect()
        yield from self._gauges()
        yield from self._cache_counters()
        yield from self.routes.collect()

    def _cache_counters(self) -> Iterator[prometheus.Metric]:
        families = [
            CounterMetricFamily(f"warmgate_{name}", text, labels=["model", "replica"])
            for name, text in _CACHE_COUNTERS.items()
        ]
        for endpoint in self._catalog.endpoints.values():
            reading = endpoint.replica.reading
            own = endpoint.routed_bytes, endpoint.predicted_bytes
            reported = reading.cache_queries, reading.cache_hits
            for family, value in zip(families, (*own, *reported), strict=True):
                family.add_metric([endpoint.base, endpoint.entry.id], value)
        yield from families

    def _gauges(self) -> Iterator[prometheus.Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"warmgate_{name}", text, labels=labels)

        depth = gauge("queue_depth", "Requests that wait for a replica.", "model")
        buffered = gauge("buffered_bytes", "Request bodies held in memory.", "model")
        for base in {model.base for model in self._catalog.models.values()}:
            depth.add_metric([base], self._queues.depth(base))
            buffered.add_metric([base], self._buffers[base])
        up = gauge("replica_up", "1 while a replica is in rotation.", "model", "replica")
        own = gauge("requests_in_flight", "This gateway's requests.", "model", "replica")
        load = gauge("replica_requests", "All requests, whoever sent them.", "model", "replica")
        text = "Times that it was taken out of rotation for failing what others answer."
        ejections = CounterMetricFamily(
            "warmgate_replica_ejections", text, labels=["model", "replica"]
        )
        in_flight = self._queues.in_flight()
        for endpoint in self._catalog.endpoints.values():
            labels = [endpoint.base, endpoint.entry.id]
            up.add_metric(labels, endpoint.use is Use.ANY)
            ejections.add_metric(labels, endpoint.ejections)
            own.add_metric(labels, in_flight[endpoint.replica])
            load.add_metric(labels, endpoint.replica.requests)
        peers = gauge("peers", "Gateways that this one is linked to.")
        peers.add_metric([], len(self._peers.links))
        missing = gauge("peers_missing", "Gateways that it knows of, and is not linked to.")
        missing.add_metric([], self._peers.missing)
        pulls = gauge("pull_tokens_per_second", "How fast replicas pull from each other.", "model")
        for base, shared in {
            key[0]: one for key, one in self._catalog.shared_caches.items()
        }.items():
            if shared.pull_speed and shared.sources:
                pulls.add_metric(
                    [base], shared.pull_speed / shared.sources[0].scale.bytes_per_token
                )
        yield from (pulls, depth, buffered, up, ejections, own, load, peers, missing)


def _counter(name: str, text: str, counts: Mapping[Any, int], *labels: str) -> prometheus.Metric:
    family = CounterMetricFamily(f"warmgate_{name}", text, labels=labels)
    for key, count in counts.items():
        family.add_metric(key, count)
    return family
