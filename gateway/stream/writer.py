"""Writes one client's answer straight to its transport, whichever replicas it comes from."""

import asyncio
from http import HTTPStatus

from aiohttp import HttpVersion, HttpVersion11
from msgspec import Struct

from ..server import headers
from ..server.connection import ClientConnection
from ..upstream.connection import Head
from .events import are_comments
from .meter import Meter
from .resume.transcript import PACK_BYTES, PACK_WRITES, Transcript

_COPIED_BYTES = 2**16  # up to here, a copy costs less than a second write
_OPENING_BYTES = 512
_STATUS_LINES = {s.value: b"HTTP/1.1 %d %b\r\n" % (s, s.phrase.encode()) for s in HTTPStatus}


class Writer(Struct, eq=False):
    """Until it has `begun`, another attempt may start afresh. Then it can only add events."""

    client: ClientConnection
    transport: asyncio.Transport  # the client forgets it once it has closed
    version: HttpVersion
    keep_alive: bool
    status: int = 0
    writes: int = 0  # but for comments
    is_stream: bool = False
    is_chunked: bool = False
    is_torn: bool = False  # it stands in the middle of an event
    has_ended: bool = False
    has_choices: bool = False  # so one finish reason is not the end
    is_foreign: bool = False  # The answer is a provider's, whose headers tell of our account.
    transcript: Transcript | None = None
    meter: Meter | None = None  # it may change what is sent. The tail and the transcript stay whole
    opening: bytes = b""  # The start of the answer, which has its id.
    _held_head: tuple[Head, bytes] | None = None
    _last: bytes = b""
    _before_last: bytes = b""

    @property
    def can_add_events(self) -> bool:
        return self.is_stream and not self.is_torn

    @property
    def tail(self) -> bytes:
        """The last two writes, in which an answer's end and its usage stand."""
        return self._before_last + self._last

    @property
    def tail_bytes(self) -> int:
        return len(self._before_last) + len(self._last)

    def begin(self, head: Head, own: bytes, whole_body: bytes | None = None) -> None:
        self.status, self.is_stream = head.status, head.is_event_stream
        self.opening = whole_body[:_OPENING_BYTES] if whole_body else b""
        if meter := self.meter:
            meter.begin(head)
            shown = meter.feed(whole_body or b"", whole_body is not None)
            if meter.is_holding:
                self._held_head, self._last = (head, own), whole_body or b""
                return
            if meter.changes_body and head.is_json:  # Its length may change.
                whole_body = whole_body and shown
                head = head.with_length(len(shown) if whole_body is not None else None)
        if head.is_event_stream:
            own += b"X-Accel-Buffering: no\r\n"
        if head.length is None or head.is_event_stream:
            self.is_chunked = self.version >= HttpVersion11
            self.keep_alive &= self.is_chunked
            own += b"Transfer-Encoding: chunked\r\n" * self.is_chunked
        if not self.keep_alive:
            own += b"Connection: close\r\n"
        elif self.version < HttpVersion11:
            own += b"Connection: keep-alive\r\n"
        line = _STATUS_LINES.get(head.status) or b"HTTP/1.1 %d \r\n" % head.status
        body = b"" if whole_body is None else self._framed(whole_body, True)
        self._last = body
        given = headers.of_the_body(head.headers) if self.is_foreign else head.headers
        passed = headers.to_client(given, head.fields, self.is_stream)
        start = b"".join((line, passed, own, b"\r\n"))
        if len(body) > _COPIED_BYTES:
            self._send(start)
            self._send(body)
        else:
            self._send(start + body)

    def write(self, data: bytes, is_last: bool) -> bool:
        """Whether that said anything."""
        framed = shown = self._framed(data, is_last)
        if (meter := self.meter) and ((kept := meter.feed(data, is_last)) is not data or is_last):
            shown = self._framed(kept, is_last and not meter.is_holding)
        if not data or (self.is_stream and are_comments(data)):
            self._send(shown)
            return False
        if not self.writes:
            self.opening = data[:_OPENING_BYTES]
        self.write_chunk(framed, shown)
        self.client.count_unsent(len(framed))
        if self.transcript and len(data) > PACK_BYTES:
            self.transcript.pack()
        return True

    def write_chunk(self, chunk: bytes, shown: bytes | None = None) -> None:
        """As it is to go on the wire. Nearly every token takes this way alone."""
        self._before_last, self._last = self._last, chunk
        self.writes += 1
        if not self.transport.is_closing():
            self.transport.write(chunk if shown is None else shown)
        if transcript := self.transcript:
            transcript.recent.append(chunk)
            if not self.writes % PACK_WRITES:
                transcript.pack()

    def comment(self, text: bytes) -> None:
        """Only between two events of an open stream, and only for a client that keeps up."""
        if self.can_add_events and not (self.has_ended or self.client.writing_paused):
            self._send(self._framed(b": %b\n\n" % text, False))

    def release(self, ending: bytes) -> None:
        """Sends this in place of what the meter has held back."""
        self.meter = None
        if self._held_head:
            head, own = self._held_head
            self.begin(head.with_length(len(ending)), own, ending)
        else:
            self._send(self._framed(ending, True))

    def drop_held(self) -> None:
        """Gives up what the meter has held back, so that an error can take its place."""
        if self.meter and self.meter.is_holding:
            self.meter = None
            self.status = 0 if self._held_head else self.status

    def break_off(self, error_event: bytes) -> None:
        """Ends an answer that has begun so that no client can take it for a whole one."""
        if self.can_add_events:
            self.write(error_event, True)
        else:
            self.keep_alive = False
            self.transport.abort()

    def _framed(self, data: bytes, is_last: bool) -> bytes:
        self.has_ended = is_last
        if not self.is_chunked:
            return data
        return (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n" * is_last

    def _send(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.transport.write(data)
            self.client.count_unsent(len(data))
