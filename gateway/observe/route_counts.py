"""Where the requests to each route have ended, so that a canary can be judged."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from ...routing.outcome import Fallback
from ..cluster.catalog import Catalog
from .record import FAILURES, Record


class TargetStatus(Struct):
    """The counts are one gateway's, since it started."""

    name: str
    state: str
    share: float
    is_fallback: bool
    answered: int
    refused: int  # By its engines, with a 4xx.
    failed: int
    fell_back: int


class RouteStatus(Struct):
    name: str
    targets: list[TargetStatus]


class RouteCounts:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._requests: Counter[tuple[str, str, str]] = Counter()  # by route, model and outcome
        self._fallbacks: Counter[tuple[str, str, str]] = Counter()  # by route, model and reason

    def note(self, record: Record) -> None:
        self._requests[record.model_route, record.model, record.outcome] += 1
        for model, reason in record.passed_over:
            self._fallbacks[record.model_route, model, reason] += 1

    def collect(self) -> Iterator[Metric]:
        # A series that starts at 1 shows no increase.
        for route in self._catalog.routes.values():
            for name in (*route.weights, *route.fallback):
                model = self._catalog.model(name).name
                self._requests.update({(route.name, model, one): 0 for one in ("ok", *FAILURES)})
                if route.fallback:
                    self._fallbacks.update({(route.name, model, one): 0 for one in Fallback})
        for name, text, label, counts in (
            ("route_requests", "Requests to a route, by their model.", "outcome", self._requests),
            ("fallbacks", "Requests that left a model for a fallback.", "reason", self._fallbacks),
        ):
            family = CounterMetricFamily(f"warmgate_{name}", text, labels=["route", "model", label])
            for key, count in counts.items():
                family.add_metric(key, count)
            yield family

    def status(self) -> list[RouteStatus]:
        routes = []
        for route in self._catalog.routes.values():
            total = sum(route.weights.values())
            targets = [
                self._target(route.name, name, route.weights.get(name, 0) / total, route.fallback)
                for name in dict.fromkeys([*route.weights, *route.fallback])
            ]
            routes.append(RouteStatus(route.name, targets))
        return routes

    def _target(
        self, route: str, name: str, share: float, fallbacks: tuple[str, ...]
    ) -> TargetStatus:
        model = self._catalog.model(name)
        return TargetStatus(
            name,
            model.state,
            share,
            is_fallback=name in fallbacks,
            answered=self._requests[route, model.name, "ok"],
            refused=self._requests[route, model.name, "engine_refused"],
            failed=sum(self._requests[route, model.name, outcome] for outcome in FAILURES),
            fell_back=sum(self._fallbacks[route, model.name, reason] for reason in Fallback),
        )
