"""Tells by a client's key which tenant it is, where the gateway has any keys."""

import base64
import contextlib

from aiohttp import web

from ...routing.protocol.secrets import bearer
from ...routing.protocol.tenants import DEFAULT_TENANT, Tenant
from ..errors import Refusal, unavailable
from ..server.keys import Keys, is_loopback

_VIA_A_PROXY = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


def authenticate(keys: Keys, http: web.BaseRequest, challenge: str = "Bearer") -> Tenant:
    if not keys.required:
        return DEFAULT_TENANT
    headers = http.headers
    if (key := bearer(headers.get("Authorization", ""))) and (tenant := keys.tenant_of(key)):
        return tenant
    if (other := headers.get("x-api-key", "")) and (tenant := keys.tenant_of(other)):
        return tenant
    offered = key, other
    if any(offered) and keys.tenants is None:  # no SDK tries again after a 401
        message = "The gateway has not heard from its controller yet, and so cannot check this key."
        raise unavailable("not_ready", message)
    problem = "The API key is wrong" if any(offered) else "An API key is needed"
    message = f"{problem}. Send it as `Authorization: Bearer KEY`."
    raise Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": challenge})


def authenticate_browser(keys: Keys, http: web.BaseRequest) -> Tenant:
    """A browser cannot send a bearer token, so it is asked for the key as a password."""
    scheme, _, encoded = http.headers.get("Authorization", "").partition(" ")
    with contextlib.suppress(ValueError):
        password = base64.b64decode(encoded).decode().partition(":")[2]
        if scheme.lower() == "basic" and password and (tenant := keys.tenant_of(password)):
            return tenant
    return authenticate(keys, http, 'Basic realm="Any name, and an API key"')


def check_admin(tenant: Tenant) -> None:
    if not tenant.admin:
        message = "This route shows all tenants' work, so it needs a key with `admin: true`."
        raise Refusal(403, "admin_required", message)


def check_scraper(keys: Keys, http: web.BaseRequest) -> None:
    """With tenants, the gateway's metrics are for an admin, and for this machine itself."""
    is_local = is_loopback(http.remote or "") and not any(h in http.headers for h in _VIA_A_PROXY)
    if keys.tenants and (any(_offered(http)) or not is_local):
        check_admin(authenticate(keys, http))


def _offered(http: web.BaseRequest) -> tuple[str, str]:
    return bearer(http.headers.get("Authorization", "")), http.headers.get("x-api-key", "")
