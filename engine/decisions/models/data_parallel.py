"""What `data_parallel` comes to: one group of ranks that share experts, or independent replicas."""

from msgspec.structs import replace

from ...config.spec import MOST_REPLICAS, ModelSpec
from .facts import ModelFacts


def as_run(spec: ModelSpec, facts: ModelFacts) -> ModelSpec:
    """Ranks of a dense model would exchange nothing, and vLLM refuses to group them."""
    size = spec.data_parallel
    if size == 1 or facts.has_experts or spec.options.get("enable_expert_parallel") == "true":
        return spec

    def times(count: int) -> int:
        return min(count * size, MOST_REPLICAS)

    if isinstance(count := spec.replicas, int):
        return replace(spec, data_parallel=1, replicas=times(count))
    scaling = replace(count, min=times(count.min), max=times(count.max))
    return replace(spec, data_parallel=1, replicas=scaling)
