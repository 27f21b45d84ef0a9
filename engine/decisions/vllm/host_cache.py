"""What vLLM is told for a model's `host_cache`."""

import hashlib

from ...config.spec import ModelSpec

# vLLM's own tier for peers, with a lock on its port.
_PEERS_TIER = {"type": "P2PSecondaryTierManager", "module_path": "warmgate_cache"}


def cache_options(spec: ModelSpec, address: str, port: int | None) -> dict[str, object]:
    """For one data-parallel rank. Without a `port`, it has the tier in host memory alone."""
    if not spec.host_cache:
        return {}
    # Answers are kept too, since a conversation's next prompt holds them.
    settings: dict[str, object] = {
        "cpu_bytes_to_use": spec.host_cache_bytes // spec.data_parallel,
        "offload_prompt_only": False,
    }
    if port is not None:
        settings["spec_name"] = "TieringOffloadingSpec"
        settings["secondary_tiers"] = [_PEERS_TIER | {"host": address, "port": port}]
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": settings,
    }
    return {"kv_transfer_config": connector}


def cache_environment(spec: ModelSpec, token: str) -> dict[str, str]:
    """Engines find each other's blocks only with the same seed, and strangers cannot guess it."""
    if not spec.host_cache:
        return {}
    digest = hashlib.sha256(f"blocks:{token.partition(',')[0]}".encode()).digest()
    return {"PYTHONHASHSEED": str(int.from_bytes(digest[:4]))}
