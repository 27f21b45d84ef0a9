"""HTTP clients for vLLM's media that connect to public addresses and to listed hosts only.

Each hop of a redirect is checked, and so is the very address that is connected to, since a name
can resolve to another one the second time.
"""

import asyncio
import contextlib
import http.cookiejar
import ipaddress
import socket
import urllib.request
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import requests

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_inner(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if not (inside := address.ipv4_mapped or address.sixtofour or translated):
            return not address.is_global or address.packed[0] >> 5 != 1
        address = inside
    return not address.is_global or address.is_multicast


class Rule:
    def __init__(self, listed: Sequence[str], refusal: type[Exception]) -> None:
        self._listed, self._refusal = listed, refusal

    def check(self, host: str, addresses: Iterable[str]) -> None:
        is_listed = any(fnmatchcase(host.lower().rstrip("."), one) for one in self._listed)
        if not is_listed and any(map(is_inner, addresses)):
            raise self._refusal(
                "The media's URL leads to an inner address. Send it as a data: URL, or have the "
                "host listed in gateway.media_hosts."
            )

    def look_up(self, host: str) -> list[str]:
        """A name that does not resolve here is left to an HTTP proxy, if there is one."""
        addresses = []
        with contextlib.suppress(OSError):
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            addresses = [str(entry[4][0]) for entry in found]
        self.check(host, addresses)
        return addresses


def async_client(rule: Rule) -> aiohttp.ClientSession:
    proxies = {urlsplit(url).hostname for url in urllib.request.getproxies().values()}

    class Resolver(aiohttp.ThreadedResolver):
        async def resolve(self, host: str, *others: Any, **options: Any) -> Any:
            found = await super().resolve(host, *others, **options)
            if host not in proxies:
                rule.check(host, (entry["host"] for entry in found))
            return found

    async def check_hop(request: aiohttp.ClientRequest, send: Any) -> Any:
        await asyncio.to_thread(rule.look_up, request.url.raw_host or "")
        return await send(request)

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=Resolver()),
        middlewares=[check_hop],
        cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies are not for the next.
        trust_env=True,
    )


class _Pinned(requests.adapters.HTTPAdapter):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self._rule = rule

    def get_connection_with_tls_context(
        self, request: Any, verify: Any, proxies: Any = None, cert: Any = None
    ) -> Any:
        where: Any
        tls: Any
        where, tls = self.build_connection_pool_key_attributes(request, verify, cert)
        addresses = self._rule.look_up(name := where["host"])
        if requests.utils.select_proxy(request.url, proxies):
            return super().get_connection_with_tls_context(request, verify, proxies, cert)
        if not addresses:
            raise requests.ConnectionError("The media's host does not resolve.")
        tls = {**tls, "server_hostname": name} if where["scheme"] == "https" else {}
        return self.poolmanager.connection_from_host(
            addresses[0], where["port"], where["scheme"], tls
        )

    def add_headers(self, request: Any, **options: Any) -> None:
        request.headers["Host"] = urlsplit(request.url).netloc.rpartition("@")[2]


def sync_client(rule: Rule) -> requests.Session:
    session = requests.Session()
    session.cookies.set_policy(http.cookiejar.DefaultCookiePolicy(allowed_domains=()))
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Pinned(rule))
    return session


async def install(listed: Sequence[str]) -> None:
    """Raises unless vLLM's own fetches are then seen to be refused."""
    from vllm.connections import global_http_connection as connection
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MediaConnector

    rule = Rule(listed, VLLMValidationError)
    for_tasks, for_threads = async_client(rule), sync_client(rule)

    async def get_async_client() -> aiohttp.ClientSession:
        return for_tasks

    connection.get_async_client, connection.get_sync_client = get_async_client, lambda: for_threads
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, connector = f"http://127.0.0.1:{closed.getsockname()[1]}/a.png", MediaConnector()
        trials = connector.fetch_image_async(url), asyncio.to_thread(connector.fetch_image, url)
        for outcome in await asyncio.gather(*trials, return_exceptions=True):
            if "media_hosts" not in str(outcome):
                raise RuntimeError(f"a fetch from loopback was not refused: {outcome!r}")
