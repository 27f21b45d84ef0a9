"""An HTTP/1.1 connection to an engine, which hands over an answer as it is read."""

import asyncio
import contextlib
import fcntl
import functools
import socket
import termios
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

import httptools

_MAX_HEAD_BYTES = 2**20
# How long a read is, by its first bytes, if it is exactly one chunk, of an event and not a comment.
_LENGTHS = {
    (b"%x\r\n%b" % (size, field))[:6]: len(b"%x" % size) + size + 4
    for size in range(8, 2048)
    for field in (b"data", b"event")
}


@functools.lru_cache(16)
def _kinds(content_type: bytes) -> tuple[bool, bool]:
    kind = content_type.partition(b";")[0].strip().lower()
    return kind == b"text/event-stream", kind == b"application/json"


class Head:
    def __init__(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.status = status
        self.headers = headers
        self.fields = fields = {name.lower(): value for name, value in headers}
        self.length: int | None = None
        if b"content-length" in fields:
            self.length = int(fields[b"content-length"])
        elif status in (204, 304):
            self.length = 0
        is_packed = fields.get(b"content-encoding", b"identity").lower() != b"identity"
        kind = b"" if is_packed else fields.get(b"content-type", b"")
        self.is_event_stream, self.is_json = _kinds(kind)

    @property
    def ends_at_close(self) -> bool:
        codings = self.fields.get(b"transfer-encoding", b"")
        return self.length is None and not codings.lower().rstrip().endswith(b"chunked")

    def with_length(self, length: int | None) -> "Head":
        others = [pair for pair in self.headers if pair[0].lower() != b"content-length"]
        own = [] if length is None else [(b"Content-Length", b"%d" % length)]
        return Head(self.status, others + own)


class Close(NamedTuple):
    was_reset: bool
    has_answered: bool  # with at least a byte
    was_delivered: bool


class Receiver(Protocol):
    marks: tuple[bytes, ...]  # a chunk with one of these does not take the fast path

    def on_head(self, head: Head) -> None: ...
    def on_data(self, data: bytes, last: bool) -> None: ...
    def fast_path(self) -> Callable[[bytes], None] | None:
        """What takes the next chunk of whole events as it is framed, if anything can now."""

    def on_close(self, close: Close) -> None:
        """The connection ended before its framing said that the answer was complete."""


class Owner(Protocol):
    heard: bool

    def put(self, connection: "UpstreamConnection") -> None: ...
    def lose(self, connection: "UpstreamConnection") -> None: ...


class UpstreamConnection(asyncio.Protocol):
    def __init__(self, pool: Owner) -> None:
        self.transport: asyncio.Transport
        self.idle_since = 0.0
        self._pool = pool
        self._receiver: Receiver | None = None
        self._headers: list[tuple[bytes, bytes]] = []
        self._head: Head | None = None
        self._head_bytes = 0
        self._in_body = self._complete = self._reusable = self._between_chunks = False
        self._has_streamed = False
        self._fast_path: Callable[[bytes], None] | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # no Python frame
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def send(self, pieces: list[bytes], receiver: Receiver) -> None:
        self._receiver, self._marks = receiver, receiver.marks
        self._in_body = self._complete = self._between_chunks = False
        self._head_bytes, self._has_streamed = 0, False
        self.transport.writelines(pieces)

    def abort(self) -> None:
        self._receiver = self._fast_path = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        # A token is nearly always one read, which is one chunk of whole events. It needs no parser.
        if self._fast_path and _LENGTHS.get(data[:6]) == len(data) and data[-4:] == b"\n\n\r\n":
            for mark in self._marks:
                if data.rpartition(mark)[1]:  # quicker than `in` or `find`
                    break
            else:
                self._pool.heard = True
                return self._fast_path(data)
        receiver, parser, self._fast_path = self._receiver, self._parser, None
        if receiver is None or parser is None:
            self.transport.abort()
            return None
        broken, self._pool.heard = False, True
        try:
            parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            broken, self._reusable = True, False
        if not self._in_body:
            self._head_bytes += len(data)
            if self._head is None:
                if broken or self._head_bytes > _MAX_HEAD_BYTES:
                    self.transport.abort()
                return None
            head, self._head, self._in_body = self._head, None, True
            receiver.on_head(head)
        pieces = self._pieces
        body = pieces.pop() if len(pieces) == 1 else b"".join(pieces)
        pieces.clear()
        if self._complete:
            self._finish()
            receiver.on_data(body, True)
            return None
        if body:
            receiver.on_data(body, False)
        if broken:
            self.transport.abort()
        elif self._between_chunks and data[-1:] == b"\n":
            self._fast_path = receiver.fast_path()
            if self._fast_path and not self._has_streamed:
                self._acknowledge_in_pairs()

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.lose(self)
        self._parser = self._fast_path = None  # they refer back to us
        receiver, self._receiver = self._receiver, None
        if receiver:
            has_answered = self._head_bytes > 0
            receiver.on_close(
                Close(bool(exc), has_answered, has_answered or self._is_acknowledged())
            )

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("an answer that nobody asked for")
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._head is None and not self._in_body:  # or else it is a trailer
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        assert self._parser
        status = self._parser.get_status_code()
        if status >= 200:
            self._head = Head(status, self._headers)
            self._reusable = self._parser.should_keep_alive()

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_message_complete(self) -> None:
        self._complete = self._in_body or self._head is not None

    def _acknowledge_in_pairs(self) -> None:
        """Or each token's read would send a packet, at a sixth of all that the token costs.

        Only once per answer: the kernel undoes it for a sender that waits for acknowledgements.
        """
        self._has_streamed = True
        if not self.transport.is_closing():
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def _finish(self) -> None:
        self._receiver = None
        # An engine may answer before it has read the whole request.
        if self._reusable and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()  # a slow client may have paused it just now
            self._pool.put(self)
        else:
            self.transport.abort()

    def _is_acknowledged(self) -> bool:
        """A request that was sent to a process already dead stays in the kernel's queue."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            return not any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
        return False
