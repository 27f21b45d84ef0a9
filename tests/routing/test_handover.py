"""The rule for shared caches, with the real scheduler and modelled replicas in virtual time."""

import functools
from dataclasses import replace

import pytest

from bench.one_cache import measure
from bench.simulator import HARDWARE, prepare
from warmgate.cli.bench.trace import Row
from warmgate.routing.balance.vllm_metrics import read_metrics

pytestmark = pytest.mark.slow
TIERED = replace(HARDWARE, host_tokens=3 * HARDWARE.cache_tokens)


@functools.cache
def arrivals(tokens, rate, count=700, distinct=10**6):
    blocks = -(-tokens // 512)
    firsts = (number % distinct * blocks for number in range(count))
    rows = [Row(0, tokens, 300, list(range(first, first + blocks))) for first in firsts]
    return prepare([(number / rate, row) for number, row in enumerate(rows)])


def ratios(trace, hardware=TIERED, **terms):
    with_pulls, without = (measure(trace, hardware, pulls=on, **terms) for on in (True, False))
    return {name: value / (without[name] or 1) for name, value in with_pulls.items()}


@pytest.mark.parametrize(
    "terms", [{"gateways": 1}, {"gateways": 4}, {"streamed": 0}, {"tenants": 3}]
)
def test_long_prefills_keep_off_the_streams(terms):
    found = ratios(arrivals(12_000, 3), **terms)
    assert found["seconds"] < 0.85 and found["token_seconds_p99"] < 0.7


@pytest.mark.parametrize("streamed", [0, 1])
def test_on_a_slow_network_it_soon_stops_pulling(streamed):
    slow = replace(TIERED, pull_tokens_per_second=4000)
    found = ratios(arrivals(12_000, 3), slow, streamed=streamed)
    assert found["seconds"] < 1.1 and found["calls"] < 1.1


def test_short_prompts_spread_over_all_replicas():
    found = ratios(arrivals(300, 100))
    assert found["seconds"] < 1.05 and found["calls"] == 1


def test_routing_remembers_what_only_the_host_cache_holds():
    small, trace = replace(HARDWARE, cache_tokens=60_000), arrivals(12_000, 1, 300, 100)
    hits = [measure(trace, replace(small, host_tokens=size))["hit_rate"] for size in (0, 400_000)]
    assert hits[0] < 0.2 and hits[1] > 0.6


def test_the_host_caches_size_is_read_from_the_metrics():
    line = 'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{}",tier="{}"}} 1.0\n'.format
    assert read_metrics(line(9000, "0:primary") + line("", "1:p2p"), 0).host_tokens == 9000
