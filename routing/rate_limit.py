"""How much of its limits a tenant has used, as far as one gateway knows.

A minute's limit is a token bucket: it holds one minute's worth, and refills evenly. Every gateway
keeps the whole bucket, and takes from it what it lets in and what its peers say that they have.
"""

import functools
import math
from datetime import date, timedelta
from typing import Literal, NamedTuple

from .protocol.peer_messages import Spent
from .protocol.tenants import TenantLimits

DAY_SECONDS = 86400
_ASSUMED_REPLY_TOKENS = 256.0
_BUSY_SECONDS = 1.0  # nobody knows when a running request will end

LimitName = Literal[
    "requests_per_minute",
    "tokens_per_minute",
    "tokens_per_day",
    "concurrent_requests",
    "cost_per_month",
]


class Denial(NamedTuple):
    limit: LimitName
    seconds: float  # until it would be let in
    is_final: bool = False  # Nothing but the end of the day or the month will change it.


@functools.lru_cache(8)
def month_of(day: int) -> tuple[int, int]:
    found = date(1970, 1, 1) + timedelta(day)
    return found.year, found.month


class Account:
    """Call `advance` before anything else, whenever time has passed."""

    def __init__(self, tenant: str, limits: TenantLimits) -> None:
        self.tenant = tenant
        self.set_limits(limits)
        # What is missing from each bucket, which stays true when a limit is changed.
        self.requests = self.tokens = 0.0
        self.day = self.today = 0  # the UTC day's number, and its tokens
        self.running = self.reserved = 0  # Here: requests, and the tokens that they may take.
        self.usual_reply = _ASSUMED_REPLY_TOKENS
        self.cost = self.reserved_cost = 0.0  # In the month, and of its requests here.
        self._at_peers: dict[str, Spent] = {}
        self._cost_at_peers = 0.0
        self._running_at_peers = self._reserved_at_peers = 0
        self._now = self._date = self._day_ends = 0.0

    def set_limits(self, limits: TenantLimits) -> None:
        self.limits = limits
        # A second's refill. A bucket that has no limit is always full.
        self._requests_rate = (limits.requests_per_minute or math.inf) / 60
        self._tokens_rate = (limits.tokens_per_minute or math.inf) / 60

    def advance(self, now: float, date: float) -> None:
        """`now` is a steady clock, and `date` is seconds since 1970."""
        seconds, self._now, self._date = now - self._now, now, date
        self.requests = (
            left if (left := self.requests - seconds * self._requests_rate) > 0.0 else 0.0
        )
        self.tokens = left if (left := self.tokens - seconds * self._tokens_rate) > 0.0 else 0.0
        if date >= self._day_ends:
            day = int(date // DAY_SECONDS)
            self.cost *= month_of(day) == month_of(self.day)
            self.day, self.today = day, 0
            self._day_ends = (self.day + 1.0) * DAY_SECONDS

    @property
    def seconds_left_today(self) -> float:
        return self._day_ends - self._date

    @property
    def seconds_left_this_month(self) -> float:
        days = next(n for n in range(32) if month_of(self.day + n + 1) != month_of(self.day))
        return self.seconds_left_today + days * DAY_SECONDS

    def denial(self, tokens: int) -> Denial | None:
        """For a request with so many tokens of prompt. Of two limits, it names the longer wait."""
        limits, found = self.limits, None
        if limits.cost_per_month and self.cost >= limits.cost_per_month:
            return Denial("cost_per_month", self.seconds_left_this_month, is_final=True)
        if limits.tokens_per_day and self.today >= limits.tokens_per_day:
            return Denial("tokens_per_day", self.seconds_left_today, is_final=True)
        if (limit := limits.requests_per_minute) and (over := self.requests + 1 - limit) > 0:
            found = Denial("requests_per_minute", 60 * over / limit)
        # A prompt larger than the bucket waits for a full one, or it could never be sent.
        if (limit := limits.tokens_per_minute) and (
            over := self.tokens + (tokens - limit if tokens < limit else 0)
        ) > 0:
            seconds = 60 * over / limit
            if not found or seconds > found.seconds:
                found = Denial("tokens_per_minute", seconds)
        if not found and limits.concurrent_requests and self._free_places() <= 0:
            return Denial("concurrent_requests", _BUSY_SECONDS)
        if not found and self._left_today() <= 0:  # Running requests may yet take less.
            return Denial("tokens_per_day", _BUSY_SECONDS)
        if not found and self._left_of_budget() <= 0:
            return Denial("cost_per_month", _BUSY_SECONDS)
        return found

    def room(self, tokens: int, reply: int = 0, cost: float = 0) -> float:
        """How many such requests could be let in now."""
        requests, per_minute = self.limits.requests_per_minute, self.limits.tokens_per_minute
        return min(
            requests - self.requests if requests else math.inf,
            (per_minute - self.tokens) / tokens if per_minute else math.inf,
            self._free_places(),
            self._left_today() / (tokens + reply),
            self._left_of_budget() / cost if cost else math.inf,
        )

    def _left_of_budget(self) -> float:
        limit = self.limits.cost_per_month or math.inf
        return limit - self.cost - self.reserved_cost - self._cost_at_peers

    def _left_today(self) -> float:
        limit = self.limits.tokens_per_day or math.inf
        return limit - self.today - self.reserved - self._reserved_at_peers

    def _free_places(self) -> float:
        limit = self.limits.concurrent_requests or math.inf
        return limit - self.running - self._running_at_peers

    def spend(self, requests: float, tokens: float, today: int, cost: float = 0) -> None:
        """`tokens` is below 0 where a prompt was smaller than its estimate."""
        self.requests += requests
        self.tokens = total if (total := self.tokens + tokens) > 0.0 else 0.0
        self.today += today
        self.cost += cost

    def total(self) -> Spent:
        """For a peer that has just linked. It may know some of this, or all."""
        return Spent(
            self.tenant,
            self.requests,
            self.tokens,
            self.today,
            self.day,
            self.running,
            self.reserved,
            True,
            self.cost,
            self.reserved_cost,
        )

    def hear(self, peer: str, spent: Spent) -> None:
        today = spent.today if spent.day == self.day else 0
        cost = spent.cost if spent.cost and month_of(spent.day) == month_of(self.day) else 0
        if spent.is_total:
            self.requests = max(self.requests, spent.requests)
            self.tokens = max(self.tokens, spent.tokens)
            self.today, self.cost = max(self.today, today), max(self.cost, cost)
        else:
            self.spend(spent.requests, spent.tokens, today, cost)
        self.forget(peer)
        self._at_peers[peer] = spent
        self._count_running(spent, 1)

    def forget(self, peer: str) -> None:
        """Its running requests."""
        if spent := self._at_peers.pop(peer, None):
            self._count_running(spent, -1)

    def _count_running(self, spent: Spent, sign: int) -> None:
        self._running_at_peers += sign * spent.running
        self._reserved_at_peers += sign * spent.reserved
        self._cost_at_peers += sign * spent.reserved_cost
