"""Who has sent a request."""

import math

from msgspec import Struct

from ...routing.protocol.tenants import DEFAULT_TENANT, Tenant


class Caller(Struct, frozen=True):
    tenant: Tenant
    key: str = ""  # Its name, for the log and for usage.
    subject: str = ""  # Of a token.
    until: float = math.inf  # In seconds since 1970.


ANYONE = Caller(DEFAULT_TENANT)
