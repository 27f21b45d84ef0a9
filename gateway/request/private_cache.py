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


def _salt(secret: bytes, owner: str | None, sent: object) -> str:
    return _OURS + hmac.digest(secret, json.dumps([owner, sent]).encode(), "sha256")[:16].hex()


_usual = functools.lru_cache(2**14)(_salt)  # for requests with no salt of their own


def check_private(route: Route, model: Model) -> None:
    """A route that takes no salt is private only at a model that caches no prefixes."""
    if route.takes_salt:
        return
    readings = [replica.reading for replica in model.serving]
    is_unknown = model.is_expected and not readings
    if is_unknown or any(one.cache_tokens and one.caches_prefixes for one in readings):
        raise not_supported(
            f"With `private_cache`, {route.path} is",
            "vLLM takes no cache salt there, and this model may cache prefixes. Use another "
            "route, or set `enable_prefix_caching: false` for the model.",
        )
