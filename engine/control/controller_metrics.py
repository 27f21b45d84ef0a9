"""The controller's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric

if TYPE_CHECKING:
    from .controller import Controller

_STATES = ("waiting", "downloading", "loading", "ready", "draining", "stopping", "failed")
_READY_SECONDS = (2, 5, 10, 20, 30, 45, 60, 90, 120, 180, 300, 600, 1200, 1800)


class ControllerMetrics:
    def __init__(self, controller: "Controller") -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.failures = Counter(
            "warmgate_replica_restarts",
            "Replicas that failed, and are started again.",
            ["model"],
            registry=self.registry,
        )
        self.time_to_ready = Histogram(
            "warmgate_replica_time_to_ready_seconds",
            "From the reserving of a replica's room to its first token.",
            ["model"],
            registry=self.registry,
            buckets=_READY_SECONDS,
        )
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"warmgate_{name}", text, labels=labels)

        controller = self._controller
        replicas = gauge("replicas", "Replicas by state.", "model", "state")
        wanted = gauge("replicas_wanted", "What the file or the autoscaler asks for.", "model")
        stopped = gauge("roll_stopped", "1 while a model's new version is refused.", "model")
        for name, model in controller.reconciler.models.items():
            states = Tally(replica.state for replica in controller.reconciler.replicas_of(model))
            for state in _STATES:
                replicas.add_metric([name, state], states[state])
            wanted.add_metric([name], model.count)
            stopped.add_metric([name], model.is_stopped)
            # A series that starts at 1 would show no increase.
            self.failures.labels(name)
            self.time_to_ready.labels(name)
        valid = gauge("file_valid", "0 while the file has a mistake, and an older one holds.")
        valid.add_metric([], controller.file.is_valid)
        yield from (replicas, wanted, stopped, valid)
