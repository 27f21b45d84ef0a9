"""Who shares the cluster, and on what terms. The file says it, and the table carries it."""

import calendar
import math
from collections.abc import Iterable, Iterator
from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

Priority = Literal["high", "normal", "low"]
RANK: dict[str, int] = {"high": -1, "normal": 0, "low": 1}  # lower goes first, as in vLLM

_Limit = Annotated[int, Meta(ge=1, le=10**15)]
_Text = Annotated[str, Meta(min_length=1)]
_WARNING_SECONDS = 14 * 86400


class TenantLimits(Struct, frozen=True, omit_defaults=True):
    """Each is for the whole cluster."""

    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    tokens_per_day: _Limit | None = None
    concurrent_requests: _Limit | None = None
    cost_per_month: Annotated[float, Meta(gt=0, le=10**15)] | None = None


class Key(Struct, frozen=True):
    hash: str  # As `secrets.key_hash` gives it.
    name: str = ""
    expires: date | None = None  # The last day on which it works, in UTC.

    @property
    def shown(self) -> str:
        return self.name or self.hash[:15]

    @property
    def until(self) -> float:
        return calendar.timegm(self.expires.timetuple()) + 86400 if self.expires else math.inf


class OidcSettings(Struct, frozen=True):
    issuer: _Text
    audience: _Text
    claim: _Text = "groups"


class Tenant(Struct, frozen=True):
    name: str
    keys: tuple[str | Key, ...] = ()  # A text is a hash alone.
    models: tuple[str, ...] | None = None  # None: all
    priority: Priority = "normal"
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    limits: TenantLimits | None = None
    private_cache: bool = True
    admin: bool = False
    groups: tuple[_Text, ...] = ()  # A token that has one of these is this tenant's.

    @property
    def full_keys(self) -> list[Key]:
        return [Key(key) if isinstance(key, str) else key for key in self.keys]

    def names(self, any_of: Iterable[str]) -> bool:
        return self.models is not None and any(name in self.models for name in any_of)

    def may_use(self, name: str) -> bool:
        return self.models is None or name in self.models


# The keys from the environment, and everyone where no key is needed.
DEFAULT_TENANT = Tenant("default", (), admin=True)


def carry_over(before: tuple[Tenant, ...], after: tuple[Tenant, ...]) -> tuple[Tenant, ...]:
    """`after`, where deleting a tenant opens nothing.

    Without the tenant `default`, the environment's keys would be an admin's again. Without any
    tenant, no key would be needed.
    """
    if not before or any(tenant.name == DEFAULT_TENANT.name for tenant in after):
        return after
    listed = [
        replace(tenant, keys=(), groups=())
        for tenant in before
        if tenant.name == DEFAULT_TENANT.name
    ]
    return (*after, *listed) or (DEFAULT_TENANT,)


def expiry_warnings(tenants: Iterable[Tenant], now: float) -> Iterator[str]:
    for tenant in tenants:
        for key in (one for one in tenant.keys if isinstance(one, Key)):
            what = f"The key {key.shown} of {tenant.name}"
            if now >= key.until:
                yield f"{what} expired on {key.expires}. Take it out of the file."
            elif now >= key.until - 86400 - _WARNING_SECONDS:
                yield f"{what} expires on {key.expires}. `warmgate key` makes its successor."
