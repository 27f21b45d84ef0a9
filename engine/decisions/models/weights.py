"""How much memory a model's weights take once they are loaded, and whether that is sure."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from .facts import GIB, ModelFacts, value_bytes

_QUANTIZES = {"quantization", "quantization_config"}
_SPECULATES = {"speculative_config", "spec_method"}
# With these, vLLM may build another model than the files hold, or only a part of it.
_RESHAPES = {"hf_overrides", "hf_config_path", "limit_mm_per_prompt", "ignore_patterns"}
_LEAVES_OUT = ("language_model_only", "mm_encoder_only")


class Weights(NamedTuple):
    size: int  # in bytes; 0 if unknown
    is_sure: bool  # they take no less. Only then can it be a reason to refuse


def weights_of(facts: ModelFacts, options: Mapping[str, str], ranks: int = 1) -> Weights:
    """Of one copy, over its `ranks`."""
    size: float = facts.file_bytes
    if not facts.quantized:
        size = facts.parameters * value_bytes(options.get("dtype"))
    if facts.layers and not options.keys() & _SPECULATES:
        size *= facts.layers / (facts.layers + facts.draft_layers)
    is_shrunk = bool(options.keys() & _QUANTIZES) and not facts.quantized
    if is_shrunk:
        is_four_bits = "4" in (method := options.get("quantization", "")) or "bitsand" in method
        size /= 4 if is_four_bits else 2
    on_cards = size - _number(options, "cpu_offload_gb") * GIB * ranks
    if group := _number(options, "offload_group_size"):
        on_cards *= 1 - min(1, (_number(options, "offload_num_in_group") or 1) / group)
    is_guess = (
        on_cards != size
        or facts.has_host_tables
        or options.keys() & (_RESHAPES | _QUANTIZES)
        or any(options.get(name) == "true" for name in _LEAVES_OUT)
    )
    return Weights(int(max(0, on_cards)) + facts.draft_bytes, not is_guess)


def _number(options: Mapping[str, str], name: str) -> float:
    """0 for what vLLM will reject by itself."""
    with contextlib.suppress(ValueError):
        if 0 < (value := float(options.get(name, 0))) < 1e9:
            return value
    return 0
