"""A sink that keeps a small answer in memory, for the gateway's own requests."""

import asyncio

from ...routing.outcome import End
from .. import clock
from .connection import Close, Head, UpstreamConnection
from .pool import Pool

_MAX_BYTES = 8 * 2**20


class Buffer:
    marks: tuple[bytes, ...] = ()
    has_output = is_stream = is_paused = False
    progress = 0
    head: Head | None = None
    close: Close | None = None
    error: bytes | None = None
    _upstream: UpstreamConnection | None = None

    def start(self, upstream: UpstreamConnection, request: list[bytes]) -> asyncio.Future[End]:
        self._done: asyncio.Future[End] = asyncio.get_running_loop().create_future()
        self.body, self.head, self.close, self._upstream = bytearray(), None, None, upstream
        upstream.send(request, self)
        return self._done

    def stop(self) -> None:
        if self._upstream:
            self._upstream.abort()
            self._upstream = None

    def leave(self) -> None:
        self._end(End.LEFT)

    def on_head(self, head: Head) -> None:
        self.head = head

    def on_data(self, data: bytes, last: bool) -> None:
        self.body += data
        if last and self.head:
            self._upstream, self.error = None, bytes(self.body) if self.head.status >= 400 else None
            self._end(End.ANSWERED if self.error is None else End.ERROR)
        elif len(self.body) > _MAX_BYTES:
            self._end(End.BROKEN)

    def fast_path(self) -> None:
        return None

    def on_close(self, close: Close) -> None:
        self.close = close
        self.on_data(b"", bool(self.head and self.head.ends_at_close))
        self._end(End.BROKEN)

    def _end(self, end: End) -> None:
        if not self._done.done():
            self._done.set_result(end)


async def fetch(pool: Pool, request: bytes, seconds: float) -> tuple[int, bytes]:
    """The status and the body of a check, which tells a replica's health nothing. Raises OSError.

    Every replica is checked each second, and aiohttp's client would cost several times as much.
    """
    async with clock.timeout(seconds):
        for reused in (kept, None) if (kept := pool.take()) else (None,):
            buffer = Buffer()
            try:
                end = await buffer.start(reused or await pool.connect(), [request])
            finally:
                buffer.stop()
            if buffer.head and end is not End.BROKEN:
                return buffer.head.status, bytes(buffer.body)
    raise ConnectionResetError(0, "it closes the connection without an answer")
