"""Host names and addresses, as `gateway.allowed_hosts` and `gateway.media_hosts` judge them."""

import ipaddress
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    if not is_address(host):
        return host == "localhost"
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_inner(text: str) -> bool:
    """Whether an address is not one of the public internet. An engine's guard has the same rule."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if not (inside := address.ipv4_mapped or address.sixtofour or translated):
            return not address.is_global or address.packed[0] >> 5 != 1
        address = inside
    return not address.is_global or address.is_multicast


def is_listed(host: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(host.lower().rstrip("."), pattern.lower()) for pattern in patterns)


def is_private_way(url: str) -> bool:
    """Whether nobody on the network can change what comes from there."""
    parts = urlsplit(url)
    is_here = parts.scheme == "http" and is_loopback(parts.hostname or "")
    return bool(parts.hostname) and (parts.scheme == "https" or is_here)
