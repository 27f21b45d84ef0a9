"""The document behind `warmgate status` and the status page."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from .table import Figures, Waits


class NodeStatus(Struct):
    name: str
    gateway: str | None
    ready: bool
    reason: str = ""
    address: str = ""
    cpus: float = 0
    gpus: int = 0
    gateway_pid: int | None = None
    drained: bool = False


class PartStatus(Struct):
    node: str
    pid: int | None
    gpus: float = 0
    cards: tuple[str, ...] = ()
    actor_pid: int | None = None
    ranks: int = 1
    url: str | None = None  # of a part that has a server


class ReplicaStatus(Struct):
    id: str
    model: str
    state: str
    reason: str
    url: str | None
    parts: list[PartStatus]
    restarts: int = 0
    last_failure: str = ""
    figures: Figures = Figures()
    blocked: bool = False  # it waits for a change to the cluster or the file
    ejected: bool = False  # as an outlier


class ModelStatus(Struct):
    name: str
    state: str
    reason: str
    wanted: int | None  # Replicas. Only the controller knows.
    queued: int
    waits: Waits = field(default_factory=Waits)


class Status(Struct):
    nodes: list[NodeStatus]
    replicas: list[ReplicaStatus]
    warnings: list[str] = []
    models: list[ModelStatus] = []
    figures: Figures = Figures()


def total(each: Sequence[Figures]) -> Figures:
    return Figures(
        sum(one.requests for one in each),
        sum(one.requests_per_second for one in each),
        sum(one.prompt_tokens_per_second for one in each),
        _mean((one.hit_rate, one.prompt_tokens_per_second) for one in each),
        _mean((one.first_token_seconds, one.requests_per_second) for one in each),
    )


def _mean(weighted: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None and weight]
    return sum(v * w for v, w in known) / sum(w for _, w in known) if known else None
