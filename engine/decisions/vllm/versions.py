"""The versions of vLLM that `install-vllm` gives, which are also those that the tests run."""

import re

from ...config.spec import ModelSpec

GPU_VERSION = "0.36.0"
CPU_VERSION = "0.32.0"
NIXL_VERSION = "1.5.1"  # Engines pull cached prefixes from each other with it.


def untested_warning(version: str) -> str:
    """Empty within the tested range, and for a wrapper script, whose version is unknown."""
    if not version or _minor(CPU_VERSION) <= _minor(version) <= _minor(GPU_VERSION):
        return ""
    return (
        f"vLLM {version} is outside the range that warmgate is tested with, {CPU_VERSION} to "
        f"{GPU_VERSION}. It is used all the same. `warmgate install-vllm` installs a tested one."
    )


def version_problem(version: str, spec: ModelSpec) -> str:
    """What this vLLM would get wrong without a word, or cannot do."""
    adapts_towers = spec.has_adapters and spec.options.get("enable_tower_connector_lora") == "true"
    if adapts_towers and version and _minor(version) < [0, 35]:
        return (
            f"its vLLM {version} would give a replaced adapter the old one's image embeddings. "
            "Use vLLM 0.35 or later, or leave out `enable_tower_connector_lora`"
        )
    if spec.host_cache and version and _minor(version) < [0, 36]:
        return (
            f"its vLLM {version} is too old for `host_cache`, which needs 0.36 and a GPU. "
            "Run `warmgate install-vllm`, or leave `host_cache` out"
        )
    return ""


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
