"""What a model's own config says, and what that rules out."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from ...config.engine_args import parse_number
from ...config.spec import ModelSpec

GIB = 2**30
# Of its share of a card, what an engine may fill. The CUDA context is not counted by vLLM.
USABLE_SHARE = 0.9
_EXPERTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_SPARSE = ("index_topk", "sparse_attention_config")
_QUANTIZED = ("quantization_config", "compression_config", "quantization")


class ModelFacts(Struct, frozen=True):
    """Zero stands for unknown."""

    parameters: int = 0
    file_bytes: int = 0
    quantized: bool = False
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    max_length: int = 0
    has_experts: bool = False
    has_host_tables: bool = False  # n-gram embeddings, which stay in the machine's memory
    draft_layers: int = 0  # in its own files, and loaded only for speculative decoding
    draft_bytes: int = 0  # of a separate draft model
    width: int = 0
    has_sparse_attention: bool = False


class Inspection(Struct, frozen=True):
    facts: ModelFacts = ModelFacts()
    problem: str = ""  # it cannot be loaded
    is_certain: bool = False  # the problem would be the same on another machine
    missing: tuple[str, ...] = ()  # weights that are yet to be downloaded
    offline: bool = False  # the hub did not answer, and the cache has the model


def facts_from_config(config: Mapping[str, Any], parameters: int, file_bytes: int) -> ModelFacts:
    text = config.get("text_config") or config.get("llm_config") or config.get("language_config")
    merged = {**config, **text} if isinstance(text, dict) else config

    def number(*names: str) -> int:
        return next((v for name in names if type(v := merged.get(name)) is int and v > 0), 0)

    heads = number("num_attention_heads", "n_head", "num_heads", "decoder_attention_heads")
    width = number("hidden_size", "n_embd", "d_model")
    dtype = merged.get("dtype") or merged.get("torch_dtype")
    stored_size = 4 if dtype in (None, "float32") else 2
    is_packed = 0 < file_bytes < 1.9 * parameters  # whatever its config says
    return ModelFacts(
        parameters=parameters or file_bytes // stored_size,
        file_bytes=file_bytes,
        quantized=is_packed or any(map(merged.get, _QUANTIZED)),
        layers=number("num_hidden_layers", "n_layer", "num_layers"),
        heads=heads,
        kv_heads=number("num_key_value_heads") or heads,
        head_size=number("head_dim") or (width // heads if heads else 0),
        max_length=number("max_position_embeddings", "n_positions", "max_target_positions"),
        has_experts=_has_experts(config),
        has_host_tables=bool(merged.get("engram_layer_ids") or merged.get("ple_layer_ids")),
        draft_layers=number("num_nextn_predict_layers", "mtp_num_hidden_layers"),
        width=width,
        has_sparse_attention=any(map(merged.get, _SPARSE)),
    )


def _has_experts(part: Any) -> bool:
    """Each family keeps their number in another part of its config."""
    if isinstance(part, list):
        return any(map(_has_experts, part))
    if not isinstance(part, Mapping):
        return False
    inner = (value for key, value in part.items() if key not in ("vision_config", "audio_config"))
    return any(map(part.get, _EXPERTS)) or any(map(_has_experts, inner))


def value_bytes(dtype: str | None) -> int:
    return 4 if dtype in ("float32", "float") else 2


def _undivided_heads(facts: ModelFacts, ranks: int) -> str | None:
    if facts.heads % ranks:
        return f"{facts.heads} attention heads"
    # Where ranks outnumber them, vLLM copies each to several.
    if facts.kv_heads % ranks and ranks % facts.kv_heads:
        return f"{facts.kv_heads} key-value heads"
    return None


def parallelism_problem(spec: ModelSpec, facts: ModelFacts) -> str | None:
    options, size = spec.options, spec.tensor_parallel
    decode, prefill = (
        parse_number(options.get("decode_context_parallel_size")) or 1,
        spec.context_parallel,
    )
    if decode not in (1, prefill, size * prefill) and (prefill > 1 or size % decode):
        ways = f"1, {prefill} or {size * prefill}" if prefill > 1 else f"a divisor of {size}"
        return (
            f"`decode_context_parallel_size: {decode}` does not go with `tensor_parallel: {size}`, "
            f"whose ranks it uses. Make it {ways}."
        )
    # Adapters that all fit at once are loaded at the start, in the same order on every rank.
    come_and_go = spec.has_adapters or len(spec.lora_modules) > (
        parse_number(options.get("max_loras")) or 1
    )
    if spec.data_parallel > 1 and come_and_go:
        return (
            "its data-parallel ranks share experts, but each would number its adapters by itself, "
            "and answers would get another adapter's weights. Use `tensor_parallel` and "
            "`replicas` in place of `data_parallel`, or merge the adapter into the model."
        )
    if options.keys() & {"hf_overrides", "hf_config_path"}:
        return None
    if heads := _undivided_heads(facts, size):
        sizes = [str(n) for n in range(1, facts.heads + 1) if not _undivided_heads(facts, n)]
        return (
            f"its {heads} do not divide by `tensor_parallel: {size}`. "
            f"Use one of {', '.join(sizes)}, or `pipeline_parallel: {size}`."
        )
    if 0 < facts.layers < spec.pipeline_parallel:
        return (
            f"its {facts.layers} layers are too few for "
            f"`pipeline_parallel: {spec.pipeline_parallel}`. Lower it."
        )
    return None
