"""One WebSocket between two gateways. Both ends send and both listen."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator

import aiohttp
from aiohttp import web

from ...routing.protocol.peer_messages import PeerMessage, encode_batch

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

HEARTBEAT_SECONDS = 0.5
SILENCE_SECONDS = 2.5
# A peer that falls this far behind is dropped. It links again, and starts from a snapshot.
MAX_BACKLOG_BYTES = 4 * 2**20
_GREETING_SLICE = 16
_NOTHING = encode_batch([])


class PeerLink:
    def __init__(self, peer: str, socket: Socket, dialled_by: str) -> None:
        self.peer = peer
        self.socket = socket
        self.dialled_by = dialled_by
        self.silent_checks = 0  # since it was last heard
        self.closed = asyncio.Event()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._slices: Iterator[PeerMessage] | None = None
        self._work = asyncio.Event()

    def send(self, batch: bytes = _NOTHING) -> None:
        """Never waits."""
        self._backlog_bytes += len(batch)
        if self._backlog_bytes > MAX_BACKLOG_BYTES and self._backlog:
            self._backlog.clear()
            self.closed.set()
        else:
            self._backlog.append(batch)
            self._work.set()

    def send_when_idle(self, slices: Iterator[PeerMessage]) -> None:
        self._slices = slices
        self._work.set()

    async def write(self, greeting: list[PeerMessage]) -> None:
        """The greeting can be of any size, so it goes in slices and is no part of the backlog."""
        with contextlib.suppress(ConnectionError):
            while greeting:
                await self.socket.send_bytes(encode_batch(greeting[:_GREETING_SLICE]))
                del greeting[:_GREETING_SLICE]
            while True:
                await self._work.wait()
                self._work.clear()
                while self._backlog:
                    batch = self._backlog.popleft()
                    self._backlog_bytes -= len(batch)
                    await self.socket.send_bytes(batch)
                if self._slices and (message := next(self._slices, None)):
                    self.send(encode_batch([message]))
                    await asyncio.sleep(0.001)  # lets the receiver serve between slices, too
        self.closed.set()
