"""What one replica of a model asks of the cluster."""

import math
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from ...config.spec import ModelSpec
from ..models.facts import GIB, USABLE_SHARE, ModelFacts
from ..models.weights import weights_of
from .cluster import WHOLE, Bundle, Node, NodeState, bundle, units

_VLLMS_SHARE = 0.92  # of a whole card, unless it is told another


class Demand(Struct, frozen=True):
    model: str
    gpu: int  # per rank
    cpus: int  # per part
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    accelerator: str | None = None
    weights_gib: float = 0.0  # over all ranks; 0 if unknown
    usable: float = USABLE_SHARE  # of the GPU memory that it reserves
    avoid: frozenset[str] = frozenset()  # nodes where it has just failed to start
    context_parallel: int = 1
    data_parallel: int = 1
    guessed_gib: float = 0.0  # the weights, where their size is too unsure for `weights_gib`
    host_cache_gib: float = 0.0  # per rank

    @property
    def engine_ranks(self) -> int:
        """Of one data-parallel rank, which is an engine with a cache and a port of its own."""
        return self.tensor_parallel * self.pipeline_parallel * self.context_parallel

    @property
    def ranks(self) -> int:
        return self.engine_ranks * self.data_parallel

    def shapes(self, node_cpus: int) -> list[int]:
        """Ranks per part, the best first. vLLM needs the same number on each node of an engine."""

        def drawbacks(ranks: int) -> tuple[bool, bool, int]:
            splits_a_tensor_group = ranks % self.tensor_parallel != 0
            return self._shares_a_core(ranks, node_cpus), splits_a_tensor_group, -ranks

        return sorted(_divisors(self.engine_ranks), key=drawbacks)

    def parts_per_node(self, per_part: int, node_cpus: int) -> list[int]:
        """The even ways to deal its parts out to nodes, the best first."""
        if per_part < self.engine_ranks:
            return [1]
        counts = _divisors(self.data_parallel)
        return sorted(counts, key=lambda n: (self._shares_a_core(n * per_part, node_cpus), -n))

    def _shares_a_core(self, ranks: int, node_cpus: int) -> bool:
        return not self.gpu and ranks > max(1, (self.cpus or node_cpus) // WHOLE)

    def bundles(self, nodes: Sequence[NodeState]) -> list[Bundle]:
        """For Ray's autoscaler. New nodes are taken to be like the largest, or to have one GPU."""
        most_gpus = max((state.node.gpus for state in nodes), default=0) or 1
        shapes = self.shapes(self.cpus or self.ranks * WHOLE)
        per_node = next(n for n in shapes if n <= most_gpus or not self.gpu)
        one = bundle(self.cpus / WHOLE, self.gpu * per_node / WHOLE)
        if one and self.accelerator:
            one[f"accelerator_type:{self.accelerator}"] = 0.001
        return [one] * (self.ranks // per_node)

    def objection(self, state: NodeState) -> str | None:
        """Why a node cannot hold it, however free the node is."""
        node = state.node
        if why := state.problem or state.unfit_for.get(self.model):
            return why
        if not self.gpu and not node.cpus:  # as a head that is kept free of work
            return "it offers no CPU"
        if self.accelerator and node.gpus and not is_kind(node.accelerator, self.accelerator):
            return f"its GPUs are {node.accelerator or 'of no stated kind'}, not {self.accelerator}"
        return self._overflow(self.weights_gib, node)

    def doubt(self, node: Node) -> str | None:
        """Why it may not start there, as far as can be guessed."""
        return self._overflow(self.guessed_gib, node)

    def _overflow(self, weights_gib: float, node: Node) -> str | None:
        if self.gpu and node.gpus and node.gpu_memory_gib:
            room = node.gpu_memory_gib * self.gpu / WHOLE * self.usable
            if (each := weights_gib / self.ranks) > room:
                return (
                    f"the weights take {each:.1f} GiB per rank, and `gpu: {self.gpu / WHOLE:g}` "
                    f"leaves {room:.1f} of a card's {node.gpu_memory_gib:g} GiB"
                )
        return None


def demand_of(spec: ModelSpec, facts: ModelFacts, nodes: Sequence[NodeState]) -> Demand:
    gpu = spec.gpu
    if gpu is None:
        gpu = 1 if spec.accelerator or any(state.node.gpus for state in nodes) else 0
    options = spec.options
    weights = weights_of(facts, options, spec.ranks)
    # Experts are spread over all ranks. A dense model is copied for each part of a long prompt.
    gib = weights.size / GIB * (1 if facts.has_experts else spec.context_parallel)
    gib += facts.draft_bytes / GIB * (spec.data_parallel - 1)  # each engine has its own
    return Demand(
        spec.name,
        units(gpu),
        units(spec.cpus),
        spec.tensor_parallel,
        spec.pipeline_parallel,
        spec.accelerator,
        gib if weights.is_sure else 0,
        _usable(gpu, options),
        context_parallel=spec.context_parallel,
        data_parallel=spec.data_parallel,
        guessed_gib=0 if weights.is_sure else gib,
        host_cache_gib=spec.host_cache_bytes / GIB / spec.ranks * spec.loads_weights,
    )


def _usable(gpu: float, options: Mapping[str, str]) -> float:
    if gpu < 1:
        return USABLE_SHARE
    if "kv_cache_memory_bytes" in options:  # vLLM then keeps to no share
        return 1
    try:
        return float(options.get("gpu_memory_utilization", _VLLMS_SHARE))
    except ValueError:
        return _VLLMS_SHARE


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def is_kind(reported: str | None, wanted: str) -> bool:
    """A100 is met by `NVIDIA A100-SXM4-80GB`, and A10 is not."""

    def words(name: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", name.lower()))

    return reported is not None and words(wanted) <= words(reported)
