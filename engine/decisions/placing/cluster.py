"""A cluster as placement sees it, whether it is live or described in a file."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from ...config.spec import Text
from ...config.typed_yaml import Document

WHOLE = 10_000  # Ray counts resources in ten-thousandths

Bundle = dict[str, float]  # Ray's resources, on one node


def units(amount: float) -> int:
    return round(amount * WHOLE)


def bundle(cpus: float, gpus: float) -> Bundle:
    return {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}


class Part(Struct, frozen=True):
    node: str
    ranks: int
    gpus: float
    cpus: float
    cards: tuple[int, ...]
    host_cache_gib: float = 0.0


class Node(Struct, frozen=True):
    name: Text
    cpus: Annotated[float, Meta(ge=0, le=100_000)]
    gpus: Annotated[int, Meta(ge=0, le=1024)] = 0
    gpu_memory_gib: Annotated[float, Meta(ge=0)] | None = None
    accelerator: Text | None = None
    shared_memory_gib: Annotated[float, Meta(ge=0)] | None = None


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
    warmth: dict[str, int] = field(default_factory=dict)  # model -> higher for a quicker start
    host_cache_gib: float = 0.0  # What its replicas take of its shared memory.

    @property
    def free_shared_gib(self) -> float:
        """With a little slack, since these are sums of floats."""
        size = self.node.shared_memory_gib
        return math.inf if size is None else size - self.host_cache_gib + 1e-6

    @classmethod
    def empty(cls, node: Node) -> "NodeState":
        return cls(node, units(node.cpus), (WHOLE,) * node.gpus)


def freed(nodes: Sequence[NodeState], parts: Iterable[Part]) -> list[NodeState]:
    """The nodes as they would be once these parts have stopped."""
    states = {state.node.name: state for state in nodes}
    for part in parts:
        state, share = states[part.node], min(units(part.gpus), WHOLE)
        cards = (free + share * (card in part.cards) for card, free in enumerate(state.free_cards))
        cpus = state.free_cpus + units(part.cpus)
        held = state.host_cache_gib - part.host_cache_gib
        states[part.node] = replace(
            state, free_cpus=cpus, free_cards=tuple(cards), host_cache_gib=held
        )
    return list(states.values())


def booked(nodes: Sequence[NodeState], parts: Iterable[Part]) -> list[NodeState]:
    """The nodes without the room that is meant for these parts, as far as it is free."""
    states = {state.node.name: state for state in nodes}
    for part in parts:
        state, share = states[part.node], min(units(part.gpus), WHOLE)
        cards = (free - share * (card in part.cards) for card, free in enumerate(state.free_cards))
        cpus = max(0, state.free_cpus - units(part.cpus))
        left = tuple(max(0, free) for free in cards)
        held = state.host_cache_gib + part.host_cache_gib
        states[part.node] = replace(state, free_cpus=cpus, free_cards=left, host_cache_gib=held)
    return list(states.values())


class _ClusterFile(Struct):
    nodes: Annotated[tuple[Node, ...], Meta(min_length=1)]


def load_cluster(path: Path) -> list[NodeState]:
    document = Document(path, _ClusterFile, os.environ)
    nodes = document.value.nodes
    seen = set()
    for index, node in enumerate(nodes):
        if node.name in seen:
            raise document.error(("nodes", index, "name"), f"{node.name} is repeated. Rename it.")
        seen.add(node.name)
    return [NodeState.empty(node) for node in nodes]
