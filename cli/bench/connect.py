"""What a command needs to send many requests to a gateway: a key, and descriptors."""

import os
import resource

from ...gateway.tenants.keys import KEYS_VARIABLE
from ...routing.protocol.secrets import split_secrets
from ..failure import BadUsage


def headers() -> dict[str, str]:
    found = {"Content-Type": "application/json"}
    if keys := split_secrets(os.environ.get(KEYS_VARIABLE, "")):
        if not keys[0].isprintable():
            raise BadUsage(f"{KEYS_VARIABLE}: its first key is not plain text. Paste it again.")
        found["Authorization"] = f"Bearer {keys[0]}"
    return found


def allow_many_connections() -> int:
    """Raises the limit on descriptors, and returns how many connections fit into it."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return max(1, most - 64)
