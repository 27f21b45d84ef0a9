"""Which of a model's files vLLM would load. Repositories often hold the weights several times."""

import re
from collections.abc import Callable, Mapping
from typing import Any

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SAY_IT_IS_QUANTIZED = ("hf_quant_config.json", "quant_config.json", "quantize_config.json")
_MISTRALS_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
}


class Checkpoint:
    def __init__(self, sizes: Mapping[str, int], read_json: Callable[[str], Any]) -> None:
        self._sizes, self._read_json = sizes, read_json

    def config(self) -> dict[str, Any] | None:
        """In the terms of config.json. None if it has no config."""
        if "config.json" in self._sizes:
            config = self._mapping("config.json")
        elif "params.json" in self._sizes:
            own = self._mapping("params.json")
            config = {"dtype": "bfloat16"} | {_MISTRALS_KEYS.get(k, k): v for k, v in own.items()}
        else:
            return None
        if any(name in self._sizes for name in _SAY_IT_IS_QUANTIZED):
            config["quantization_config"] = True
        return config

    def weights(self, load_format: str) -> list[str]:
        mistrals = self._named(r"consolidated.*\.safetensors", "consolidated.safetensors")
        if mistrals and load_format in ("auto", "mistral"):
            return mistrals
        usual = self._named(r"(?!consolidated)[^/]*\.safetensors", "model.safetensors")
        return usual or mistrals or self._named(r"pytorch_model.*\.bin", "pytorch_model.bin")

    def size(self, load_format: str) -> int:
        return sum(self._sizes[name] for name in self.weights(load_format))

    def _named(self, pattern: str, merged: str) -> list[str]:
        """Those that the index lists. Without one, shards are not counted again as one file."""
        if (index := f"{merged}.index.json") in self._sizes:
            listed = self._mapping(index).get("weight_map") or {}
            if names := sorted(self._sizes.keys() & listed.values()):
                return names
        names = sorted(name for name in self._sizes if re.fullmatch(pattern, name))
        has_shards = any(re.search(r"-\d+-of-\d+", name) for name in names)
        return [name for name in names if not (has_shards and name == merged)]

    def _mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(found := self._read_json(name), dict):
            raise ValueError(f"{name} is not a JSON object")
        return found
