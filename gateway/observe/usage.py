"""Shows the ledger's tokens as metrics, and how the store is doing."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..dialects.chat import Tokens
from ..store.ledger import Ledger
from ..store.store import Store


class UsageCounter:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger

    def collect(self) -> Iterator[prometheus.Metric]:
        text = "Tokens of requests that ended. Those that were cached are part of the prompt's."
        family = CounterMetricFamily("warmgate_tokens", text, labels=["tenant", "model", "kind"])
        for names, totals in self._ledger.tokens().items():
            for kind, total in zip(Tokens.__struct_fields__, totals, strict=True):
                family.add_metric([*names, kind], total)
        yield family
        ledger = self._ledger
        up = GaugeMetricFamily("warmgate_store_up", "1 while the store can be used.")
        text = "Requests whose usage the store does not hold yet."
        unwritten = GaugeMetricFamily("warmgate_usage_unwritten_requests", text)
        text = "Requests whose usage was given up, since the store was away for too long."
        dropped = CounterMetricFamily("warmgate_usage_dropped_requests", text)
        if self._store.is_on:
            up.add_metric([], not ledger.problem)
            unwritten.add_metric([], ledger.unwritten)
            dropped.add_metric([], ledger.dropped)
        yield from (up, unwritten, dropped)
