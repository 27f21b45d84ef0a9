"""A tenant's account, in virtual time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmgate.routing.protocol.peer_messages import Spent
from warmgate.routing.protocol.tenants import TenantLimits
from warmgate.routing.rate_limit import DAY_SECONDS, Account

NOON = 20_000.5 * DAY_SECONDS


def account(**limits):
    made = Account("a", TenantLimits(**limits))
    made.advance(0, NOON)
    return made


@given(st.integers(1, 50), st.lists(st.floats(0, 20), max_size=200))
def test_no_span_of_time_gets_more_than_a_full_bucket_and_its_refill(limit, gaps):
    one, now, let_in = account(requests_per_minute=limit), 0.0, []
    for gap in gaps:
        one.advance(now := now + gap**3 / 400, NOON)
        if not one.denial(1):
            one.spend(1, 1, 0)
            let_in.append(now)
    for position, since in enumerate(let_in):
        assert len(let_in) - position <= limit * (1 + (let_in[-1] - since) / 60) + 1e-6


@given(st.integers(0, 30), st.integers(0, 5000), st.integers(1, 5000))
def test_a_request_that_waits_as_long_as_it_is_told_gets_in_and_none_sooner(requests, spent, size):
    one = account(requests_per_minute=10, tokens_per_minute=1000)
    one.spend(requests, spent, 0)
    if denial := one.denial(size):
        one.advance(denial.seconds - 0.001, NOON)
        assert one.denial(size)
        one.advance(denial.seconds + 0.001, NOON)
    assert not one.denial(size)


def test_a_long_answer_is_paid_off_and_idle_time_saves_up_one_minute_at_most():
    one = account(tokens_per_minute=1000)
    one.advance(3600, NOON)
    one.spend(1, 3000, 3000)
    assert one.denial(100) == ("tokens_per_minute", pytest.approx(126), False)


def test_the_day_ends_at_midnight_and_a_clock_that_goes_back_does_not_start_another():
    one = account(tokens_per_day=100)
    one.spend(1, 0, 100)
    assert one.denial(1) == ("tokens_per_day", DAY_SECONDS / 2, True)
    one.advance(1, NOON - DAY_SECONDS)
    assert one.denial(1)
    one.advance(2, NOON + DAY_SECONDS / 2)
    one.hear("late", Spent("a", 0, 0, 100, one.day - 1, 0, is_total=True))
    assert not one.denial(1)


def test_a_total_is_not_added_to_what_is_known_already():
    one, two = (account(requests_per_minute=10, tokens_per_day=100) for _ in range(2))
    one.spend(3, 0, 30)
    two.hear("one", Spent("a", 2, 0, 20, one.day, 0))
    for _ in range(2):
        two.hear("one", one.total())
    assert (two.requests, two.today) == (3, 30)
