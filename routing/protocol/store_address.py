"""The file's `store`. It may hold a password, so no message here quotes any of it."""

import re
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

NO_STORE = "none"
NEEDS_STORE = (
    "With `tenants` or `responses`, gateways on several machines need one `store`, or each would "
    "keep its own part of the usage and the responses. Write `store: redis://HOST:6379/0` for a "
    "Valkey or Redis that all of them reach, or `store: none` to keep nothing"
)
# The password ends at the last `@`, so a generated one works without being percent-encoded.
_URL = re.compile(
    r"(?i:redis|valkey)(?P<tls>s?)://(?:(?:(?P<user>[^:]*):)?(?P<password>.*)@)?"
    r"(?:(?P<host>[\w.-]+)|\[(?P<ipv6>[\da-fA-F:.]+)\])(?::(?P<port>\d{1,5}))?"
    r"(?:/(?P<database>\d{0,5})/?)?(?:\?(?P<query>[^@]*))?",
    re.ASCII,
)
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class StoreAddress(Struct, frozen=True):
    host: str
    port: int
    database: int
    user: str
    password: str
    uses_tls: bool
    tls_files: dict[str, str]

    def __repr__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"redis{'s' * self.uses_tls}://{host}:{self.port}/{self.database}"


def parse_store(url: str) -> StoreAddress:
    """Raises ValueError, with a message for the user."""
    found = _URL.fullmatch(url.strip())
    if not found or not 0 < (port := int(found["port"] or 6379)) < 65536:
        raise ValueError(
            "write redis://HOST:PORT/DATABASE for Valkey or Redis, with :PASSWORD@ before the host "
            "if it has one, and rediss:// for TLS. Leave it out for SQLite in the state folder, "
            "or write `none` to keep nothing."
        )
    files = dict(parse_qsl(found["query"] or "", keep_blank_values=True))
    if files.keys() - _TLS_FILES or (files and not found["tls"]):
        raise ValueError(
            f"only rediss:// takes options after `?`, and only {', '.join(_TLS_FILES)}. "
            "A password goes before the host, as :PASSWORD@."
        )
    return StoreAddress(
        found["host"] or found["ipv6"],
        port,
        int(found["database"] or 0),
        unquote(found["user"] or ""),
        unquote(found["password"] or ""),
        bool(found["tls"]),
        files,
    )
