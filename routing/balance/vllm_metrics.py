"""Reads the few figures that routing needs from an engine's /metrics."""

import math
import re

from prometheus_client.parser import text_string_to_metric_families

from ..protocol.peer_messages import Reading

# The page is about 100 KB, and parsing all of it would hold the event loop for milliseconds.
_WANTED = re.compile(
    r"\n((?:vllm:(?:(?:cache|kv_offload)_config_info|num_requests_(?:running|waiting)"
    r"|kv_cache_usage_perc|(?:(?:prompt|generation)_tokens|prefix_cache_(?:queries|hits))_total"
    r"|time_to_first_token_seconds_(?:sum|count))"
    r"|process_start_time_seconds)[{ ].*)"
)


def read_metrics(page: str, owned: int) -> Reading:
    """`owned`: the most requests that gateways had at the engine while it was asked."""
    totals: dict[str, float] = {}
    cache_tokens, caches_prefixes, engines, host_tokens = 0, True, 0, 0
    for line in _WANTED.findall("\n" + page):
        try:
            [family] = text_string_to_metric_families(line + "\n")
            [sample] = family.samples
            if sample.name == "vllm:cache_config_info":
                caches_prefixes = sample.labels.get("enable_prefix_caching") != "False"
                cache_tokens += _cache_tokens(sample.labels)
                caches_prefixes &= cache_tokens != 0
                engines += 1
            elif sample.name == "vllm:kv_offload_config_info":
                host_tokens += int(sample.labels["cpu_kv_cache_size_tokens"])
            elif math.isfinite(sample.value) and 0 <= sample.value < 2**53:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        except (ValueError, KeyError, IndexError, OverflowError):
            continue
    running = int(totals.get("vllm:num_requests_running", 0))
    waiting = int(totals.get("vllm:num_requests_waiting", 0))
    # Within a long prefill, only the cache's usage moves.
    moving = ("prompt_tokens_total", "generation_tokens_total", "kv_cache_usage_perc")
    progress = sum(totals.get(f"vllm:{name}", 0.0) for name in moving)
    return Reading(
        cache_tokens=cache_tokens if 0 < cache_tokens < 2**53 else 0,
        caches_prefixes=caches_prefixes,
        started=totals.get("process_start_time_seconds", 0.0),
        prompt_tokens=totals.get("vllm:prompt_tokens_total", 0.0),
        unowned=max(0, running + waiting - owned),
        progress=progress if "vllm:generation_tokens_total" in totals else None,
        cache_queries=totals.get("vllm:prefix_cache_queries_total", 0.0),
        cache_hits=totals.get("vllm:prefix_cache_hits_total", 0.0),
        first_tokens=totals.get("vllm:time_to_first_token_seconds_count", 0.0),
        first_token_seconds=totals.get("vllm:time_to_first_token_seconds_sum", 0.0),
        engines=max(engines, 1),
        running=running,
        waiting=waiting,
        host_tokens=host_tokens if 0 < host_tokens < 2**53 else 0,
    )


def _cache_tokens(labels: dict[str, str]) -> int:
    if int(labels["num_gpu_blocks"]) <= 1:  # a model that keeps no KV cache, such as an encoder
        return 0
    # Blocks times their size overstates the cache of a model with several kinds of layers.
    if (tokens := labels.get("kv_cache_size_tokens", "")).isdecimal():
        return int(tokens)
    return int(labels["num_gpu_blocks"]) * int(labels["block_size"])
