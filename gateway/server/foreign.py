"""Keeps web pages away from a gateway without keys.

A page can make its visitor's browser send a request to any address, with the page's Origin. It can
also point its own name at that address, and the request then has the page's Host.
"""

import functools
import socket

from aiohttp import web

from ...routing.protocol.hosts import is_address, is_listed
from ...routing.protocol.table import GatewaySettings
from ..errors import Refusal

_OWN_NAMES = ("", "localhost", "*.localhost", socket.gethostname())


def check_not_foreign(http: web.BaseRequest, settings: GatewaySettings) -> None:
    headers = http.headers
    host, origin = headers.get("Host", ""), headers.get("Origin")
    name = name_in(host)
    # Programs use names without a dot, such as a container's, and no website can have one.
    is_local = "." not in name and not (origin or "Mozilla" in headers.get("User-Agent", ""))
    if not (is_local or _is_own_name(name, settings.allowed_hosts)):
        message = (
            f"A gateway without keys does not answer under the name {name!r}, which a web "
            "page could have chosen. List it in gateway.allowed_hosts, or give the gateway keys."
        )
        raise Refusal(403, "host_not_allowed", message)
    if origin is None:
        # An image or a script in a page has no Origin. A link that a person follows is let through.
        is_foreign = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        is_foreign = is_foreign and headers.get("Sec-Fetch-Dest") != "document"
    else:
        is_foreign = origin.partition("://")[2] != host and origin not in settings.cors_origins
    if is_foreign and "*" not in settings.cors_origins:
        raise Refusal(403, "origin_not_allowed", "This origin is not in gateway.cors_origins.")


def name_in(host: str) -> str:
    """A Host header without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name[:255]


@functools.lru_cache(256)
def _is_own_name(name: str, allowed: tuple[str, ...]) -> bool:
    return is_address(name) or is_listed(name, (*_OWN_NAMES, *allowed))
