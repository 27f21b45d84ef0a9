"""Accepts connections while there is room for them. The others wait in the kernel's queue.

The event loop's own server would take the last descriptor, and then reset all that wait.
"""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable

from .. import clock
from .clients import Clients
from .connection import ClientConnection
from .tls import Certificate

_PER_TURN = 32  # of the event loop, so that a flood of connections holds up no stream
_PAUSE_SECONDS = 0.02
_HANDSHAKE_SECONDS, _TLS_HANDSHAKE = 10.0, b"\x16"
_WARN_SECONDS = 60.0
# The kernel would take megabytes for each slow reader, where they are neither counted nor seen.
_UNSENT_BYTES = 2**18
_TCP_NOTSENT_LOWAT = 25  # by Linux's number, since Conda's Python lacks the name

log = logging.getLogger(__name__)


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        clients: Clients,
        make: Callable[[], ClientConnection],
        certificate: Certificate,
    ) -> None:
        self._socket, self._clients, self._make = sock, clients, make
        self._certificate = certificate
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        self._warned_at = float("-inf")
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        sock.listen(socket.SOMAXCONN)
        self._listen()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_PER_TURN):
            if not self._clients.has_room_for_connection():
                return self._pause("it has no descriptor or no memory for another")
            try:
                sock = self._socket.accept()[0]
            except BlockingIOError:
                return None
            except ConnectionAbortedError:
                continue
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._clients.close_one()
                return self._pause(str(error.strerror))
            task = self._loop.create_task(self._start(sock, self._make()))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)

    async def _start(self, sock: socket.socket, client: ClientConnection) -> None:
        try:
            if self._certificate.files:
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    context = self._certificate.context if await self._speaks_tls(sock) else None
                    await self._loop.connect_accepted_socket(lambda: client, sock, ssl=context)
            else:
                await self._loop.connect_accepted_socket(lambda: client, sock)
        except OSError:
            client.drop()
            sock.close()

    async def _speaks_tls(self, sock: socket.socket) -> bool:
        """Probes and peers share the port, and need no certificate that names this address."""
        has_data = asyncio.Event()
        self._loop.add_reader(sock.fileno(), has_data.set)
        try:
            await has_data.wait()
        finally:
            self._loop.remove_reader(sock.fileno())
        return sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == _TLS_HANDSHAKE

    def _pause(self, why: str) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(_PAUSE_SECONDS, self._listen)
        if clock.awake() - self._warned_at > _WARN_SECONDS:
            self._warned_at = clock.awake()
            count = len(self._clients.open)
            log.warning("New connections wait, with %d open: %s. See `ulimit -Hn`.", count, why)
