"""The health and retry machines, under any order of events."""

import itertools
import random

from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from warmgate.routing import health, outliers
from warmgate.routing.health import (
    Action,
    Failed,
    Health,
    Observed,
    Passed,
    PeerSawStall,
    SaidFull,
    State,
    Verdict,
)
from warmgate.routing.outcome import (
    FAULTS,
    MAX_FAILURES,
    Budget,
    Called,
    Death,
    End,
    EngineError,
    Fallback,
    History,
    Other,
    Refused,
    Sent,
    Spare,
    Step,
    blame,
    outcome,
)
from warmgate.routing.outliers import Reputation

SECONDS = st.floats(0, 60)
EVENT = st.one_of(
    st.builds(Passed, st.booleans()),
    st.builds(SaidFull, st.integers(0, 9)),
    st.builds(PeerSawStall),
    st.builds(Failed, st.just("is ill"), st.booleans(), st.booleans()),
    st.builds(Observed, st.booleans(), st.booleans(), st.floats(0, 500), SECONDS, st.booleans()),
)
EVENTS = st.lists(st.tuples(SECONDS, EVENT), max_size=30)


def run(events, state=None, now=0.0):
    state = state or Health(now, now)
    for pause, event in events:
        before, now = state, now + pause
        state, action = health.step(before, event, now)
        yield before, event, state, action, now


def after(events):
    *_, (_, _, state, _, now) = run([(0, PeerSawStall()), *events])
    return state, now


def verdict(state, now, has_flowed=False, moves=0, is_sure=True):
    return health.judge(state, now, has_flowed=has_flowed, moves=moves, is_sure=is_sure)


@given(EVENTS)
def test_each_change_of_health_has_its_cause(events):
    for before, event, state, action, now in run(events):
        assert bool(state.problem) == (state.state is not State.UP)
        if before.state in (State.NEW, State.DOWN) and state.state not in (State.NEW, State.DOWN):
            assert isinstance(event, Passed)
        if isinstance(event, Failed) and event.is_sure:
            assert state.state is State.DOWN
        if action is Action.FORGET_CACHE:
            assert event.is_gone
        if action is Action.TELL_PEERS:  # never of what a peer has told us
            assert state.state is State.STALLED and event.waited >= health.STALL_SECONDS
        if state.state is State.UP:
            assert verdict(state, now) is Verdict.STAY


@given(EVENTS)
def test_whatever_came_before_a_check_and_progress_bring_it_back(events):
    state, _ = after([*events, (0, Passed()), (0, Observed(True, True, 100))])
    assert state.state is State.UP


@given(EVENTS, st.booleans(), st.booleans(), st.integers(0, MAX_FAILURES))
def test_no_request_hangs_at_a_frozen_engine(events, has_answered, has_flowed, moves):
    frozen = [(60, Observed(has_answered, False, 60 * n, 0, True)) for n in range(1, 200)]
    assert verdict(*after([*events, *frozen]), has_flowed, moves) is Verdict.GIVE_UP


@given(st.lists(st.tuples(SECONDS, st.booleans(), st.floats(0, 500))))
def test_an_engine_that_makes_progress_stays_in_rotation_however_slow_its_checks(observations):
    events = [(0, Passed())]
    for pause, has_answered, waited in observations:
        events += [
            (pause, Failed("is slow", is_sure=False)),
            (0, Observed(has_answered, True, waited)),
        ]
    assert all(state.state is State.UP for _, _, state, _, _ in run(events))


SITUATION = st.builds(Called)


@given(st.lists(SITUATION, min_size=1, max_size=8), st.floats(0, 10))
def test_every_request_ends_and_no_client_gets_anything_twice(situations, left):
    history, budget = History(), Budget(left)
    for count, facts in enumerate(itertools.cycle(situations)):
        facts = replace(facts, is_overdue=facts.is_overdue or count > 50)
        step, history, budget, *_ = astuple(outcome(facts, history, budget))
        assert step is not Step.RETRY or facts.sent is Sent.NOTHING
        assert step is not Step.RESUME or facts.sent is Sent.RESUMABLE
        assert (step is Step.FINISH) == (facts.end is End.ANSWERED or facts.sent is Sent.ALL_TEXT)
        assert budget.left >= 0 and history.failures <= MAX_FAILURES and count < 100
        if step in (Step.FINISH, Step.FAIL):
            break


@given(SITUATION)
def test_one_death_never_costs_a_request_that_can_go_on(facts):
    assume(facts.sent is not Sent.UNRESUMABLE and facts.end not in (End.REFUSED, End.FULL))
    assert outcome(replace(facts, has_died=True), History(), Budget(0)).step is not Step.FAIL


@given(st.lists(st.floats(0, 0.1), max_size=300), st.sampled_from(FAULTS))
def test_in_an_outage_retries_stay_within_the_budget(gaps, end):
    budget, now, retries = Budget(), 0.0, 0
    facts = Called(end, Sent.NOTHING, False, Other.FAILING, True, False)
    for requests, gap in enumerate(gaps, 1):
        now, history, step = now + gap, History(), Step.RETRY
        while step is Step.RETRY:
            step, history, budget, *_ = astuple(
                outcome(facts, history, budget.refilled(requests, now))
            )
            retries += step is Step.RETRY
    assert retries <= 10 + len(gaps) / 10 + now / 2 + 1e-6


def test_a_model_is_left_for_the_first_spare_that_can_do_better():
    spares = [Spare(False, False), Spare(True, is_no_longer=True), Spare(True, False)]

    def after(error):
        event = Called(error.end(False), Sent.NOTHING, False, Other.NONE, False, True, error=error)
        return outcome(event, History(), Budget(), spares).fallback

    assert after(EngineError(400, is_too_long=True)) == (2, Fallback.TOO_LONG)
    assert after(EngineError(503, says_full=True)) == (1, Fallback.OVERLOADED)
    assert after(EngineError(500)) == (1, Fallback.FAILED) and not after(EngineError(400))
    assert outcome(Refused(503), History(), Budget(), spares).fallback == (1, Fallback.UNAVAILABLE)
    assert outcome(Refused(422), History(), Budget(), spares).step is Step.FAIL


def ejections(rates, seed, requests=2000):
    """Which replicas are ejected, when each fails its share of requests."""
    pick, fleet = random.Random(seed), [Reputation() for _ in rates]
    for _ in range(requests):
        serving = [n for n, one in enumerate(fleet) if not one.ejected]
        n = pick.choice(serving)
        if pick.random() < rates[n]:
            fleet[n] = outliers.faulted(fleet[n], [fleet[o] for o in serving if o != n], 0)
        else:
            fleet[n] = outliers.answered(fleet[n])
    return [bool(one.ejected) for one in fleet]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6), st.integers())
def test_never_are_all_ejected_nor_one_without_faults(rates, seed):
    ejected = ejections(rates, seed, 300)
    assert not all(ejected) and all(rate for rate, out in zip(rates, ejected, strict=True) if out)


def test_outliers_are_found_by_comparison():
    for seed in range(10):
        assert ejections([0.33, 1, 0, 0], seed) == [True, True, False, False]
        assert not any(ejections([0.002] * 4, seed))
    assert sum(sum(ejections([0.3] * 4, seed)) for seed in range(10)) <= 10


def test_ejections_grow_to_a_limit_and_a_lasting_recovery_starts_anew():
    own, now, lengths = outliers.ejected(Reputation(), "fails", 0), 0.0, []
    for turn in range(6):
        lengths.append(own.until - now)
        now = own.until
        assert own.is_due_for_trial(now) and own.outlier_seconds(now) == now
        own = outliers.tried(own, turn % 2 == 0, now)  # and then it fails its first request
        own = own if own.ejected else outliers.faulted(own, [Reputation(9)], now)
    assert lengths == [10, 20, 30, 40, 40, 40]
    own = outliers.tried(own, True, now)
    for _ in range(20):
        own = outliers.answered(own)
    assert not own.outlier_seconds(now) and not outliers.faulted(own, [Reputation(9)], now).ejected


@given(EVENTS)
def test_a_limit_that_is_not_renewed_is_lifted(events):
    state, _ = after([*events, *[(4, Observed(True, False, 0))] * 12])
    assert state.limit > 2000


@given(st.builds(Death, seconds=SECONDS))
def test_a_death_among_several_suspects_blames_none(death):
    if death.was_suspect and not (death.was_only_suspect or death.was_alone):
        assert not blame(death)
    if death.had_output and not death.was_alone:
        assert not blame(death)
