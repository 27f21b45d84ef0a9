"""Who shares the cluster, and on what terms. The file says it, and the table carries it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

Priority = Literal["high", "normal", "low"]
RANK: dict[str, int] = {"high": -1, "normal": 0, "low": 1}  # lower goes first, as in vLLM

_Limit = Annotated[int, Meta(ge=1, le=10**15)]


class TenantLimits(Struct, frozen=True, omit_defaults=True):
    """Each is for the whole cluster."""

    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    tokens_per_day: _Limit | None = None
    concurrent_requests: _Limit | None = None


class Tenant(Struct, frozen=True):
    name: str
    keys: tuple[str, ...]  # each as `secrets.key_hash` gives it
    models: tuple[str, ...] | None = None  # None: all
    priority: Priority = "normal"
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    limits: TenantLimits | None = None
    private_cache: bool = True
    admin: bool = False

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
    listed = [replace(tenant, keys=()) for tenant in before if tenant.name == DEFAULT_TENANT.name]
    return (*after, *listed) or (DEFAULT_TENANT,)
