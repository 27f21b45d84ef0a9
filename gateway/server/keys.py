"""Who may come in: clients by their keys, other processes of the cluster by its token."""

import ipaddress
import json
import logging
import re
from collections.abc import AsyncIterable, Callable, Mapping
from pathlib import Path

from aiohttp import web

from ...routing.protocol.secrets import (
    CLUSTER_TOKEN_VARIABLE,
    SecretSet,
    bearer,
    cluster_tokens,
    key_hash,
    split_secrets,
)
from ...routing.protocol.tenants import DEFAULT_TENANT, Tenant
from ..errors import Refusal

KEYS_VARIABLE = "WARMGATE_API_KEYS"
KEYS_FILE_VARIABLE = "WARMGATE_API_KEYS_FILE"
_ODD = re.compile(r"[\s;\"'\u2018-\u201e]")
_CHALLENGE = {"WWW-Authenticate": "Bearer"}

# Gives a file's content, or why it cannot be read, each time that it has changed and settled.
Poller = Callable[[Path | None], AsyncIterable[bytes | str]]

log = logging.getLogger(__name__)


class KeysError(ValueError):
    pass


def _keys_in(data: bytes) -> list[str]:
    return split_secrets(data.decode(json.detect_encoding(data), "replace"))


def _client_keys(*keys: str) -> SecretSet:
    if odd := sum(bool(_ODD.search(key)) for key in keys):
        log.warning(
            "%d of the API keys hold a space, a semicolon or quotes, which clients must then send "
            "too. Separate keys with commas or lines, and start a note with #.",
            odd,
        )
    return SecretSet(keys)


class Keys:
    def __init__(
        self,
        environment: Mapping[str, str],
        poller: Poller,
        tenants: tuple[Tenant, ...] | None = (),
        tenants_only: bool = False,
    ) -> None:
        self.cluster_tokens = cluster_tokens(environment.get(CLUSTER_TOKEN_VARIABLE, ""))
        self.salt_secret = f"salts:{self.cluster_tokens[:1]}".encode()
        self._cluster = SecretSet(self.cluster_tokens)
        self._fixed = split_secrets(environment.get(KEYS_VARIABLE, ""))
        self._file = Path(name) if (name := environment.get(KEYS_FILE_VARIABLE)) else None
        self._changes = poller(self._file)
        try:
            from_file = _keys_in(self._file.read_bytes()) if self._file else []
        except OSError as error:
            raise KeysError(
                f"{KEYS_FILE_VARIABLE} names {self._file}, which cannot be read: {error.strerror}."
            ) from None
        if self._file and not from_file and not self._fixed:
            raise KeysError(f"{self._file} holds no key. Write one key on each line.")
        if "#" in environment.get(KEYS_VARIABLE, "") and not self._fixed and not self._file:
            raise KeysError(f"{KEYS_VARIABLE} holds only a comment. A key cannot start with #.")
        if set(self.cluster_tokens) & {*self._fixed, *from_file}:
            raise KeysError(
                f"A client's key is also in {CLUSTER_TOKEN_VARIABLE}, so that client could reach "
                "the engines and the controller. Give the cluster a token of its own."
            )
        self.required = self._always_required = bool(self._fixed or self._file or tenants_only)
        self._clients = _client_keys(*self._fixed, *from_file)
        self.tenants: tuple[Tenant, ...] | None = None  # None: the controller has yet to say
        self._by_hash: dict[str, Tenant] = {}
        self._default = DEFAULT_TENANT
        # Spares a known key its digest. Python compares texts only where their salted hashes match.
        self._accepted: dict[str, Tenant] = {}
        if tenants is not None:
            self.set_tenants(tenants)

    def set_tenants(self, tenants: tuple[Tenant, ...]) -> None:
        self.tenants, self.required = tenants, self._always_required or bool(tenants)
        self._accepted.clear()
        self._by_hash = {key: tenant for tenant in tenants for key in tenant.keys}
        self._default = next((t for t in tenants if t.name == DEFAULT_TENANT.name), DEFAULT_TENANT)
        for token in self.cluster_tokens:
            if owner := self._by_hash.pop(key_hash(token), None):
                log.warning("The tenant %r has the cluster's token, which is no key", owner.name)

    def tenant_of(self, key: str) -> Tenant | None:
        """A key that is both in the file and in the environment has moved to its tenant."""
        if tenant := self._accepted.get(key):
            return tenant
        tenant = self._by_hash.get(key_hash(key)) if self._by_hash else None
        if tenant := tenant or (self._default if self._clients.accepts(key) else None):
            self._accepted[key] = tenant
        return tenant

    def check_exposure(self, host: str, no_auth: bool) -> None:
        if no_auth or is_loopback(host):
            return
        self._always_required = True  # so it stays shut if the file loses its tenants
        if not self.required:
            tenants = "pass --tenants-only" if self.tenants is None else "list `tenants` in a file"
            raise KeysError(
                f"Listening on {host or 'every address'} without keys would let in anyone who can "
                f"reach this machine. Set {KEYS_VARIABLE} or {KEYS_FILE_VARIABLE}, "
                f"{tenants}, or pass --no-auth."
            )

    def check_cluster(self, request: web.BaseRequest) -> None:
        if not self._cluster.accepts(bearer(request.headers.get("Authorization", ""))):
            message = f"This route needs the token in {CLUSTER_TOKEN_VARIABLE}."
            raise Refusal(401, "invalid_cluster_token", message, headers=_CHALLENGE)

    def cluster_headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.cluster_tokens[0]}"} if self.cluster_tokens else {}

    async def follow_file(self) -> None:
        async for content in self._changes:
            if isinstance(content, str):
                log.warning("%s: %s. Its last keys stay valid.", self._file, content)
                continue
            keys = set(_keys_in(content))
            if keys & set(self.cluster_tokens):
                log.warning("%s holds the cluster's token, which is no client's key", self._file)
            keys -= set(self.cluster_tokens)
            self._clients = _client_keys(*self._fixed, *keys)
            self._accepted.clear()
            log.info("%s holds %d keys", self._file, len(keys))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
