"""The scheduler's rules, one at a time, with no engine and a clock that the test moves."""

from math import inf

import pytest

from tests.support.pools import SECOND, Pool
from warmgate.routing.balance.policies import RoundRobin
from warmgate.routing.balance.prefix_policy import PREFIX
from warmgate.routing.protocol.peer_messages import (
    BATCH_SECONDS,
    next_batch_due,
)
from warmgate.routing.schedule.ticket import Cause, Reason, Ticket


def test_an_engine_gets_the_next_prompt_just_before_it_runs_dry_and_the_cheapest_first():
    pool = Pool().measure()
    _, large, small = pool.ask(5 * SECOND), pool.ask(2 * SECOND), pool.ask(SECOND)
    pool.wait(4.8)
    assert not small.lease and small.cause is Cause.PREFILL
    pool.wait(0.2)
    assert small.lease and not large.lease


def test_waiting_makes_up_for_size():
    pool = Pool(queue_seconds=600).measure()
    running, large = pool.ask(SECOND // 2), pool.ask(SECOND)
    while not large.lease:
        small = pool.ask(SECOND // 2)
        pool.wait(0.5)
        pool.first_token(running)
        pool.end(running)
        running = small
    assert 14 < pool.now < 17


@pytest.mark.parametrize("case", ["unmeasured", "no metrics", "unstreamed", "policy", "others"])
def test_nothing_is_held_back_on_a_guess(case):
    pool = Pool(cache=0 if case == "no metrics" else 10**7)
    if case != "unmeasured":
        pool.measure()
    pool.replicas[0].unowned = 9 * (case == "others")
    policy = RoundRobin() if case == "policy" else PREFIX
    assert all(pool.ask(SECOND, "", case != "unstreamed", policy).lease for _ in range(20))


def test_an_address_with_several_engines_is_given_work_for_each():
    pool = Pool(engines=4).measure()
    assert sum(bool(pool.ask(SECOND).lease) for _ in range(20)) == 7


def test_one_pause_does_not_make_an_engine_seem_slow():
    pool = Pool().measure()
    for seconds in [1] * 10 + [300]:
        ticket = pool.ask(SECOND)
        pool.wait(seconds)
        pool.first_token(ticket)
    assert pool.replicas[0].prefill.speed > SECOND / 2


@pytest.mark.parametrize("replicas", [2, 30])
@pytest.mark.parametrize(("others_work", "stays"), [(1, True), (0, False)])
def test_a_request_waits_for_its_warm_replica_unless_another_idles(replicas, others_work, stays):
    pool, history = Pool(replicas).measure(), "h" * SECOND
    first = pool.ask(10, history)
    pool.wait(1)
    pool.first_token(first)
    warm = first.lease.replica
    for replica in pool.replicas[:] * others_work:
        lease = pool.router.begin(pool.prompt(10), True, replica, 0, pool.now)
        pool.router.first_token(lease, pool.now)
    pool.router.begin(pool.prompt(3 * SECOND), True, warm, 0, pool.now)
    turn = pool.ask(100, history)
    assert turn.cause is (Cause.WARM_REPLICA if stays else None)
    pool.wait(3)
    assert (turn.lease.replica is warm) == stays


def test_a_wait_for_room_at_the_warm_replica_ends():
    pool, history = Pool(2, max_requests=1).measure(), "h" * SECOND
    first = pool.ask(10, history)
    pool.wait(1)
    pool.first_token(first)
    turn = pool.ask(100, history)
    assert not turn.lease
    pool.wait(2)
    assert turn.lease.replica is not first.lease.replica


def test_a_turn_moves_up_when_the_one_before_it_is_sent():
    pool, history = Pool(queue_seconds=600).measure(), "h" * 2 * SECOND
    running, first, second = pool.ask(SECOND), pool.ask(10, history), pool.ask(SECOND, history)
    pool.wait(1)
    pool.first_token(running)
    other = pool.ask(2 * SECOND)
    pool.wait(2)
    assert first.lease and second.lease and not other.lease


def test_one_that_fits_nowhere_holds_up_no_other_and_gets_its_turn():
    pool = Pool(cache=100_000, queue_seconds=10)
    running, huge = pool.ask(20_000), pool.ask(99_990)
    assert huge.cause is Cause.ROOM
    while not huge.lease:  # the replica is never empty while they may pass
        tiny = pool.ask(100)
        assert bool(tiny.lease) == (pool.now < 10)
        pool.end(running)
        running = tiny
        pool.wait(1)
    assert not pool.refused


@pytest.mark.parametrize("limit", [{"queue_seconds": 1}, {"queue_requests": 0}])
def test_no_limit_refuses_what_an_engine_has_room_for(limit):
    pool = Pool(**limit).measure()
    tickets = [pool.ask(5 * SECOND) for _ in range(10)]
    pool.wait(1.01)
    assert all(ticket.lease for ticket in tickets)


def test_one_that_was_put_last_is_not_refused_for_it():
    pool = Pool(max_requests=1, queue_seconds=10)
    running, large = pool.ask(10), pool.ask(SECOND)
    pool.wait(1)
    small = pool.ask(10)
    pool.wait(5)
    pool.end(running)
    pool.wait(3.5)
    later = pool.ask(10)
    pool.wait(2.5)
    assert small.lease and not large.lease and not pool.refused
    pool.end(small)
    assert large.lease and not later.lease


def test_the_largest_of_those_that_are_too_late_are_shed_at_once():
    pool = Pool(max_requests=1, queue_seconds=10)
    running = pool.ask(10)
    pool.wait(1)
    pool.end(running)
    tickets = [pool.ask(SECOND // 4) for _ in range(30)]
    pool.wait(0.5)
    assert pool.refused.keys() == set(tickets[-len(pool.refused) :]) and 15 < len(pool.refused) < 20
    tickets = [pool.ask(SECOND // 4) for _ in range(3)]
    small = pool.ask(10)
    assert small not in pool.refused
    refused = pool.refused[tickets[-1]]
    assert refused.refused is Reason.QUEUE_SECONDS and 5 < refused.retry_after < 10


def test_a_retry_goes_first_and_a_full_queue_takes_it():
    pool = Pool(max_requests=1, queue_requests=1)
    running, small, retry = pool.ask(10), pool.ask(10), pool.ask(SECOND, is_retry=True)
    assert pool.refused[pool.ask(10)].refused is Reason.QUEUE_REQUESTS
    pool.end(running)
    assert retry.lease and not small.lease and len(pool.refused) == 1


def test_a_model_that_starts_is_waited_for_up_to_its_own_limit():
    pool = Pool(queue_seconds=10, start_seconds=100)
    replicas, pool.replicas, pool.is_starting = pool.replicas, [], True
    early = pool.ask(10)
    pool.wait(50)
    late = pool.ask(10)
    pool.wait(51)
    assert pool.refused[early].refused is Reason.START_SECONDS and late.cause is Cause.START
    pool.replicas = replicas
    pool.scheduler.review()
    pool.wait(0)
    assert late.lease and pool.scheduler.due == inf


def test_a_policy_of_ones_own_is_asked_once_and_sees_only_replicas_with_room():
    class Last:
        def choose(self, request, candidates):
            asked.append([candidate.id for candidate in candidates])
            return candidates[-1]

    pool, asked = Pool(2, max_requests=1).measure(), []
    first, _, third = (pool.ask(SECOND, policy=Last()) for _ in range(3))
    pool.end(first)
    assert third.lease and asked == [["0", "1"], ["0"], ["1"]]


def test_a_replica_is_left_to_a_peers_cheaper_request_whatever_its_clock_says():
    ours, theirs = Pool().measure(), Pool().measure()
    theirs.now += 10**5
    running, large = ours.ask(SECOND), ours.ask(SECOND)
    theirs.ask(SECOND), theirs.ask(SECOND // 2)
    ours.hear(theirs)
    ours.first_token(running)
    assert not large.lease
    ours.scheduler.drop_peer("peer", ours.now)
    ours.wait(0)
    assert large.lease


@pytest.mark.parametrize(("size", "goes"), [(SECOND, False), (200, True)])
def test_only_a_prompt_that_leaves_the_replica_free_may_get_there_before_a_peers_cheaper(
    size, goes
):
    ours, theirs = Pool().measure(), Pool().measure()
    running, later = ours.ask(SECOND), ours.ask(size)
    theirs.ask(SECOND), theirs.ask(20)
    ours.hear(theirs)
    ours.wait(1)
    ours.first_token(running)
    assert bool(later.lease) == goes
    theirs.wait(1)
    ours.hear(theirs)
    ours.wait(0)
    assert later.lease


def two_gateways_before_a_free_replica(sizes, streamed=True):
    """Each has a request that waits for replica 0, and has heard of the other's. Then replica 1
    runs dry, and each takes it that the other's request will stay where it is."""
    pools = [Pool(2).measure() for _ in sizes]
    for pool in pools:
        pool.router.begin(pool.prompt(9 * SECOND), True, pool.replicas[0], 0, pool.now)
    running = [p.router.begin(p.prompt(20 * SECOND), True, p.replicas[1], 0, p.now) for p in pools]
    tickets = [pool.ask(size, "", streamed) for pool, size in zip(pools, sizes, strict=True)]
    for pool, other in zip(pools, reversed(pools), strict=True):
        told = other.scheduler.queues["m"].tell(other.now)
        told.first[0].stay = inf
        pool.scheduler.hear("peer", told, pool.now)
    for pool, lease in zip(pools, running, strict=True):
        pool.router.release(lease, 0, pool.now)
        pool.wait(0)
    return pools, tickets


def test_two_long_prompts_at_two_gateways_do_not_take_the_same_replica():
    pools, (cheaper, dearer) = two_gateways_before_a_free_replica([SECOND, 2 * SECOND])
    for pool, other in zip(pools, reversed(pools), strict=True):
        pool.wait(BATCH_SECONDS)
        pool.hear(other)
    for pool in pools:
        pool.wait(BATCH_SECONDS)
    assert cheaper.lease.replica.id == "1" and not dearer.lease


@pytest.mark.parametrize(("size", "streamed"), [(200, True), (SECOND, False)])
def test_a_request_that_leaves_a_replica_free_takes_it_without_notice(size, streamed):
    _, tickets = two_gateways_before_a_free_replica([size, size], streamed)
    assert all(ticket.lease for ticket in tickets)


def test_sparse_news_goes_at_once_and_a_flood_in_batches():
    def sent_at(moments):
        due, sent = 0.0, []
        for now in moments:
            if now >= due:
                due = next_batch_due(due, now)
                sent.append(now)
        return sent

    sparse = [second + n / 1000 for second in range(1, 9) for n in range(3)]
    assert sent_at(sparse) == sparse
    flood = sent_at(1 + n / 10_000 for n in range(10_000))
    assert len(flood) == pytest.approx(1 / BATCH_SECONDS, rel=0.05)


def test_peers_hear_only_of_the_queues_that_have_changed():
    pool = Pool(max_requests=1)
    running, _ = pool.ask(10), pool.ask(10)
    for name in "abc":
        pool.scheduler.cancel(
            pool.scheduler.enqueue(Ticket(name, pool.prompt(9), True, PREFIX, 0), 0)
        )
    assert [state.queue for state in pool.scheduler.news(0)] == list("mabc")
    pool.end(running)
    [state] = pool.scheduler.news(0)
    assert (state.queue, state.first) == ("m", []) and not pool.scheduler.news(0)


def test_places_left_to_a_peer_stay_left_after_one_of_ours_is_sent():
    ours, theirs = Pool(max_requests=3), Pool(max_requests=1)
    theirs.ask(10), theirs.ask(10)
    ours.hear(theirs, at=1)
    tickets = [Ticket("m", ours.prompt(10), True, PREFIX, 0) for _ in range(3)]
    for ticket in tickets:
        ours.scheduler.enqueue(ticket, 0)
    assert [one.ticket for one in ours.scheduler.serve(0)] == tickets[:2]


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("liked", [0, 1])
def test_a_surcharge_steers_a_request(waits, liked):
    pool = Pool(2).measure()
    for _ in range(2 * waits):
        pool.ask(SECOND)
    ticket = pool.ask(10, surcharge=lambda one: 0 if one is pool.replicas[liked] else 5000)
    assert bool(ticket.cause) == waits
    pool.wait(1)
    assert ticket.lease.replica is pool.replicas[liked]
