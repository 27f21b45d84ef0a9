"""One engine's answer on its way to the client's writer, straight from `data_received`.

No task wakes and no JSON is parsed for a token. A relay is the sink of one call.
"""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec import Struct, field

from ...routing.outcome import End
from ..dialects.chat import DONE, Chat
from ..server.buffers import ANSWERS, Hold
from ..server.headers import ADAPTER_DIGEST
from ..upstream.connection import Close, Head, UpstreamConnection
from .events import EventSplitter, are_comments, each_event, is_cut_short, parse_object
from .notes import NoteTaker, has_notes
from .resume.seam import Seam
from .resume.shapes import MALFORMED
from .resume.splice import Splice
from .writer import Writer

# An answer up to this size is sent only once it is whole, so that a failure can still be retried.
HELD_ANSWER_BYTES = 4 * 2**20
# So much is held for any request, however many bytes others hold.
_ALWAYS_HELD_BYTES = 2**16


class Relay(Struct, eq=False):
    _writer: Writer
    _hold: Hold  # for what is held back of the answer
    _dialect: Chat
    _own_headers: bytes
    _on_output: Callable[[], None]
    _splice: Splice | Seam | None
    _may_fall_back: bool = False
    _adapter_digest: bytes | None = None  # of the weights that began the answer
    has_other_adapter: bool = False
    marks: tuple[bytes, ...] = ()
    head: Head | None = None
    close: Close | None = None  # if the connection ended before the answer
    first_output: int = 0  # the writer's count of writes, once the prefill is seen to be done
    error: bytes | None = None  # an error's body, or a stream from its error event on
    _events: EventSplitter | None = None
    _notes: NoteTaker | None = None
    _held: list[bytes] | None = None
    _held_bytes: int = 0
    _most_held: int = 0
    _held_before: int = 0  # errors of earlier attempts
    _opening: bytes | None = None  # events that are held back with the head
    _upstream: UpstreamConnection | None = None
    _done: asyncio.Future[End] = field(default_factory=asyncio.Future)

    def __post_init__(self) -> None:
        marks, meter = self._dialect.marks, self._writer.meter
        self.marks, self._held_before = marks + meter.marks if meter else marks, self._hold.size

    @property
    def has_output(self) -> bool:
        return self.first_output > 0

    @property
    def progress(self) -> int:
        """A first event proves nothing, since a server can open a stream without its engine."""
        return self.first_output and self._writer.writes - self.first_output

    @property
    def is_stream(self) -> bool:
        return self._writer.is_stream

    @property
    def is_paused(self) -> bool:
        return self._writer.client.writing_paused

    def start(self, upstream: UpstreamConnection, request: list[bytes]) -> asyncio.Future[End]:
        if self.close:
            self._done, self.close = asyncio.Future(), None
        self._upstream = upstream
        self._writer.client.read_from(upstream.transport)
        upstream.send(request, self)
        return self._done

    def stop(self) -> None:
        """Closing is also how an engine is told to stop generating."""
        if self._upstream:
            self._upstream.abort()
            self._let_go()
        self._held = None
        if self._hold.size or self.error:
            self._hold.force(ANSWERS, self._held_before + len(self.error or b""))

    def leave(self) -> None:
        self.stop()
        self._cut_off(End.LEFT)

    def on_head(self, head: Head) -> None:
        self.head = head
        if head.is_event_stream and head.status == 200:
            if self._adapter_digest and head.fields.get(ADAPTER_DIGEST) != self._adapter_digest:
                self.has_other_adapter = True
                return self._end(End.DIVERGED)
            self._events = EventSplitter()
            self._notes = NoteTaker(self._writer) if has_notes(head) else None
            if self._may_fall_back:  # a head names the model, so it waits for the first token
                self._opening = b""
            elif not self._writer.status:
                self._writer.begin(head, self._own_headers)
        else:
            # Of unknown length, only JSON is sure to be of no use to the client before its end.
            is_small = head.is_json if head.length is None else head.length <= HELD_ANSWER_BYTES
            if is_small and head.length and not self._has_room(head.length):
                is_small = False
            self._held = []
            self._most_held = HELD_ANSWER_BYTES if is_small or head.status >= 400 else 0

    def on_data(self, data: bytes, last: bool) -> None:
        if last:
            self._let_go()  # it is back in its pool, and not ours to pause
        if self._done.done():
            return
        if self._events is not None:
            if notes := self._notes:
                data = notes.feed(data)
            if data:
                size = self._events.held_bytes + len(data) + self._writer.tail_bytes
                size += len(self._opening or b"")
                data = self._events.feed(data, self._has_room(size))
            if notes and notes.has_aborted:
                self._on_events(data, End.ABORTED)
            elif not last:
                self._on_events(data, None)
            elif is_cut_short(rest := self._events.rest()):
                self._on_events(data, End.BROKEN)
            else:
                self._on_events(data + rest, End.ANSWERED)
        elif self._held is None:
            self._write(data, last)
        elif last and self._held_bytes > _ALWAYS_HELD_BYTES and self._needs_no_look:
            self._stop_holding([*self._held, data], True)  # to join them would hold up others
        elif last:
            self._on_whole_body(b"".join([*self._held, data]))
        else:
            self._held.append(data)
            self._held_bytes = size = self._held_bytes + len(data)
            if size > self._most_held or not (size <= self._hold.size or self._has_room(size)):
                self._stop_holding(self._held, False)
            elif len(data) > _ALWAYS_HELD_BYTES and self._upstream:
                # The event loop would read megabytes from this one before it looks at any other.
                self._upstream.transport.pause_reading()
                self._writer.client.clients.large_reads.add(self._read_on)

    def on_close(self, close: Close) -> None:
        self.close, head = close, self.head
        self._let_go()
        if head and head.ends_at_close and self._events is None and not close.was_reset:
            # A process that is killed closes its connections just as one that has finished.
            is_cut = (
                head.is_json
                and self._held is not None
                and parse_object(b"".join(self._held)) is None
            )
            if not is_cut:
                self.on_data(b"", True)
        self._cut_off(End.BROKEN)

    def fast_path(self) -> Callable[[bytes], None] | None:
        events, writer = self._events, self._writer
        is_plain = self.first_output and not self._splice and self.error is None
        is_open = is_plain and writer.is_chunked and events and events.is_between_events
        if not is_open or (self._notes and self._notes.is_in_note):
            return None
        return (self._notes or writer).write_chunk

    def _read_on(self) -> None:
        if self._upstream and not self._upstream.transport.is_closing():
            self._upstream.transport.resume_reading()

    @property
    def _needs_no_look(self) -> bool:
        return not self._dialect.can_abort and self.head is not None and self.head.status < 400

    def _has_room(self, size: int) -> bool:
        """Counts that much as held. Slow readers give way for it."""
        if size <= _ALWAYS_HELD_BYTES and self._hold.size == self._held_before:
            return True
        return self._hold.take(ANSWERS, self._held_before + size) or size <= _ALWAYS_HELD_BYTES

    def _on_whole_body(self, body: bytes) -> None:
        assert self.head
        if self.head.status >= 400 or self._writer.status:
            self.error = body
            return self._end(End.ERROR)
        if self._dialect.may_be_aborted(body) and self._trouble(b"", body) is End.ABORTED:
            return self._end(End.ABORTED)
        if self._hold.size:
            self._hold.force(ANSWERS, self._held_before)
        self._writer.begin(self.head, self._own_headers, body)
        self._end(End.ANSWERED)

    def _stop_holding(self, pieces: list[bytes], last: bool) -> None:
        assert self.head
        self._held = None
        self._hold.force(ANSWERS, self._held_before)
        if self._writer.status:
            return self._end(End.BROKEN)
        self._writer.begin(self.head, self._own_headers)
        for piece in pieces[:-1]:
            self._write(piece, False)
        self._write(pieces[-1], last)

    def _on_events(self, data: bytes, end: End | None) -> None:
        """`end` is given with the last of them: ANSWERED if HTTP's framing says that it is."""
        if self.error is not None:
            data, self.error = b"", self.error + data
        elif any(map(data.__contains__, self._dialect.marks)):
            for at, name, payload in each_event(data):
                if (trouble := self._trouble(name, payload)) is End.ERROR:
                    self.error = data[at:]
                if trouble:
                    data, end = data[:at], trouble if trouble is End.ABORTED else end
                    break
        if self.error is not None and (end or len(self.error) > _ALWAYS_HELD_BYTES):
            end = End.ERROR
        if splice := self._splice:
            if self._events and self._events.torn:  # only whole events can be joined
                return self._end(End.BROKEN)
            if data and isinstance(splice, Seam) and not are_comments(data):
                self._note_output(data)  # it may write for long what the client has already
            data = splice.feed(data)
            end = End.DIVERGED if splice.has_diverged else end
        if (splice and splice.has_ended) or (end and self._is_whole(data, end)):
            return self._write(data, True)
        self._write(data, False)
        self._writer.is_torn = bool(self._events and self._events.torn)
        if end:
            self._end(End.BROKEN if end is End.ANSWERED else end)

    def _is_whole(self, last_events: bytes, end: End) -> bool:
        """A stream must say so itself: an engine may close one cleanly at any point."""
        if end not in (End.ANSWERED, End.BROKEN, End.LEFT):
            return False
        if last_events.endswith(DONE):
            return True
        dialect, tail = self._dialect, self._writer.tail + last_events + b"\n"
        may_end = end is End.ANSWERED and not self._writer.has_choices
        has_reason = may_end and dialect.finish_reason.search(tail)
        return bool(has_reason or dialect.last_event.search(tail))

    def _trouble(self, name: bytes, payload: bytes) -> End | None:
        with contextlib.suppress(*MALFORMED):
            return self._dialect.trouble(name, parse_object(payload) or {})
        return None

    def _cut_off(self, end: End) -> None:
        if self._events is not None and not self._done.done():
            rest = self._events.rest()
            self._on_events(rest if rest.split() == DONE.split() else b"", end)
        self._end(end)

    def _write(self, data: bytes, last: bool) -> None:
        if self._opening is not None:
            assert self.head
            has_output = data and not are_comments(data) and self._dialect.has_output(data)
            self._opening = data = self._opening + data
            if not (has_output or last) and self._has_room(len(data)):
                return
            self._opening = None
            self._writer.begin(self.head, self._own_headers)
        if self._writer.write(data, last):
            self._note_output(data)
        if last:
            self._end(End.ANSWERED)

    def _note_output(self, data: bytes) -> None:
        if not self.first_output and (self._events is None or self._dialect.has_output(data)):
            self.first_output = self._writer.writes
            self._on_output()

    def _let_go(self) -> None:
        self._upstream = self._writer.client.source = None

    def _end(self, end: End) -> None:
        if not self._done.done():
            self._done.set_result(end)
