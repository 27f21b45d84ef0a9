"""Shows the ledger's tokens as metrics, and how the store is doing."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..store.ledger import Ledger
from ..store.store import Store
from ..tenants.quotas import Quotas

_SLICE_ROWS = 300


class UsageCounter:
    def __init__(self, store: Store, ledger: Ledger, quotas: Quotas) -> None:
        self._store, self._ledger, self._quotas = store, ledger, quotas

    def collect(self) -> Iterator[prometheus.Metric]:
        text = "Tokens of requests that ended. Those that were cached are part of the prompt's."
        totals = self._ledger.totals()
        for start in range(0, len(totals) or 1, _SLICE_ROWS):  # Other work goes on between slices.
            family = CounterMetricFamily(
                "warmgate_tokens", text, labels=["tenant", "model", "kind"]
            )
            for one in totals[start : start + _SLICE_ROWS]:
                family.add_metric([one.tenant, one.model, "prompt"], one.prompt_tokens)
                family.add_metric([one.tenant, one.model, "cached"], one.cached_tokens)
                family.add_metric([one.tenant, one.model, "completion"], one.completion_tokens)
            yield family
        text = "The length of the audio in requests that ended."
        audio = CounterMetricFamily("warmgate_audio_seconds", text, labels=["tenant", "model"])
        for one in (one for one in totals if one.audio_seconds):
            audio.add_metric([one.tenant, one.model], one.audio_seconds)
        yield audio
        text = "The part of `cost_per_month` that is used, at all gateways."
        budgets = GaugeMetricFamily("warmgate_budget_used_ratio", text, labels=["tenant"])
        for tenant, used in self._quotas.budgets().items():
            budgets.add_metric([tenant], used)
        yield budgets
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
