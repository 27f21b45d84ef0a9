"""Holds tenants to their limits, and keeps the peers told of what each has used here.

News goes out in rounds. Until a round has passed, the peers may not have heard it, and may be
letting in as many requests as we are. So a burst gets only this gateway's part of what is left at
once, and the rest of it pauses for a round. That is a fixed time: no answer is waited for.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Protocol

from msgspec import Struct

from ...routing.protocol.peer_messages import Spent
from ...routing.protocol.prices import UNITS, Rates
from ...routing.protocol.tenants import Tenant, TenantLimits
from ...routing.rate_limit import Account, Denial, month_of
from ..store.spending import Spending
from .rate_limits import rate_limit_headers, refusal_for

ROUND_SECONDS = 0.01
_COUNTS_PER_REQUEST = 10
_MOST_PAUSES = 5
_TURNS_TO_HEAR = 2  # one reads the socket, and one its message
_BYTES_PER_TOKEN = 4
_WARNED_SHARE = 0.8


class Peers(Protocol):
    @property
    def links(self) -> Sized: ...
    def send(self, messages: Sequence[Spent]) -> None: ...


class Permit(Struct, frozen=True, gc=False):
    account: Account
    estimate: int  # the tokens that it has been charged so far
    reserved: int  # Of the day's tokens, for its prompt and its answer.
    reserved_cost: float
    headers: bytes


def counting_account(tenant: str) -> str:
    """Routes that compute nothing have a limit apart, since agents count tokens all the time."""
    return f"{tenant} (counting tokens)"


def _accounts_of(tenant: Tenant) -> Iterator[tuple[str, TenantLimits]]:
    if limits := tenant.limits:
        yield tenant.name, limits
        if limits.requests_per_minute:
            counts = _COUNTS_PER_REQUEST * limits.requests_per_minute
            yield counting_account(tenant.name), TenantLimits(requests_per_minute=counts)


class Quotas:
    def __init__(self, peers: Peers, spending: Spending) -> None:
        self._spending = spending  # It outlives this gateway, but lags behind it.
        self._accounts: dict[str, Account] = {}
        self._peers, self._links = peers, peers.links
        self._untold: dict[str, Spent] = {}
        self._in_transit: dict[str, Spent] = {}
        self._telling: asyncio.Task[None] | None = None

    def set_tenants(self, tenants: Iterable[Tenant]) -> None:
        # One with running requests stays, so that they still count if its limits come back.
        accounts = {name: one for name, one in self._accounts.items() if one.running}
        for name, limits in (pair for tenant in tenants for pair in _accounts_of(tenant)):
            accounts[name] = account = self._accounts.get(name) or Account(name, limits)
            account.advance(time.monotonic(), time.time())
            account.set_limits(limits)
        self._accounts = accounts

    def budgets(self) -> dict[str, float]:
        """By tenant, the part of its budget that it has used this month."""
        limits = ((one, one.limits.cost_per_month) for one in self._accounts.values())
        return {one.tenant: self._up_to_date(one).cost / limit for one, limit in limits if limit}

    @property
    def warnings(self) -> list[str]:
        return [
            f"The tenant {name} has used {'all' if used >= 1 else '80%'} of its `cost_per_month`."
            for name, used in self.budgets().items()
            if used >= _WARNED_SHARE
        ]

    def _up_to_date(self, account: Account) -> Account:
        account.advance(time.monotonic(), time.time())
        known, tenant = self._spending, account.tenant
        if (today := known.tokens.get(tenant, 0)) > account.today and known.day == account.day:
            account.today = today
        if known.costs and month_of(known.day) == month_of(account.day):
            account.cost = max(account.cost, known.costs.get(tenant, 0) / UNITS)
        return account

    async def let_in(
        self, tenant: str, prompt_bytes: int, most_reply: float, rates: Rates | None = None
    ) -> Permit | None:
        """None if it has no limits. `most_reply` is in tokens."""
        if not (account := self._accounts.get(tenant)):
            return None
        estimate, pauses = prompt_bytes // _BYTES_PER_TOKEN + 1, 0
        reply = int(min(most_reply, account.usual_reply))
        cost = rates.cost(estimate, 0, reply) / UNITS if rates else 0.0
        while True:
            denial = self._up_to_date(account).denial(estimate)
            may_pause = (denial or self._links) and pauses < _MOST_PAUSES
            if not (may_pause and self._is_unsure(account, denial, estimate, reply, cost)):
                break
            pauses += 1
            await asyncio.sleep(ROUND_SECONDS)
        if denial:
            raise refusal_for(denial, account)
        account.running += 1
        account.reserved += estimate + reply
        account.reserved_cost += cost
        account.spend(1, estimate, 0)
        if self._links:
            self._tell_soon(account, 1, estimate, 0, 0)
        return Permit(account, estimate, estimate + reply, cost, rate_limit_headers(account))

    def settle(self, permit: Permit, prompt: int, reply: int, cost: int = 0) -> None:
        """Its request has ended, and took so many tokens."""
        account, tokens = permit.account, prompt + reply
        account.advance(time.monotonic(), time.time())
        account.running -= 1
        account.reserved -= permit.reserved
        account.reserved_cost = (account.reserved_cost - permit.reserved_cost) * (
            account.running > 0
        )
        if reply:  # It follows longer answers at once, and shorter ones slowly.
            account.usual_reply = max(reply, (3 * account.usual_reply + reply) / 4)
        account.spend(0, tokens - permit.estimate, tokens, cost / UNITS)
        if self._links:
            self._tell_soon(account, 0, tokens - permit.estimate, tokens, cost / UNITS)

    def greeting(self) -> list[Spent]:
        """For a peer that is about to be linked."""
        self._send_untold()  # Or it would count that twice, being part of the totals.
        for account in self._accounts.values():
            account.advance(time.monotonic(), time.time())
        return [account.total() for account in self._accounts.values()]

    def forget(self, peer: str) -> None:
        for account in self._accounts.values():
            account.forget(peer)

    def hear(self, peer: str, spent: Spent, now: float) -> None:
        if account := self._accounts.get(spent.tenant):
            account.advance(now, time.time())
            account.hear(peer, spent)

    def _is_unsure(
        self, account: Account, denial: Denial | None, tokens: int, reply: int, cost: float
    ) -> bool:
        if denial:  # its last request may have ended at a peer a moment ago
            return not (denial.limit.endswith("_per_minute") or denial.is_final)
        # Would anything be left if every peer had let in as many as we have, unheard?
        news = self._untold.get(account.tenant), self._in_transit.get(account.tenant)
        unheard = sum(spent.requests for spent in news if spent)
        return unheard > 0 and unheard * len(self._links) >= account.room(tokens, reply, cost)

    def _tell_soon(
        self, account: Account, requests: int, tokens: int, today: int, cost: float
    ) -> None:
        if not (spent := self._untold.get(account.tenant)):
            spent = self._untold[account.tenant] = Spent(account.tenant, 0, 0, 0, account.day, 0)
        spent.requests += requests
        spent.tokens += tokens
        spent.today += today
        spent.cost, spent.reserved_cost = spent.cost + cost, account.reserved_cost
        spent.running, spent.reserved = account.running, account.reserved
        self._telling = self._telling or asyncio.create_task(self._tell())

    async def _tell(self) -> None:
        """One turn of a busy loop can outlast a round, so it also gets turns to write and read."""
        while self._untold:
            self._send_untold()
            await asyncio.sleep(0)
            await asyncio.sleep(ROUND_SECONDS)
            for _ in range(_TURNS_TO_HEAR):
                await asyncio.sleep(0)
        self._in_transit, self._telling = {}, None

    def _send_untold(self) -> None:
        if self._untold:
            self._peers.send(list(self._untold.values()))
            self._in_transit, self._untold = self._untold, {}
