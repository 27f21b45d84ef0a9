"""The document behind `warmgate status`."""

from msgspec import Struct


class NodeStatus(Struct):
    name: str
    gateway: str | None
    ready: bool
    reason: str = ""
    address: str = ""
    cpus: float = 0
    gpus: int = 0
    gateway_pid: int | None = None


class PartStatus(Struct):
    node: str
    pid: int | None
    gpus: float = 0
    cards: tuple[str, ...] = ()
    actor_pid: int | None = None


class ReplicaStatus(Struct):
    id: str
    model: str
    state: str
    reason: str
    url: str | None
    parts: list[PartStatus]
    restarts: int = 0
    last_failure: str = ""


class Status(Struct):
    nodes: list[NodeStatus]
    replicas: list[ReplicaStatus]
    warnings: list[str] = []
