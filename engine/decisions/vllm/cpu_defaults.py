"""Settings under which vLLM works on a CPU, and the memory that it then takes.

vLLM's own defaults claim 92% of the machine's memory and every core, for each engine.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from ...config.engine_args import parse_number
from ...config.spec import ModelSpec
from ..models.facts import GIB, ModelFacts, value_bytes
from ..models.weights import weights_of

# Without AMX, float32 is about three times faster than bfloat16. Past this, memory matters more.
_FLOAT32_PARAMETERS = 1_500_000_000
_CACHE_TOKENS = 16_384
_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = GIB // 4, 4 * GIB
_PROCESS_BYTES = 3 * GIB // 2  # Python, torch and vLLM's server, for each rank
_SETS_CACHE = {"kv_cache_memory_bytes", "gpu_memory_utilization", "num_gpu_blocks_override"}


def cpu_options(spec: ModelSpec, facts: ModelFacts, env: Mapping[str, str]) -> dict[str, object]:
    """Only options that the user has not set."""
    own = spec.options
    options: dict[str, object] = {"max_model_len": "auto", "block_size": 32}
    if facts.parameters <= _FLOAT32_PARAMETERS and not facts.quantized:
        options["dtype"] = "float32"
    if not own.keys() & _SETS_CACHE and not env.get("VLLM_CPU_KVCACHE_SPACE"):
        dtype = own.get("dtype", str(options.get("dtype")))
        options["kv_cache_memory_bytes"] = _cache_bytes(facts, own, dtype)
    if spec.pipeline_parallel > 1:
        # In eager mode a pipeline reports healthy, and dies at its first request.
        options["compilation_config"] = {"mode": 2, "backend": "eager"}
        options |= {"max_num_batched_tokens": 256, "max_num_seqs": 16}
    elif "compilation_config" not in own:
        options["enforce_eager"] = True  # compiling takes minutes and a C++ compiler
    return {name: value for name, value in options.items() if name not in own}


def cpu_environment(spec: ModelSpec, threads: int) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": str(threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if spec.ranks == 1:
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # saves a process of 1 GB
    own = spec.options
    is_eager = "compilation_config" not in own and own.get("enforce_eager") != "false"
    if is_eager or spec.pipeline_parallel > 1:
        # Even in eager mode, vLLM would stop to compile its sampler and a few other functions.
        environment["TORCHDYNAMO_DISABLE"] = "1"
    return environment


def _cache_bytes(facts: ModelFacts, own: Mapping[str, str], dtype: str) -> int:
    per_token = 2 * facts.layers * facts.kv_heads * facts.head_size * value_bytes(dtype)
    usual = min(max(per_token * _CACHE_TOKENS, _MIN_CACHE_BYTES), _MAX_CACHE_BYTES)
    asked_length = parse_number(own.get("max_model_len")) or 0
    return max(usual, per_token * (asked_length + 256)) if per_token else GIB


def memory_needed(spec: ModelSpec, facts: ModelFacts, env: Mapping[str, str]) -> int:
    """Bytes for one replica."""
    options = {k: str(v) for k, v in cpu_options(spec, facts, env).items()} | spec.options
    cache = parse_number(options.get("kv_cache_memory_bytes")) or 0
    cache = (parse_number(env.get("VLLM_CPU_KVCACHE_SPACE")) or 0) * GIB or cache
    weights = weights_of(facts, options)
    return weights.size * weights.is_sure + spec.ranks * (cache + _PROCESS_BYTES)


def memory_problem(needs: Sequence[tuple[str, int]], available: int) -> str | None:
    """`needs`: for each replica, its model's name and its bytes."""
    total = sum(size for _, size in needs)
    if total <= available:
        return None
    alike = Counter(needs).items()
    each = ", ".join(f"{count} x {size / GIB:.1f} GiB for {name}" for (name, size), count in alike)
    return (
        f"Too little memory: about {total / GIB:.1f} GiB is needed ({each}), and "
        f"{available / GIB:.1f} GiB is available. Use fewer replicas, a smaller model, "
        "`dtype: bfloat16`, or a lower `kv_cache_memory_bytes`."
    )
