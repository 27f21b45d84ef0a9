"""A cluster as placement sees it, whether it is live or described in a file."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field

from .spec import Text
from .typed_yaml import Document

WHOLE = 10_000  # Ray counts resources in ten-thousandths


def units(amount: float) -> int:
    return round(amount * WHOLE)


class Node(Struct, frozen=True):
    name: Text
    cpus: Annotated[float, Meta(ge=0, le=100_000)]
    gpus: Annotated[int, Meta(ge=0, le=1024)] = 0
    gpu_memory_gib: Annotated[float, Meta(gt=0)] | None = None
    accelerator: Text | None = None


class NodeState(Struct, frozen=True):
    """A node with what is left of it."""

    node: Node
    free_cpus: int
    free_cards: tuple[int, ...]
    problem: str = ""  # why it can hold nothing
    note: str = ""  # what is odd about it, for explanations
    unfit_for: dict[str, str] = field(default_factory=dict)  # model -> why
    engines: dict[str, str] = field(default_factory=dict)  # model -> its vLLM's version here
    hosts: dict[str, int] = field(default_factory=dict)  # model -> its replicas here

    @classmethod
    def empty(cls, node: Node) -> "NodeState":
        return cls(node, units(node.cpus), (WHOLE,) * node.gpus)


class _ClusterFile(Struct):
    nodes: Annotated[tuple[Node, ...], Meta(min_length=1)]


def load_cluster(path: Path) -> list[NodeState]:
    document = Document(path, _ClusterFile)
    nodes = document.value.nodes
    seen = set()
    for index, node in enumerate(nodes):
        if node.name in seen:
            raise document.error(("nodes", index, "name"), f"{node.name} is repeated. Rename it.")
        seen.add(node.name)
    return [NodeState.empty(node) for node in nodes]
