"""Sends one request to the gateway, and turns whatever happens into a reply."""

import socket
import time
from typing import Any

import aiohttp
import msgspec

from ...gateway.upstream.pool import describe_failure
from ..bench.connect import headers
from .verdict import Reply, read_retry_after

# An answer comes whole, so nothing arrives while it waits and is generated.
_ANSWER = aiohttp.ClientTimeout(sock_connect=10, sock_read=3600)
_PROBE = aiohttp.ClientTimeout(total=10)


class Client:
    def __init__(self, base: str) -> None:
        self.base = base
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_watched_socket),
            headers=headers() | {"x-warmgate-priority": "low"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def post(self, path: str, body: bytes) -> Reply:
        return await self._ask("POST", path, aiohttp.BytesPayload(body), _ANSWER)

    async def probe(self) -> Reply:
        return await self._ask("GET", "/v1/models", None, _PROBE)

    async def _ask(
        self, method: str, path: str, body: aiohttp.Payload | None, timeout: aiohttp.ClientTimeout
    ) -> Reply:
        try:
            async with self._session.request(
                method, self.base + path, data=body, timeout=timeout, allow_redirects=False
            ) as reply:
                data = await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            is_untrusted = isinstance(error, aiohttp.ClientSSLError)
            return Reply(problem=describe_failure(error)[0], is_untrusted=is_untrusted)
        try:
            document, problem = msgspec.json.decode(data), ""
        except (ValueError, RecursionError):
            document, problem = None, f"answers {reply.status} without JSON"
        request_id = reply.headers.get("x-request-id", "").encode(errors="replace").decode()
        retry_after = read_retry_after(reply.headers.get("Retry-After", ""), time.time())
        return Reply(reply.status, document, problem, request_id, retry_after)


def _watched_socket(address: tuple[Any, ...]) -> socket.socket:
    """The kernel notices within a minute or two that the gateway's machine is gone."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    return made
