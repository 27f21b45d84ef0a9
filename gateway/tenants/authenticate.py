"""Tells by a client's key which tenant it is, where the gateway has any keys."""

import base64
import contextlib

from aiohttp import HttpVersion11, web

from ...routing.protocol.hosts import is_loopback
from ...routing.protocol.secrets import bearer
from ...routing.protocol.tenants import Tenant
from ..errors import Refusal, unavailable, wrong_key
from ..server.foreign import name_in
from .caller import ANYONE, Caller
from .keys import Keys

BROWSER_CHALLENGE = 'Basic realm="Any name, and an API key"'
# Of a reverse proxy, or of a web page.
_FROM_ELSEWHERE = (
    *("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP"),
    *("Via", "Origin"),
)


async def authenticate(keys: Keys, http: web.BaseRequest, challenge: str = "Bearer") -> Caller:
    if not keys.required:
        return ANYONE
    if (key := bearer(http.headers.get("Authorization", ""))) and (caller := keys.caller_of(key)):
        return caller
    if (other := http.headers.get("x-api-key", "")) and (caller := keys.caller_of(other)):
        return caller
    if caller := await keys.sign_in.caller_of(key or other):
        return caller
    if (key or other) and keys.tenants is None:  # no SDK tries again after a 401
        message = "The gateway has not heard from its controller yet, and so cannot check this key."
        raise unavailable("not_ready", message)
    problem = "The API key is wrong" if key or other else "An API key is needed"
    raise wrong_key(f"{problem}. Send it as `Authorization: Bearer KEY`", challenge)


async def authenticate_browser(keys: Keys, http: web.BaseRequest) -> Caller:
    """A browser cannot send a bearer token, so it is asked for the key as a password."""
    scheme, _, encoded = http.headers.get("Authorization", "").partition(" ")
    with contextlib.suppress(ValueError, Refusal):
        password = base64.b64decode(encoded).decode().partition(":")[2]
        if scheme.lower() == "basic" and password and (caller := keys.caller_of(password)):
            return caller
    return await authenticate(keys, http, BROWSER_CHALLENGE)


def check_admin(tenant: Tenant) -> None:
    if not tenant.admin:
        message = "This route shows all tenants' work, so it needs a key with `admin: true`."
        raise Refusal(403, "admin_required", message)


async def check_scraper(keys: Keys, http: web.BaseRequest) -> None:
    """With keys, the gateway's metrics are for an admin, and for this machine itself."""
    if keys.required and (any(_offered(http)) or not _is_local(http)):
        check_admin((await authenticate(keys, http)).tenant)


def _is_local(http: web.BaseRequest) -> bool:
    """A reverse proxy on this machine shows in a header, in the Host, or by speaking HTTP/1.0."""
    ends = http.remote or "", name_in(http.headers.get("Host", ""))
    is_relayed = http.version < HttpVersion11 or any(h in http.headers for h in _FROM_ELSEWHERE)
    return all(map(is_loopback, ends)) and not is_relayed


def _offered(http: web.BaseRequest) -> tuple[str, str]:
    return bearer(http.headers.get("Authorization", "")), http.headers.get("x-api-key", "")
