"""aiohttp's server connection, plus back-pressure, and limits on what a client may hold."""

import asyncio
import contextlib
import logging
import socket
import struct
from collections.abc import Callable
from typing import Any

from aiohttp import EMPTY_PAYLOAD, StreamReader, web
from aiohttp.http_exceptions import LineTooLong

from ...routing.protocol.table import Limits
from .. import clock
from ..errors import Refusal
from .backlog import Backlog
from .buffers import ANSWERS, CONNECTIONS, Account
from .clients import LEAST_CONNECTION_BYTES, Clients
from .headers import tolerate
from .refusals import as_last_answer, headers_too_large, internal_error, too_many_uploads, too_slow

# aiohttp's own messages quote the bytes that it could not parse, which may be a key or a prompt.
_SILENT = logging.Logger("aiohttp.server", logging.CRITICAL + 1)


# Longer than load balancers keep an idle connection, or one would send a request as we close it.
# Envoy keeps one for an hour, Google Cloud for 600 s, Azure for 240 s and AWS for 60 s.
KEEP_ALIVE_SECONDS = 3630
# What aiohttp's objects take for a connection, and for each header.
CONNECTION_BYTES, _HEADER_BYTES = 16 * 2**10, 320
_SHORT_HEAD_BYTES, _FEW_HEADERS = 1024, 16
_READ_BYTES = 2**18  # the most that one read brings
_GOOD_PIECE_BYTES = 2**15  # of a body. Less is no sign of life
# After a refusal, so much is thrown away for a client that reads only when it has sent all.
_LINGER_SECONDS, _LINGER_BYTES = 10, 2**28
_RESET = struct.pack("ii", 1, 0)


class Written(web.StreamResponse):
    """Stands in for an answer that has already been written, past aiohttp."""

    def __init__(self, keep_alive: bool) -> None:
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        return None

    async def write_eof(self, data: bytes = b"") -> None:
        return None


def run_handlers_inline(loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> Any:
    """A task factory. On Python 3.11, aiohttp makes a task for each request and awaits it at once,
    only to keep context variables apart. We have none, and save two turns of the event loop."""
    if getattr(work, "__qualname__", "") == "RequestHandler._handle_request":
        return work
    return asyncio.Task(work, loop=loop, **options)


def _weight_of(message: object) -> int:
    """What a parsed head takes beyond an ordinary one, for which `CONNECTION_BYTES` allows."""
    headers = getattr(message, "raw_headers", ())
    text = len(getattr(message, "path", "")) + sum([len(n) + len(v) for n, v in headers])
    return max(0, 3 * text + _HEADER_BYTES * len(headers) - CONNECTION_BYTES // 2)


class ClientConnection(web.RequestHandler):
    def __init__(
        self, server: web.Server, clients: Clients, on_refusal: Callable[[Refusal], None]
    ) -> None:
        self._limits = limits = clients.limits()
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=_SILENT,
            logger=_SILENT,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            lingering_time=0,  # aiohttp would go on unpacking a body that has been refused
            read_bufsize=_READ_BYTES // 2,
            max_line_size=limits.header_bytes,
            max_field_size=limits.header_bytes,
            max_headers=limits.header_bytes // 4,
        )
        self.clients = clients
        self.busy = False  # a request is being answered
        self.may_have_large_head = False
        self.source: asyncio.Transport | None = None  # whose bytes go to this client
        # Of the current request: its body, what is held back of its answer, and its transcript.
        self.body, self.answer, self.transcript = (clients.hold() for _ in range(3))
        self._input = clients.hold(LEAST_CONNECTION_BYTES)
        self._backlog: Backlog | None = None
        self._wire: asyncio.Transport | None = None  # aiohttp forgets it before it has drained
        self._on_refusal = on_refusal
        self._payload: StreamReader = EMPTY_PAYLOAD  # the body of the latest request
        self._head_bytes = self._head_lines = 0  # of an unfinished head
        self._head_weight = 0  # of the request last begun, which aiohttp keeps until the next
        self._has_short_heads = True  # so far. Such heads weigh nothing
        self._body_bytes = 0  # since the last good piece, or thrown away
        self._timer: clock.Timer | None = None
        clients.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert self.transport
        self._wire = self.transport
        # Writing is paused while any byte is unsent. TLS pauses at its limit, and not above it.
        self._wire.set_write_buffer_limits(int(not self._wire.can_write_eof()))
        self.clients.add(self)
        self._weigh_input()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._payload_parser is not None:  # a WebSocket
            return super().data_received(data)
        if self._close:
            self._body_bytes += len(data)
            return self.drop() if self._body_bytes > _LINGER_BYTES else None
        parsed, payload = self._request_count, self._payload
        in_head = payload.is_eof()
        if in_head and data and not self._head_bytes:
            data = tolerate(data)
            self._has_short_heads &= data.find(b"\r\n\r\n", 0, _SHORT_HEAD_BYTES) >= 0
        super().data_received(data)
        self._has_short_heads &= self._request_count <= parsed + in_head
        if self._request_count != parsed and self._messages:
            if self._head_bytes + len(data) > self._limits.header_bytes or not in_head:
                self.may_have_large_head = True
            self._payload, self._head_bytes, self._head_lines = self._messages[-1][1], 0, 0
            self._clear_timer()
            if not payload.is_eof():  # what aiohttp took for a request is an error in the chunks
                payload.set_exception(web.RequestPayloadError())
            if self._messages[0][1].is_eof() or self._request_in_progress:
                self.clients.idle.pop(self, None)
            elif self in self.clients.idle:
                self.clients.idle.restart(self)
        elif not in_head:
            self._note_body(len(data))
            if not self._messages:
                return None
        elif self._head_bytes or data.strip():
            if not self._head_bytes:
                self._set_timer(self._limits.send_seconds, self._head_is_late)
            self._head_bytes += len(data)
            self._head_lines += data.count(b"\n")
            if self._head_bytes > self._limits.header_bytes:
                return self._refuse(headers_too_large(self._limits))
        self._weigh_input()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this at each read of a body, and would run its parser for nothing."""
        if self._reading_paused:
            super().resume_reading(resume_parser)

    def begin_request(self, request: web.BaseRequest, limits: Limits) -> None:
        self.busy = True
        if limits is not self._limits:
            self._limits = limits
            self.body.limit = self.answer.limit = self.transcript.limit = limits.buffered_bytes
        if not self._has_short_heads or len(request.raw_headers) > _FEW_HEADERS:
            self._has_short_heads, self._head_weight = False, _weight_of(request._message)
            self._weigh_input()
        if not request.content.is_eof():
            self.clients.senders.restart(self)
        if self.may_have_large_head:
            size = sum(len(name) + len(value) + 4 for name, value in request.raw_headers)
            if len(request.raw_path) + size > self._limits.header_bytes:
                raise headers_too_large(self._limits)

    def end_request(self) -> None:
        self.busy = False
        self.clients.senders.pop(self, None)
        for hold in (self.body, self.answer, self.transcript):
            if hold.size:
                hold.release()

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        """The next request waits until this answer has left, and nothing of either is kept."""
        content = request.content
        is_done = type(resp) is Written and content.at_eof()
        if is_done and not (self._backlog or self._messages or self._upgraded):
            if self.transport:
                self.clients.idle.restart(self)
            return resp, False
        if is_unfinished := not content.is_eof():
            self._discard_input()
        if not content.at_eof() and not content.exception():
            content.read_nowait()
        resp, is_lost = await super().finish_response(request, resp, start_time)
        if self._backlog and not is_lost:
            await self._drain_helper()
        if self.transport and not (self._messages and self._messages[0][1].is_eof()):
            self.clients.idle.restart(self)
        if is_unfinished and self.transport:
            self._linger()
            await asyncio.sleep(_LINGER_SECONDS)
        return resp if type(resp) is Written else Written(bool(resp.keep_alive)), is_lost

    def read_from(self, source: asyncio.Transport | None) -> None:
        """It is read no faster than this client reads."""
        self.source = source
        if source and self._backlog and not source.is_closing():
            source.pause_reading()

    def count_unsent(self, size: int) -> None:
        """After a write of that size, while writing is paused."""
        if self._backlog and not self._backlog.add(size):
            self.read_from(self.source)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._payload_parser is None and self._wire and self in self.clients.open:
            self._backlog = Backlog(self._wire, self.clients.hold())
            self.clients.readers.restart(self)
            self.count_unsent(0)
            self.read_from(self.source)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._end_backlog()
        if self.source and not self.source.is_closing():
            self.source.resume_reading()

    async def shutdown(self, timeout: float | None = 15.0) -> None:
        """aiohttp would close the connection first, and the client could not be told why."""
        if self.busy and (handler := self._task_handler):
            handler.cancel()
            await asyncio.wait([handler], timeout=timeout)
        await super().shutdown(timeout)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, LineTooLong):
            refusal = headers_too_large(self._limits)
        elif status < 500:
            cause = (message or "").split("\n")[0].split(":")[0].rstrip(".")[:80]
            refusal = Refusal(status, "invalid_http", f"The request is not valid HTTP: {cause}.")
        else:
            refusal = internal_error(exc)
        self._on_refusal(refusal)
        response = refusal.response()
        response.force_close()
        return response

    # What `Clients` asks of one that may have to give way.

    def holds(self, account: Account) -> bool:
        is_held = any(h.size and h.account == account for h in (self.body, self.transcript))
        return is_held or (account == ANSWERS and self._backlog is not None)

    def has_read_more(self) -> bool:
        return bool(self._backlog and self._backlog.has_moved())

    def read_ahead(self) -> None:
        """Takes the rest of the answer while there is room, which frees its place at the engine."""
        has_room = self._backlog and self._backlog.add(0)
        if self.source and not self.source.is_closing():
            (self.source.resume_reading if has_room else self.source.pause_reading)()

    def refuse_body(self) -> None:
        self.clients.senders.pop(self)
        self.body.release()
        self._payload.set_exception(too_many_uploads(self._limits))

    def drop(self) -> None:
        if self._wire:
            if self._backlog:  # or the kernel would go on offering it what is left
                with contextlib.suppress(OSError):
                    sock = self._wire.get_extra_info("socket")
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            self._wire.abort()
        self._forget()

    def _forget(self) -> None:
        self._wire = None
        self._clear_timer()
        self._end_backlog()
        self.clients.forget(self)
        for hold in (self.body, self.answer, self.transcript, self._input):
            hold.release()

    def _end_backlog(self) -> None:
        if self._backlog:
            self._backlog.hold.release()
            self._backlog = None
            self.clients.readers.pop(self, None)

    def _note_body(self, size: int) -> None:
        self._body_bytes += size
        is_whole = self._payload.is_eof()
        if is_whole or self._body_bytes >= _GOOD_PIECE_BYTES:
            self._body_bytes = 0
            for line in (self.clients.idle, self.clients.senders):
                if is_whole:
                    line.pop(self, None)
                elif self in line:
                    line.restart(self)

    def _weigh_input(self) -> None:
        size = CONNECTION_BYTES + self._head_weight + len(self._message_tail)
        size += 2 * self._head_bytes + _HEADER_BYTES * self._head_lines
        if is_pipelined := len(self._messages) > (not self._request_in_progress):
            size += _READ_BYTES + sum(_weight_of(m) + p.total_bytes for m, p in self._messages)
        if size == self._input.size or not self._wire or self._input.force(CONNECTIONS, size):
            return
        if is_pipelined and self._request_in_progress and self.transport:
            self._discard_input()  # a client that pipelines must be ready to send those again

    def _discard_input(self) -> None:
        self._close, self._parser = True, None
        self._messages.clear()
        self._head_bytes = self._head_lines = self._body_bytes = 0
        self._weigh_input()

    def _linger(self) -> None:
        """Closing with bytes unread would reset the connection, and could lose the answer."""
        if self.transport and not self.transport.is_closing():
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.transport.resume_reading()

    def _head_is_late(self) -> None:
        if self._request_in_progress:
            self._set_timer(self._limits.send_seconds, self._head_is_late)
        else:
            self._refuse(too_slow(self._limits))

    def _refuse(self, refusal: Refusal) -> None:
        """Answers a request that aiohttp has not finished parsing."""
        self._on_refusal(refusal)
        if self._request_in_progress or self._messages:
            self.force_close()  # it is pipelined, and the line is not free for an answer
        elif self.transport:
            self.transport.write(as_last_answer(refusal))
            self._discard_input()
            self._linger()
            self._set_timer(2, self.force_close)

    def _set_timer(self, seconds: float, action: Callable[[], Any]) -> None:
        self._clear_timer()
        self._timer = clock.Timer(seconds, action)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
