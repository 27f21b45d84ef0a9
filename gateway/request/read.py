"""Reads a request's body, within the limits on size, time and memory, and summarizes it."""

import asyncio
import time

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from ...routing.protocol.table import Limits
from .. import clock
from ..errors import Refusal, over_limit
from ..routes import Route
from ..server.buffers import ARRIVING
from ..server.refusals import too_many_uploads, too_slow
from .large_bodies import LARGE_BODY_BYTES, LargeBodies
from .state import Request
from .summary import ReadOptions, Summary, summarize, work_for

_ENCODINGS = ("identity", "gzip", "deflate", "br", "zstd")  # aiohttp unpacks these
_SMALL_PIECE_BYTES = 4096
# Work, in JSON values. Below the first, a body is always read in the event loop, and above the
# second never. Between them it is, while such bodies take no more than a share of the loop's time.
_LITTLE_WORK, _MUCH_WORK = 4096, 65536
_UNCOUNTED_BYTES = 2 * _MUCH_WORK  # so few bytes cannot hold more values
_LOOP_SHARE, _BURST_SECONDS = 0.2, 0.01
_FREE_SECONDS = 0.0005  # as much as little work may take
# A body with a value in so many bytes or fewer is dense. Text and images are far from that.
_DENSE_BYTES = 32


class Reader:
    def __init__(self, seed: int) -> None:
        self.splits = False  # some route does, so conversations must be told apart
        self._seed = seed
        # So a body that is merely large never waits behind one of very many tiny items.
        self._plain, self._dense = LargeBodies(niceness=0), LargeBodies(niceness=5)
        self._paid_at = 0.0  # when the loop's time for bodies will be back at its share

    def close(self) -> None:
        self._plain.close()
        self._dense.close()

    async def read(self, request: Request) -> list[bytes]:
        """The unpacked body. A large one is in the pieces it came in: joining them would block."""
        http, limits = request.http, request.settings.limits
        content, headers = http.content, http.headers
        encoding = headers.get("Content-Encoding")
        if encoding and encoding.lower() not in _ENCODINGS:
            message = f"Content-Encoding must be one of {', '.join(_ENCODINGS)}."
            raise Refusal(415, "unsupported_encoding", message)
        try:
            if content.is_eof():
                pieces = [content.read_nowait()]
                if len(pieces[0]) > limits.body_bytes:
                    raise _too_large(limits)
                return pieces
            if not encoding and (http.content_length or 0) > limits.body_bytes:
                raise _too_large(limits)
            expects = headers.get("Expect", "").lower() == "100-continue"
            if expects and http.version >= HttpVersion11 and http.transport:
                http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async with clock.timeout(limits.send_seconds):
                return await _read_rest(request, limits)
        except TimeoutError:
            raise too_slow(limits) from None
        except (web.RequestPayloadError, HttpProcessingError):
            message = "The body does not match its Content-Encoding or Transfer-Encoding."
            raise Refusal(400, "invalid_body", message) from None

    async def summarize(self, request: Request) -> Summary:
        route, limits = request.route, request.settings.limits
        content_type = request.http.headers.get("Content-Type", "") if route.upload else ""
        kind = content_type.encode(errors="replace")
        options = ReadOptions(kind, self._seed, limits.nesting, self.splits, request.salt)
        body, size = request.body, request.body_bytes
        if size <= _LITTLE_WORK and not route.upload:
            return summarize(route, body[0], options)
        if size <= _UNCOUNTED_BYTES and not route.upload and self._has_time():
            return self._paid_for(route, body[0], options)
        work, dense_work = 0, max(size // _DENSE_BYTES, _LITTLE_WORK)
        for piece in body:
            work += work_for(route, piece, content_type)
            if work > dense_work:
                break
            if len(body) > 1:
                await asyncio.sleep(0)
        if size <= LARGE_BODY_BYTES:
            if work <= _LITTLE_WORK:
                return summarize(route, body[0], options)
            if work <= _MUCH_WORK and self._has_time():
                return self._paid_for(route, body[0], options)
        helper = self._dense if work > dense_work else self._plain
        return await helper.summarize(route, body, options)

    def _has_time(self) -> bool:
        return self._paid_at < time.monotonic() + _BURST_SECONDS / _LOOP_SHARE

    def _paid_for(self, route: Route, body: bytes, options: ReadOptions) -> Summary:
        now, used = time.monotonic(), time.thread_time()
        try:
            return summarize(route, body, options)
        finally:
            if (seconds := time.thread_time() - used) > _FREE_SECONDS:
                self._paid_at = max(self._paid_at, now) + seconds / _LOOP_SHARE


async def _read_rest(request: Request, limits: Limits) -> list[bytes]:
    content, pieces, size = request.http.content, list[bytes](), 0
    try:
        while piece := await content.readany():
            size += len(piece)
            if size > limits.body_bytes:
                raise _too_large(limits)
            if not request.hold.take(ARRIVING, size):
                raise too_many_uploads(limits)
            if pieces and len(pieces[-1]) < _SMALL_PIECE_BYTES:
                pieces[-1] += piece  # an object for each byte would take forty
            else:
                pieces.append(piece)
            if not content.at_eof():
                await asyncio.sleep(0)  # unpacking, and tiny chunks, never wait for the network
        return pieces.copy() if size > LARGE_BODY_BYTES else [b"".join(pieces)]
    finally:
        pieces.clear()  # an exception's traceback may keep this frame


def _too_large(limits: Limits) -> Refusal:
    return over_limit(413, "The body, unpacked, is too large", "body_bytes", limits.body_bytes)
