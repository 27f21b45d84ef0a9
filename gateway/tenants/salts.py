"""Keeps a tenant's prefixes to itself, by a `cache_salt` that no other client can send."""

import functools
import hmac
import json

from ...routing.protocol.tenants import Tenant

# Every salt that we make starts so, and a client's salt that does is never passed on as it is.
# So tenants stay apart even where the secret is known, or where there is none.
_OURS = "warmgate-"


def salt_in_place_of(sent: object, tenant: Tenant, secret: bytes) -> str | None:
    """None if the client's may pass. Else it goes into ours, and still keeps its users apart."""
    if not (tenant.private_cache or (isinstance(sent, str) and sent.startswith(_OURS))):
        return None
    owner = tenant.name if tenant.private_cache else None
    return (_usual if sent is None else _salt)(secret, owner, sent)


def salt_of(tenant: Tenant, secret: bytes) -> str:
    return _usual(secret, tenant.name if tenant.private_cache else None, None)


def _salt(secret: bytes, owner: str | None, sent: object) -> str:
    return _OURS + hmac.digest(secret, json.dumps([owner, sent]).encode(), "sha256")[:16].hex()


_usual = functools.lru_cache(2**14)(_salt)  # for requests with no salt of their own
