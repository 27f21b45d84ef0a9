"""Who may come in: clients by their keys, other processes of the cluster by its token."""

import contextlib
import logging
import math
import re
import time
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from pathlib import Path

from aiohttp import web

from ...routing.protocol.hosts import is_loopback
from ...routing.protocol.secrets import (
    CLUSTER_TOKEN_VARIABLE,
    SecretSet,
    bearer,
    key_hash,
    split_secrets,
)
from ...routing.protocol.tenants import DEFAULT_TENANT, Tenant, carry_over
from ..errors import Refusal, wrong_key
from .caller import Caller
from .key_file import read_keys
from .sign_in import SignIn
from .staleness import Staleness

KEYS_VARIABLE = "WARMGATE_API_KEYS"
KEYS_FILE_VARIABLE = "WARMGATE_API_KEYS_FILE"
_ODD = re.compile(r"[\s;\"'\u2018-\u201e]")
_CUT = "%s seems to end inside a key, which is left out. If it is whole, add a line break after it."
_TWO_HOMES = (
    f"A key of {KEYS_VARIABLE} or {KEYS_FILE_VARIABLE} is also listed under the tenant {{}}. Take "
    "it out of the environment or the key file, or revoking it here would make it an admin's key."
)
_CHALLENGE = {"WWW-Authenticate": "Bearer"}

# Gives a file's content, or why it cannot be read, each time that it has changed and settled.
Poller = Callable[[Path | None], AsyncIterable[bytes | str]]

log = logging.getLogger(__name__)


class KeysError(ValueError):
    pass


def check_apart(environment: Mapping[str, str], tenants: Iterable[Tenant]) -> None:
    """A key has one home. With two, taking it out of one would leave it the other's rights."""
    keys = split_secrets(environment.get(KEYS_VARIABLE, ""))
    if name := environment.get(KEYS_FILE_VARIABLE):
        with contextlib.suppress(OSError):
            keys += read_keys(Path(name).read_bytes(), ())[0]
    hashes = set(map(key_hash, keys))
    for tenant in tenants:
        if tenant.name != DEFAULT_TENANT.name and not hashes.isdisjoint(
            k.hash for k in tenant.full_keys
        ):
            raise KeysError(_TWO_HOMES.format(repr(tenant.name)))


def _hashes(*keys: str) -> set[str]:
    if odd := sum(bool(_ODD.search(key)) for key in keys):
        log.warning(
            "%d of the API keys hold a space, a semicolon or quotes, which clients must then send "
            "too. Separate keys with commas or lines, and start a note with #.",
            odd,
        )
    return set(map(key_hash, keys))


class Keys:
    def __init__(
        self,
        environment: Mapping[str, str],
        poller: Poller,
        tenants: tuple[Tenant, ...] | None = (),
        tenants_only: bool = False,
    ) -> None:
        self.cluster_tokens = split_secrets(environment.get(CLUSTER_TOKEN_VARIABLE, ""))
        self.salt_secret = f"salts:{self.cluster_tokens[:1]}".encode()
        self._cluster = SecretSet(self.cluster_tokens)
        self._fixed = split_secrets(environment.get(KEYS_VARIABLE, ""))
        self._file = Path(name) if (name := environment.get(KEYS_FILE_VARIABLE)) else None
        self._changes = poller(self._file)
        self.staleness, self.sign_in = Staleness(), SignIn()
        self._ever_in_file: set[str] = set()
        try:
            from_file = self._read(self._file.read_bytes()) if self._file else []
        except OSError as error:
            raise KeysError(
                f"{KEYS_FILE_VARIABLE} names {self._file}, which cannot be read: {error.strerror}."
            ) from None
        if self._file and not from_file and not self._fixed:
            raise KeysError(f"{self._file} holds no key. Write one key on each line.")
        if (
            environment.get(KEYS_VARIABLE, "").strip(", \t\r\n")
            and not self._fixed
            and not self._file
        ):
            raise KeysError(
                f"{KEYS_VARIABLE} holds only a comment. A key cannot start with # or ;."
            )
        if set(self.cluster_tokens) & {*self._fixed, *from_file}:
            raise KeysError(
                f"A client's key is also in {CLUSTER_TOKEN_VARIABLE}, so that client could reach "
                "the engines and the controller. Give the cluster a token of its own."
            )
        self.required = bool(self._fixed or self._file or tenants_only)  # It never turns false.
        self._clients = _hashes(*self._fixed, *from_file)
        self.tenants: tuple[Tenant, ...] | None = None  # None: the controller has yet to say
        self._by_hash: dict[str, Caller] = {}
        self._moved: dict[str, str] = {}  # by hash, the tenant to which a client's key has gone
        self._default = Caller(DEFAULT_TENANT)
        # Spares a known key its digest. Python compares texts only where their salted hashes match.
        self._accepted: dict[str, Caller] = {}
        if tenants is not None:
            self.set_tenants(tenants)

    def set_tenants(self, listed: tuple[Tenant, ...]) -> tuple[Tenant, ...]:
        """Returns those that are now in force."""
        tenants = carry_over(self.tenants or (), listed)
        if tenants == self.tenants:
            return self.tenants
        self.tenants, self.required = tenants, self.required or bool(tenants)
        self._by_hash = {
            key.hash: Caller(tenant, key.shown, until=key.until)
            for tenant in tenants
            for key in tenant.full_keys
        }
        default = next((t for t in tenants if t.name == DEFAULT_TENANT.name), DEFAULT_TENANT)
        self._default = Caller(default, "environment")
        for token in self.cluster_tokens:
            if owner := self._by_hash.pop(key_hash(token), None):
                log.warning(
                    "The tenant %r has the cluster's token, which is no key", owner.tenant.name
                )
        self._review()
        return tenants

    def _review(self) -> None:
        """`check_apart` cannot see a sidecar's keys, nor what is added to the key file later."""
        self._accepted.clear()
        owners = {key: self._by_hash.get(key, self._default) for key in self._clients}
        self._moved |= {
            key: one.tenant.name
            for key, one in owners.items()
            if one.tenant is not self._default.tenant
        }
        names = {self._moved[key] for key in self._clients & self._moved.keys()}
        self.staleness.note("two_homes", _TWO_HOMES.format(repr(min(names))) if names else "")

    def caller_of(self, key: str) -> Caller | None:
        caller = self._accepted.get(key) or self._look_up(key)
        if caller and caller.until < math.inf and time.time() >= caller.until:
            raise wrong_key(f"The key {caller.key} has expired. Ask for a new one")
        return caller

    def _look_up(self, key: str) -> Caller | None:
        digest = key_hash(key)
        is_clients = digest in self._clients
        if is_clients and digest in self._moved:
            raise wrong_key("This key is set up twice, and so is refused. The log has the remedy")
        if caller := self._by_hash.get(digest, self._default if is_clients else None):
            self._accepted[key] = caller
        return caller

    def check_exposure(self, host: str, no_auth: bool) -> None:
        if not (no_auth or is_loopback(host) or self.required):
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
            self.take_file(content)

    def take_file(self, content: bytes | str) -> None:
        """Its content, or why it cannot be read."""
        if isinstance(content, str):
            stay = "Its last keys stay valid. To revoke them all, leave an empty file."
            return self.staleness.note("key_file", f"{self._file}: {content}. {stay}")
        self.staleness.note("key_file", "")
        keys = set(self._read(content))
        if keys & set(self.cluster_tokens):
            log.warning("%s holds the cluster's token, which is no client's key", self._file)
        keys -= set(self.cluster_tokens)
        self._clients = _hashes(*self._fixed, *keys)
        self._review()
        log.info("%s holds %d keys", self._file, len(keys))

    def _read(self, content: bytes) -> list[str]:
        keys, is_cut = read_keys(content, self._ever_in_file)
        if is_cut:
            log.warning(_CUT, self._file)
        self._ever_in_file.update(keys)
        return keys
