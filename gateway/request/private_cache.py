"""Keeps a tenant's prefixes to itself, by a `cache_salt` that no other client can send."""

import functools
import hmac
import json
from collections.abc import Mapping
from typing import Any

from ...routing.protocol.tenants import Tenant
from ..cluster.model import Model
from ..errors import not_supported
from ..routes import Route

# Every salt that we make starts so, and a client's salt that does is never passed on as it is.
# So tenants stay apart even where the secret is known, or where there is none.
_OURS = "warmgate-"


def salt_changes(
    tenant: Tenant, route: Route, fields: Mapping[str, Any], secret: bytes
) -> dict[str, object]:
    """The client's own salt goes into ours, so that it still keeps that client's users apart."""
    sent = fields.get("cache_salt")
    is_like_ours = isinstance(sent, str) and sent.startswith(_OURS)
    if route.upload or not route.computes or not (tenant.private_cache or is_like_ours):
        return {}
    owner = tenant.name if tenant.private_cache else None
    return {"cache_salt": (_usual if sent is None else _salt)(secret, owner, sent)}


def salt_of(tenant: Tenant, secret: bytes) -> str:
    return _usual(secret, tenant.name if tenant.private_cache else None, None)


def _salt(secret: bytes, owner: str | None, sent: object) -> str:
    return _OURS + hmac.digest(secret, json.dumps([owner, sent]).encode(), "sha256")[:16].hex()


_usual = functools.lru_cache(2**14)(_salt)  # for requests with no salt of their own


def check_private(route: Route, model: Model) -> None:
    """Without our guard, a route that takes no salt is private only where nothing is cached."""
    if route.takes_salt or model.is_guarded:
        return
    replicas = [*model.serving, *model.last_resort, *model.finishing]
    if not replicas:
        raise model.unavailable()
    if any(replica.reading.caches_prefixes for replica in replicas):
        raise not_supported(
            f"For a tenant with a private cache, {route.path} is",
            "vLLM takes no cache salt there, and this model's metrics do not show that it caches "
            "no prefixes. Start its servers with --no-enable-prefix-caching, or give the tenant "
            "`private_cache: false`. Under `serve`, restart the model's replicas.",
        )
