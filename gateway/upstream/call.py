"""One call: a message goes to an endpoint, its answer goes into a sink, and a report comes back.

A call knows no client, no ticket and no retry. The sinks are `stream/relay.py`, which writes to a
client, and `buffer.py`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from msgspec import Struct, field

from ...routing.health import Failed, Verdict, judge
from ...routing.outcome import End, EngineError
from .. import clock
from ..errors import unavailable
from .connection import Close, Head, UpstreamConnection
from .endpoint import Endpoint
from .pool import describe_failure, is_our_own_shortage

# A kept connection that closes later than this after a request was not closed for being idle.
STALE_SECONDS = 0.5


class Message(Struct, frozen=True, gc=False):
    path: str
    body: list[bytes]
    headers: bytes  # Whole lines. The call adds the host, the endpoint's key and the length.
    query: str = ""


class Sink(Protocol):
    head: Head | None
    close: Close | None  # It is set if the connection ended before the answer did.
    error: bytes | None  # An error's body, or a stream from its error event on.

    @property
    def has_output(self) -> bool: ...
    @property
    def is_stream(self) -> bool: ...
    @property
    def is_paused(self) -> bool: ...
    @property
    def progress(self) -> int:
        """It grows as tokens come, after the first."""

    def start(self, upstream: UpstreamConnection, request: list[bytes]) -> asyncio.Future[End]:
        """It is called once more if a connection closes without a byte."""

    def leave(self) -> None: ...
    def stop(self) -> None: ...


class Report(Struct, gc=False):
    endpoint: Endpoint
    sent_at: float
    end: End = End.UNSENT
    was_sent_twice: bool = False  # The first connection had just been closed for being idle.
    # The rest is set only for a call that has failed.
    error: EngineError | None = None
    seconds: float = 0.0
    was_delivered: bool = False
    was_alone: bool = False
    was_only_suspect: bool = False


class Call(Struct, eq=False):
    _endpoint: Endpoint
    _sink: Sink
    _expects_stream: bool = False
    _is_last_replica: bool = False
    is_suspect: bool = False  # An engine has died while it had the same body.
    _moves: int = 0  # How often the request has left a replica for its lack of progress.
    _can_move: Callable[[], Awaitable[bool]] | None = None
    quiet_since: float = field(default_factory=clock.awake)
    _is_sent: bool = False
    _polled: int = 0

    async def run(self, message: Message) -> Report:
        endpoint, sink = self._endpoint, self._sink
        report = Report(endpoint, time.monotonic())
        endpoint.running.add(self)
        try:
            # A replica that was dead or silent already must not count against a suspect.
            self.is_suspect = self.is_suspect and await endpoint.works()
            request, reused = [self._head(message), *message.body], endpoint.pool.take()
            while connection := reused or await self._connect():
                sent_at, self._is_sent = time.monotonic(), True
                report.end = await sink.start(connection, request)
                if report.end is End.ANSWERED:
                    return report
                report.seconds, close = time.monotonic() - sent_at, sink.close
                report.was_delivered = not close or close.was_delivered
                is_stale = close and not close.has_answered and report.seconds < STALE_SECONDS
                if not (reused and is_stale):
                    break
                reused, report.was_sent_twice = None, True
            self._explain_failure(report)
            return report
        finally:
            endpoint.running.discard(self)
            sink.stop()

    def _head(self, message: Message) -> bytes:
        target = f"{message.path}?{message.query}" if message.query else message.path
        if provider := self._endpoint.provider:
            target = provider.path_of(message.path)
        return b"POST %b%b HTTP/1.1\r\n%b%bContent-Length: %d\r\n\r\n" % (
            self._endpoint.raw_prefix,
            target.encode(errors="surrogateescape"),
            self._endpoint.raw_headers,
            message.headers,
            sum(map(len, message.body)),
        )

    async def _connect(self) -> UpstreamConnection | None:
        try:
            return await self._endpoint.pool.connect()
        except OSError as error:
            if is_our_own_shortage(error):
                message = f"The gateway cannot open another connection: {error.strerror}."
                raise unavailable("overloaded", message) from None
            problem, is_gone = describe_failure(error)
            # The last replica gets the benefit of the doubt, or its whole queue would fail.
            self._endpoint.tell(Failed(problem, is_gone, is_gone or not self._is_last_replica))
            return None

    def _explain_failure(self, report: Report) -> None:
        endpoint, sink = self._endpoint, self._sink
        if report.end is End.ERROR and sink.head and sink.error is not None:
            report.error = endpoint.kind.read_error(sink.head.status, sink.error)
            if not sink.has_output:
                report.end = report.error.end(endpoint.has_work_older_than(2 * report.seconds))
        requests, suspects = endpoint.count_at_failure(time.monotonic())
        report.was_alone, report.was_only_suspect = requests == 1, self.is_suspect and suspects == 1

    # The rest is what the endpoint's watcher asks of a call that runs there.

    @property
    def has_output(self) -> bool:
        return self._sink.has_output

    @property
    def is_streamed(self) -> bool:
        return self._expects_stream or self._sink.is_stream

    def poll(self, now: float) -> bool:
        has_moved = (progress := self._sink.progress) > self._polled
        if has_moved or self._sink.is_paused:  # Behind a slow reader, the engine may long be done.
            self.quiet_since, self._polled = now, progress
        return has_moved

    async def reconsider(self, is_sure: bool) -> None:
        endpoint, has_flowed = self._endpoint, self._sink.progress > 0
        verdict = judge(
            endpoint.health,
            clock.awake(),
            has_flowed=has_flowed,
            moves=self._moves,
            is_sure=is_sure,
        )
        may_move = verdict is Verdict.MOVE and self._can_move and await self._can_move()
        # It may have ended while it was asked whether it could move.
        if (may_move or verdict is Verdict.GIVE_UP) and self._is_sent and self in endpoint.running:
            self._sink.leave()
