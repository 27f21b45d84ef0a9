"""Histograms of the requests' times."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily

from .record import Record

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_SECONDS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class _Histogram:
    """The library's own takes locks, which cost 3% of a request."""

    def __init__(self, name: str, text: str, bounds: tuple[float, ...], *labels: str) -> None:
        self._name, self._text, self._bounds, self._labels = name, text, bounds, labels
        # A count for each bucket, and then the sum.
        self._rows = defaultdict[tuple[str, ...], list[float]](lambda: [0] * (len(bounds) + 2))

    def observe(self, labels: tuple[str, ...], seconds: float) -> None:
        row = self._rows[labels]
        row[bisect_left(self._bounds, seconds)] += 1
        row[-1] += seconds

    def family(self) -> Metric:
        family = HistogramMetricFamily(f"warmgate_{self._name}", self._text, labels=self._labels)
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for labels, (*counts, total) in self._rows.items():
            buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
            family.add_metric(labels, buckets, total)
        return family


class Timings:
    def __init__(self) -> None:
        text = "Time in the gateway's queue."
        self._queued = _Histogram("queue_wait_seconds", text, _SECONDS, "model")
        text = "From arrival to the answer's first bytes."
        self._first = _Histogram("time_to_first_token_seconds", text, _SECONDS, "model")
        name = "time_to_first_token_by_priority_seconds"
        self._by_priority = _Histogram(name, text, _SECONDS, "model", "priority")
        text = "A stream's mean time for each token after its first."
        self._each = _Histogram("time_per_output_token_seconds", text, _TOKEN_SECONDS, "model")
        text = "From arrival to the answer's end."
        self._whole = _Histogram("request_duration_seconds", text, _SECONDS, "model")

    def note(self, record: Record) -> None:
        self._queued.observe(model := (record.model,), record.queued)
        if record.outcome == "ok":
            self._first.observe(model, seconds := record.first_token_seconds)
            self._by_priority.observe((record.model, record.priority), seconds)
            self._whole.observe(model, record.ended - record.started)
            if record.is_streamed and record.tokens and (more := record.tokens.completion - 1) > 0:
                self._each.observe(model, (record.ended - record.first_byte) / more)

    def collect(self) -> Iterator[Metric]:
        histograms = self._queued, self._first, self._by_priority, self._each, self._whole
        return (one.family() for one in histograms)
