"""The gateway's Prometheus metrics."""

import asyncio
import time
from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily

from .admission import Admission
from .fleet import Fleet
from .record import Record

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_LAG_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
_LAG_PERIOD = 0.1


class Metrics:
    def __init__(self, fleet: Fleet, admission: Admission, peers: Callable[[], int]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self._fleet, self._admission, self._peers = fleet, admission, peers

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "warmgate", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["model"], "warmgate", registry=registry, buckets=_SECONDS)

        self.retries = counter("retries", "Requests sent again.", "model", "reason")
        self._requests = counter("requests", "Requests that ended.", "model", "replica", "outcome")
        self._timings = (
            histogram("queue_wait_seconds", "Time in the gateway's queue."),
            histogram("time_to_first_token_seconds", "From arrival to the answer's first bytes."),
            histogram("request_duration_seconds", "From arrival to the answer's end."),
        )
        self._lag = Histogram(
            "warmgate_event_loop_lag_seconds",
            "How late a timer fires.",
            registry=registry,
            buckets=_LAG_SECONDS,
        )
        # `labels` is too slow to call for every request.
        self._counters: dict[tuple[str, str, str], Counter] = {}
        self._histograms: dict[str, list[Histogram]] = {}
        ProcessCollector(registry=registry)
        registry.register(self)

    def note(self, record: Record, now: float) -> None:
        model = record.model
        self.count(model, record.replica, record.outcome)
        if not model:
            return
        if model not in self._histograms:
            self._histograms[model] = [timing.labels(model) for timing in self._timings]
        waited, first_token, duration = self._histograms[model]
        waited.observe(record.queued)
        if record.outcome == "ok":
            first_token.observe((record.first_byte or now) - record.started)
            duration.observe(now - record.started)

    def count(self, model: str, replica: str, outcome: str) -> None:
        key = model, replica, outcome
        if key not in self._counters:
            self._counters[key] = self._requests.labels(*key)
        self._counters[key].inc()

    def forget_absent_replicas(self) -> None:
        """Addresses behind a DNS name come and go without end."""
        present = {"", *(backend.entry.id for backend in self._fleet.backends.values())}
        for key in [key for key in self._counters if key[1] not in present]:
            del self._counters[key]
            self._requests.remove(*key)

    async def measure_lag(self) -> None:
        while True:
            due = time.monotonic() + _LAG_PERIOD
            await asyncio.sleep(_LAG_PERIOD)
            self._lag.observe(max(0.0, time.monotonic() - due))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"warmgate_{name}", text, labels=labels)

        depth = gauge("queue_depth", "Requests that wait for a replica.", "model")
        buffered = gauge("buffered_bytes", "Request bodies held in memory.", "model")
        for base in {model.base for model in self._fleet.models.values()}:
            depth.add_metric([base], len(self._admission.queues.get(base, ())))
            buffered.add_metric([base], self._admission.buffered[base])
        up = gauge("replica_up", "1 while a replica is in rotation.", "model", "replica")
        own = gauge("requests_in_flight", "This gateway's requests.", "model", "replica")
        load = gauge("replica_requests", "All requests, whoever sent them.", "model", "replica")
        in_flight = self._admission.in_flight()
        for backend in self._fleet.backends.values():
            labels = [backend.base, backend.entry.id]
            up.add_metric(labels, backend.problem is None)
            own.add_metric(labels, in_flight[backend.replica])
            load.add_metric(labels, backend.replica.requests)
        peers = gauge("peers", "Gateways that this one is linked to.")
        peers.add_metric([], self._peers())
        yield from (depth, buffered, up, own, load, peers)
