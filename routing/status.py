"""The document behind `warmgate status` and the status page."""

from msgspec import Struct

from .table import Figures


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


class ModelStatus(Struct):
    name: str
    state: str
    reason: str
    wanted: int  # replicas
    queued: int


class Status(Struct):
    nodes: list[NodeStatus]
    replicas: list[ReplicaStatus]
    warnings: list[str] = []
    models: list[ModelStatus] = []
