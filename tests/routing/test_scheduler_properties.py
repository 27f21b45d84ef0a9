"""Random fleets, limits and traffic, through several gateways in virtual time."""

import random
from dataclasses import replace

import pytest

from bench.simulator import HARDWARE, Setting, Simulation, faster, prepare
from warmgate.cli.bench.trace import BLOCK_TOKENS, Row
from warmgate.routing.balance.policies import PowerOfTwo
from warmgate.routing.balance.prefix_policy import PrefixPolicy
from warmgate.routing.protocol.table import Limits

pytestmark = pytest.mark.slow


def traffic(rng, count, per_second, sizes):
    at, earlier, trace = 0.0, [[0]], []
    for number in range(1, count + 1):
        at += rng.expovariate(per_second)
        start = rng.choice(earlier[-20:]) if rng.random() < 0.4 else []
        blocks = (start + [1000 * number + n for n in range(rng.choice(sizes))])[:150]
        earlier.append(blocks)
        trace.append((at, Row(0, BLOCK_TOKENS * len(blocks), rng.choice([1, 5, 80]), blocks)))
    return prepare(trace)


def random_setting(rng, **fixed):
    hardware = replace(HARDWARE, cache_tokens=rng.choice([60_000, 1_000_000]))
    return Setting(
        gateways=rng.choice([1, 2, 4]),
        replicas=[faster(hardware, rng.choice([0.5, 1, 2])) for _ in range(rng.choice([1, 3, 14]))],
        policy=rng.choice([PrefixPolicy] * 4 + [PowerOfTwo]),
        max_requests=rng.choice([1, 4, 256]),
        speed=rng.choice([0.2, 1, 10]),
        delay=rng.choice([0.0002, 0.02]),
        linked=rng.random() < 0.8,
        has_metrics=rng.random() < 0.8,
        streamed=rng.choice([0, 0.5, 1, 1]),
        tenants=rng.choice([0, 0, 1, 5]),
        **fixed,
    )


@pytest.mark.parametrize("seed", range(30))
def test_every_request_is_answered_or_refused_in_time_and_no_place_is_lost(seed):
    rng = random.Random(seed)
    limits = Limits(queue_seconds=rng.choice([1, 20, 600]), queue_requests=rng.choice([0, 9, 999]))
    setting = random_setting(rng, limits=limits, restart_at=rng.choice([None, 3]))
    arrivals = traffic(rng, 120, 4 * len(setting.replicas), [1, 1, 4, 20, 130])
    outcome = (simulation := Simulation(setting)).run(arrivals)
    assert len(outcome.duration) + len(outcome.refused) == len(arrivals)
    assert max(outcome.refused, default=0) / setting.speed < 2 * limits.queue_seconds + 0.1
    for gateway in simulation.gateways:
        for replica in gateway.replicas:
            assert not (replica.owned or replica.context_bytes or replica.index.pinned_bytes)
        for queue in gateway.scheduler.queues.values():
            assert not (queue.waiting or queue.ranked or queue.need or queue.stale or queue.peers)


@pytest.mark.parametrize("seed", range(12))
def test_a_large_request_is_served_while_small_ones_keep_coming(seed):
    rng = random.Random(seed)
    setting = replace(random_setting(rng), clients=12, limits=Limits(queue_seconds=40), speed=1)
    setting.replicas, setting.max_requests = setting.replicas[:2], max(setting.max_requests, 4)
    small = [replace(one, at=0) for one in traffic(rng, 900, 1, [4])]
    [large] = prepare([(0, Row(0, 110 * BLOCK_TOKENS, 1, list(range(-110, 0))))])
    outcome = Simulation(setting).run([*small[:40], large, *small[40:]])
    assert not outcome.refused
    assert outcome.uncached_tokens.index(large.row.input_length) < len(small) - 50
