"""The least that each tenant is known to have spent, at all gateways."""

import datetime
from collections.abc import Iterable

from msgspec import Struct

from ...routing.rate_limit import month_of
from .usage import Usage


class Spending(Struct):
    day: int = 0  # Since 1970, in UTC.
    tokens: dict[str, int] = {}  # In that day.
    costs: dict[str, int] = {}  # In its month.

    def turn_to(self, day: int) -> None:
        if day > self.day:
            self.costs = self.costs if month_of(day) == month_of(self.day) else {}
            self.day, self.tokens = day, {}

    def add(self, rows: Iterable[Usage]) -> None:
        for one in rows:
            self.tokens[one.tenant] = self.tokens.get(one.tenant, 0) + one.tokens
            if one.cost:
                self.costs[one.tenant] = self.costs.get(one.tenant, 0) + one.cost

    def raise_to(self, other: "Spending") -> None:
        """Both may hold the same requests, so they cannot be added."""
        self.turn_to(other.day)
        for own, theirs, is_current in (
            (self.tokens, other.tokens, other.day == self.day),
            (self.costs, other.costs, month_of(other.day) == month_of(self.day)),
        ):
            for tenant, amount in theirs.items() if is_current else ():
                own[tenant] = max(own.get(tenant, 0), amount)


def day_name(number: int) -> str:
    return str(datetime.date(1970, 1, 1) + datetime.timedelta(number))
