"""The idle connections to one replica, and making new ones."""

import asyncio
import errno
import functools
import socket
import ssl
from collections.abc import Callable

import aiohttp
from yarl import URL

from ...routing.protocol.store_address import NEEDS_STORE
from .. import clock
from .connection import UpstreamConnection

CONNECT_SECONDS = 3.0
# Firewalls drop idle connections without a word, and a request sent on one would hang.
_IDLE_SECONDS = 30.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


def is_our_own_shortage(error: Exception) -> bool:
    return getattr(error, "errno", None) in _SHORTAGES


def describe_failure(error: Exception) -> tuple[str, bool]:
    """What went wrong with a connection, and whether that means that the engine is gone."""
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = error.certificate_error
    if isinstance(cause, ConnectionRefusedError):
        return "refuses connections", True
    if isinstance(cause, TimeoutError):
        return "does not answer", False
    if verdict := getattr(cause, "verify_message", None):
        return f"has a certificate that is not trusted ({verdict}); see SSL_CERT_FILE", False
    return f"cannot be reached ({getattr(cause, 'strerror', None) or type(cause).__name__})", False


def describe_link_failure(error: Exception, protocol: str) -> str:
    """What kept a WebSocket to a peer or to the controller from opening."""
    if not isinstance(error, aiohttp.WSServerHandshakeError):
        return describe_failure(error)[0]
    if error.status == 401:
        return "does not accept our WARMGATE_CLUSTER_TOKEN"
    if error.status == 409:
        return f"refuses this machine. {NEEDS_STORE}"
    return f"does not speak {protocol} (it answers {error.status}). It may be of another release"


@functools.cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class Pool:
    """It has no upper limit: admission decides how many requests a replica gets."""

    def __init__(
        self, url: URL, host: str | None, on_hang_up: Callable[[], None] = lambda: None
    ) -> None:
        """`on_hang_up` is called when the other end closes an idle connection."""
        self._on_hang_up = on_hang_up
        self.idle: dict[UpstreamConnection, None] = {}
        self.heard = False  # a byte has come back since this was last cleared
        self._url = url
        self._host = host or url.host
        self._loop = asyncio.get_running_loop()

    def take(self) -> UpstreamConnection | None:
        while self.idle:
            connection = self.idle.popitem()[0]
            if not connection.transport.is_closing():
                return connection
        return None

    def put(self, connection: UpstreamConnection) -> None:
        connection.idle_since = self._loop.time()
        self.idle[connection] = None

    def lose(self, connection: UpstreamConnection) -> None:
        if connection in self.idle:
            del self.idle[connection]
            self._on_hang_up()

    async def connect(self) -> UpstreamConnection:
        secure = self._url.scheme == "https"
        async with clock.timeout(CONNECT_SECONDS):
            transport, connection = await self._loop.create_connection(
                lambda: UpstreamConnection(self),
                self._url.host or "",
                self._url.port or 0,
                ssl=tls_context() if secure else None,
                server_hostname=self._host if secure else None,
            )
        if transport.is_closing():
            raise ConnectionResetError("closed as soon as it was opened")
        # A machine that vanishes sends no reset, and its requests would wait for ever.
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 19_000)  # for unanswered data
        return connection

    def prune(self, max_age: float = _IDLE_SECONDS) -> None:
        oldest = self._loop.time() - max_age
        for connection in [c for c in self.idle if c.idle_since <= oldest]:
            del self.idle[connection]
            connection.abort()
