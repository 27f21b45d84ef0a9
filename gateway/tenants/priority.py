"""A request's priority: its tenant's or a lower one, in the gateway and in the engine."""

from collections.abc import Mapping
from typing import Any, cast

from aiohttp import web

from ...routing.protocol.tenants import RANK, Priority, Tenant
from ..errors import Refusal

_HEADER = "x-warmgate-priority"
_LOWEST_AT_ENGINE = 2**31


def priority_of(tenant: Tenant, http: web.BaseRequest) -> Priority:
    if not (asked := http.headers.get(_HEADER, "").lower()):
        return tenant.priority
    if asked not in RANK:
        message = f"The header {_HEADER} takes `low` or `normal`. It can only lower a priority."
        raise Refusal(400, "invalid_priority", message)
    return cast(Priority, asked) if RANK[asked] > RANK[tenant.priority] else tenant.priority


def engine_priority(priority: Priority, fields: Mapping[str, Any]) -> int:
    """The lower number goes first. The body's own holds only where it is for a later turn."""
    own, sent = RANK[priority], fields.get("priority")
    return sent if type(sent) is int and own < sent < _LOWEST_AT_ENGINE else own
