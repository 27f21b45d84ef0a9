"""Priority and fair shares: single rules on one gateway, then whole workloads on two."""

from dataclasses import replace
from math import inf

import pytest

from bench.simulator import HARDWARE, Setting, Simulation
from bench.teams import Team, seconds_at, work
from tests.support.pools import SECOND, Pool
from warmgate.routing.balance.window import Window
from warmgate.routing.protocol.peer_messages import Reading
from warmgate.routing.schedule.fairness import IN_USE_SECONDS
from warmgate.routing.schedule.ticket import Priority, Reason

pytestmark = pytest.mark.slow

HIGH, LOW = {"priority": Priority.HIGH}, {"priority": Priority.LOW}


def test_without_tenants_or_priorities_nothing_is_counted():
    pool = Pool(max_requests=1)
    running, _ = pool.ask(10), pool.ask(10)
    pool.end(running)
    assert not running.lease.flow and not pool.scheduler.queues["m"].fairness


def test_a_higher_priority_goes_first_whatever_its_size_and_age():
    pool = Pool(max_requests=1)
    running, low = pool.ask(10), pool.ask(10, is_retry=True, **LOW)
    pool.wait(20)
    normal, high = pool.ask(SECOND), pool.ask(9 * SECOND, **HIGH)
    for first, *others in [high, normal, low], [normal, low], [low]:
        pool.end(running)
        assert first.lease and not any(one.lease for one in others)
        running = first


def test_a_peers_higher_priority_goes_before_ours():
    ours, theirs = Pool(max_requests=1), Pool(max_requests=1)
    running, waiting = ours.ask(10), ours.ask(10)
    theirs.ask(10), theirs.ask(SECOND, **HIGH)
    ours.hear(theirs)
    ours.end(running)
    assert not waiting.lease


def test_room_is_kept_for_a_higher_priority_only_while_it_is_in_use():
    pool = Pool(2, max_requests=8, queue_seconds=3600)
    pool.end(pool.ask(10, **HIGH))
    lows = [pool.ask(10, **LOW) for _ in range(16)]
    assert sum(bool(one.lease) for one in lows) == 15
    high = pool.ask(10, **HIGH)
    assert high.lease
    pool.end(high)
    assert not lows[-1].lease
    pool.wait(2 * IN_USE_SECONDS)
    assert lows[-1].lease


def test_cache_is_kept_for_a_higher_priority():
    pool = Pool(cache=100_000)
    pool.end(pool.ask(10, **HIGH))
    assert pool.ask(90_000, **LOW).lease and not pool.ask(9000, **LOW).lease
    assert pool.ask(9000, **HIGH).lease


def test_only_prefill_of_its_own_priority_or_above_holds_a_request_back():
    pool = Pool().measure()
    assert pool.ask(9 * SECOND, **LOW).lease and pool.ask(SECOND, **HIGH).lease
    assert not pool.ask(SECOND, **HIGH).lease


def test_an_overdue_batch_is_not_pushed_in_front_of_others():
    pool = Pool(queue_seconds=1).measure()
    pool.ask(9 * SECOND, **HIGH)
    low = pool.ask(SECOND, **LOW)
    pool.wait(2)
    assert pool.refused[low].refused is Reason.QUEUE_SECONDS


def test_a_full_queue_drops_its_lowest_and_then_its_greediest():
    pool = Pool(max_requests=1, queue_requests=4)
    pool.ask(10, tenant="greedy")
    low = pool.ask(10, tenant="batch", **LOW)
    greedy = [pool.ask(10, tenant="greedy") for _ in range(3)]
    pool.ask(10, tenant="quiet"), pool.ask(10, tenant="other")
    greedier = pool.ask(10, tenant="greedy")
    assert list(pool.refused) == [low, greedy[-1], greedier]


def turns(pool, running, tickets, count):
    """The next to be served by a pool with one place."""
    served = []
    for _ in range(count):
        pool.wait(0.1)
        pool.end(running)
        [running] = [one for one in tickets if one.lease and one not in served]
        served.append(running)
    return served


def test_a_quiet_tenant_does_not_wait_behind_an_old_queue():
    pool = Pool(max_requests=1)
    running, *greedy = [pool.ask(100, tenant="greedy") for _ in range(200)]
    running = turns(pool, running, greedy, 100)[-1]
    quiet = pool.ask(100, tenant="quiet")
    assert quiet in turns(pool, running, [*greedy[100:], quiet], 3)


def test_tenants_with_one_request_each_keep_their_order():
    pool, tickets = Pool(max_requests=1), []
    running = pool.ask(100, tenant="first")
    for number in range(20):
        tickets.append(pool.ask(100, tenant=str(number)))
        pool.wait(0.5)
    assert turns(pool, running, tickets, 20) == tickets


def run(*teams, seconds=20, **setting):
    replicas = [replace(HARDWARE, report_every=16)] * 2
    setting = Setting(**{"gateways": 2, "replicas": replicas, "max_requests": 8} | setting)
    return Simulation(setting).run_teams(teams, seconds)


HEAVY = Team("heavy", 20, 100, 60, weight=2, gateways=1)
LIGHT = Team("light", 100, 100, 60)
LONG = {"prompt_tokens": 2000, "reply_tokens": 8}


@pytest.mark.parametrize(
    ("heavy", "light", "setting"),
    [
        pytest.param({}, {}, {}, id="alike"),
        pytest.param({"weight": 2000}, {"weight": 1000}, {}, id="large weights"),
        pytest.param({}, {"prompt_tokens": 700}, {}, id="longer prompts"),
        pytest.param({}, {"prompt_tokens": 10, "reply_tokens": 150}, {}, id="longer replies"),
        pytest.param({"starts_at": 7}, {}, {}, id="a pause earns nothing"),
        pytest.param({}, {}, {"restart_at": 5}, id="a gateway restarts"),
        pytest.param(LONG, LONG, {"max_requests": 256}, id="prefill is the limit"),
    ],
)
def test_tenants_share_the_work_by_weight(heavy, light, setting):
    answers = run(replace(HEAVY, **heavy), replace(LIGHT, **light), seconds=30, **setting)
    assert 1.7 < work(answers, "heavy", 9, 30) / work(answers, "light", 9, 30) < 2.3
    assert all(one.tokens for one in answers)


def test_whole_answers_are_shared_by_weight_where_no_replica_is_full():
    heavy = replace(HEAVY, clients=40)  # or nearly all of its requests would be at the engines
    teams = [replace(team, streamed=False, **LONG) for team in (heavy, LIGHT)]
    answers = run(*teams, seconds=60, max_requests=256)
    heavy, light = (work(answers, team.name, 20, 60) for team in teams)
    alone = work(run(teams[1], seconds=60, max_requests=256), "light", 20, 60)
    assert 1.7 < heavy / light < 2.3 and heavy + light > 0.95 * alone


def test_what_one_leaves_unused_goes_to_the_others():
    answers = run(replace(HEAVY, clients=1, weight=100), LIGHT)
    both = work(answers, "heavy", 2, 20) + work(answers, "light", 2, 20)
    assert both > 0.95 * work(run(LIGHT), "light", 2, 20)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_high_tenant_is_quick_beside_a_batch_that_keeps_its_rate(streamed):
    batch = Team("batch", 400, 100, 60, "low", streamed=streamed)
    answers = run(batch, Team("chat", 1, 20, 4, "high", pause=0.2, starts_at=15), seconds=30)
    assert all(one.tokens for one in answers) and seconds_at(95, answers, "chat") < 0.2
    assert work(answers, "batch", 16, 30) > 0.85 * work(answers, "batch", 1, 15)


def test_the_window_closes_on_an_engines_queue_and_opens_without_one():
    window = Window()
    window.update(Reading(running=16, waiting=100), 116, 0, 0)
    assert window.limit == 18
    for now in range(2, 12, 2):
        assert window.limit < inf
        window.update(Reading(running=18), 18, 0, now)
    assert window.limit == inf


def test_a_queue_that_an_engine_clears_in_a_moment_does_not_close_the_window():
    window = Window()
    window.update(Reading(), 0, 0, 0)
    window.update(Reading(running=100, waiting=100), 200, 4000, 2)
    assert window.limit == inf


def test_room_is_kept_within_an_engines_own_limit():
    pool = Pool()
    for now in 0, 2, 4:
        pool.replicas[0].window.update(Reading(running=16, waiting=1), 17, 0, now)
    pool.end(pool.ask(10, **HIGH))
    assert sum(bool(pool.ask(10, **LOW).lease) for _ in range(20)) == 15


def test_a_request_without_a_tenant_holds_back_no_higher_priority():
    pool = Pool().measure()
    assert pool.ask(9 * SECOND).lease and pool.ask(1, **LOW) and pool.ask(SECOND, **HIGH).lease


def test_among_many_waiting_tenants_the_leads_are_not_summed_up_for_each_request(monkeypatch):
    pool, looked_at = Pool(max_requests=1, queue_seconds=600), []
    running, *waiting = [pool.ask(100, tenant=str(number)) for number in range(500)]
    set_waiting = (fairness := pool.scheduler.queues["m"].fairness).set_waiting
    monkeypatch.setattr(
        fairness, "set_waiting", lambda f, now: looked_at.append(len(f)) or set_waiting(f, now)
    )
    assert turns(pool, running, waiting, 100) == waiting[:100]
    assert sum(looked_at) < 100 * 64
