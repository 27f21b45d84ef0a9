"""The real router before modelled replicas, in virtual time."""

import functools
from collections import Counter
from dataclasses import replace

import pytest

from bench.held_out import AtOnce
from bench.simulator import HARDWARE, Setting, Simulation, prepare
from bench.workloads import make_trace
from warmgate.routing.balance.policies import PowerOfTwo, RoundRobin

pytestmark = pytest.mark.slow


@functools.cache
def arrivals(name):
    return prepare([(at, row) for at, row in make_trace(name, seed=7) if at < 150])


def run(name, **setting):
    return Simulation(Setting(**setting)).run(arrivals(name))


def shares(outcome, start=0, end=10**6):
    counts = Counter(replica for at, replica in outcome.sent if start <= at < end)
    return [8 * counts[replica] / counts.total() for replica in range(8)]


def test_many_gateways_route_as_well_as_one():
    one, many = run("chats", gateways=1), run("chats", gateways=8, restart_at=75)
    assert many.hit_rate >= 0.98 * one.hit_rate
    assert many.mean_first_token <= 1.1 * one.mean_first_token
    assert one.hit_rate > 1.3 * run("chats", policy=RoundRobin).hit_rate


def test_gateways_that_are_cut_off_still_keep_conversations_together():
    assert run("chats", linked=False).hit_rate >= 0.93 * run("chats").hit_rate


def test_answers_that_are_not_streamed_are_routed_as_well():
    assert run("chats", streamed=0).mean_first_token <= 1.2 * run("chats").mean_first_token


@pytest.mark.parametrize("name", ["chats", "hot-prefix", "bursts"])
def test_a_shared_prefix_does_not_pile_everyone_on_its_first_holders(name):
    assert 0.5 < min(shares(outcome := run(name))) <= max(shares(outcome)) < 1.6


@pytest.mark.parametrize("name", ["chats", "hot-prefix", "no-sharing"])
def test_a_new_replica_takes_its_share_and_is_not_flooded(name):
    outcome = run(name, last_joins_at=70)
    assert shares(outcome, 70, 75)[-1] < 3
    # In tokens, since one replica may get a few large prompts while another gets many small ones.
    fair = sum(outcome.prompt_tokens) / 8 * (150 - 70) / 150
    assert 0.8 < outcome.prompt_tokens[-1] / fair < 1.5


def test_a_slow_replica_gets_less():
    slow = replace(HARDWARE, prefill_tokens_per_second=2500)
    replicas = [slow, *[HARDWARE] * 7]
    outcome = run("no-sharing", replicas=replicas)
    assert outcome.prompt_tokens[0] < 0.5 * min(outcome.prompt_tokens[1:])
    assert (
        outcome.mean_first_token
        < run("no-sharing", replicas=replicas, policy=PowerOfTwo).mean_first_token
    )


@functools.cache
def at_the_peak(**setting):
    trace = [(at, row) for at, row in make_trace("office", seed=7, replicas=4) if at < 100]
    return Simulation(Setting(replicas=[HARDWARE] * 4, **setting)).run(prepare(trace, 1.2))


# With the faster engines, whole answers take as long either way: 0.94 to 1.06 times, by the seed.
@pytest.mark.parametrize(("speed", "whole_answers"), [(1, 0.9), (5, 1.1)])
def test_at_the_peak_waiting_here_beats_waiting_in_the_engines(speed, whole_answers):
    held, pushed = at_the_peak(speed=speed), at_the_peak(speed=speed, policy=AtOnce)
    assert held.mean_first_token < 0.7 * pushed.mean_first_token
    assert sum(held.duration) < whole_answers * sum(pushed.duration) and not held.refused


def test_at_the_peak_many_gateways_schedule_as_one():
    one, many = at_the_peak(gateways=1), at_the_peak(gateways=8)
    assert many.mean_first_token < 1.1 * one.mean_first_token
