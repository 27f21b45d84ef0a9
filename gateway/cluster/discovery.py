"""The table of `warmgate proxy`: made from URLs whose names are resolved again and again."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace
from yarl import URL

from ...routing.protocol.hosts import is_address
from ...routing.protocol.table import ReplicaEntry, Table

RESOLVE_SECONDS = 2.0

log = logging.getLogger(__name__)


def parse_url(text: str) -> URL:
    """Takes what people paste: with or without a scheme, or with an SDK's /v1 at the end."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.host and url.port and " " not in text
    except ValueError:
        valid = False
    if "@" in text or "?" in text:
        raise ValueError(
            "a URL must not hold a password or a query. Put keys in WARMGATE_UPSTREAM_KEYS."
        )
    if not valid:
        raise ValueError(f"{text!r} is not a URL like http://host:8000")
    return url.with_path(url.path.rstrip("/").removesuffix("/v1"))


def is_this_machine_alone(peers: Sequence[URL]) -> bool:
    """Any other name than its own may come to stand for more machines."""
    hosts = {url.host or "" for url in peers}
    if len(hosts) != 1:
        return not hosts
    if not is_address(host := hosts.pop()):
        return host in ("localhost", socket.gethostname().lower())
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, 0), family=family).close()
    except OSError:
        return False
    return True


async def resolve_name(name: str) -> Sequence[tuple[Any, ...]]:
    return await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)


class Discovery:
    def __init__(
        self,
        settings: Table,
        upstreams: Sequence[URL],
        keys: Sequence[str],
        peers: Sequence[URL],
        max_requests: int,
        cache_ports: Sequence[int] = (),
    ) -> None:
        """`keys` and `cache_ports`: one for each upstream. A key is empty where it takes none."""
        self._cache_ports = dict(zip(upstreams, cache_ports, strict=False))
        self.settings = settings
        self._published: Table | None = None
        self._upstreams = upstreams
        self._peers = peers
        self._max_requests = max_requests
        self._keys = {url: key for url, key in zip(upstreams, keys, strict=False) if key}
        self._origins: dict[str, URL] = {}  # a replica's URL -> the upstream it came from
        self._addresses: dict[str, list[str]] = {}
        self._failing: set[str] = set()

    def key_for(self, entry: ReplicaEntry) -> str | None:
        return self._keys.get(self._origins[entry.url])

    def publish(self, apply: Callable[[Table], None]) -> None:
        if (table := self._table()) != self._published:
            self._published = table
            apply(table)

    async def follow(self, apply: Callable[[Table], None]) -> None:
        hosts = {url.host or "" for url in (*self._upstreams, *self._peers)}
        names = [host for host in hosts if not is_address(host)]

        async def keep_resolved(name: str) -> None:
            while True:
                await self._resolve(name)
                self.publish(apply)
                await asyncio.sleep(RESOLVE_SECONDS)

        first = [asyncio.create_task(self._resolve(name)) for name in names]
        if first:  # peers should find the table whole, but one slow name must not hold the rest
            await asyncio.wait(first, timeout=1)
        self.publish(apply)
        await asyncio.gather(*map(keep_resolved, names))

    async def _resolve(self, name: str) -> None:
        """A name that fails keeps its last addresses: the health checks judge those."""
        try:
            found = await resolve_name(name)
        except (OSError, UnicodeError) as error:
            if name not in self._failing:
                log.warning("The name %s does not resolve: %s", name, error)
            self._failing.add(name)
            return
        self._failing.discard(name)
        # A machine with addresses of both families is still one replica.
        ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
        self._addresses[name] = sorted({str(entry[4][0]) for entry in ipv4 or found})

    def _expand(self, url: URL) -> list[str]:
        host = url.host or ""
        addresses = [host] if is_address(host) else self._addresses.get(host, [])
        return [str(url.with_host(address)).rstrip("/") for address in addresses]

    def _table(self) -> Table:
        self._origins = {found: url for url in self._upstreams for found in self._expand(url)}
        replicas = [
            ReplicaEntry(
                url.partition("://")[2],
                url,
                self._max_requests,
                origin.host,
                cache_port=self._cache_ports.get(origin, 0),
            )
            for url, origin in self._origins.items()
        ]
        peers = [
            found
            for url in self._peers
            # A certificate is for the name, so a peer behind TLS is dialled by it.
            for found in (self._expand(url) if url.scheme == "http" else [str(url).rstrip("/")])
        ]
        return replace(self.settings, replicas=tuple(replicas), peers=tuple(peers))
