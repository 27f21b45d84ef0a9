"""The calls that one lease is used for: a prefill, an answer, and those that prepare a resume."""

import json
import time
from collections.abc import Awaitable, Callable

import msgspec
import orjson
from msgspec import Struct
from msgspec.structs import astuple, replace

from ...routing.outcome import End
from .. import clock
from ..cluster.queues import Ticket
from ..dialects.chat import Tokens
from ..errors import unavailable
from ..server import headers
from ..stream.held_error import HeldError
from ..stream.notes import has_notes
from ..stream.relay import Relay
from ..stream.resume.resumption import Delivery, Resumption
from ..stream.resume.seam import Seam
from ..stream.resume.shapes import CannotResume, Json
from ..upstream.buffer import Buffer
from ..upstream.call import Call, Message, Report
from ..upstream.endpoint import Endpoint
from .prepare import adapter_header, for_lease
from .state import Request

_TOKENIZE_SECONDS = 10.0
_EXPLAINED_REPLICAS = 16
_RETRY_REASONS = {End.ERROR: "engine_error", End.REFUSED: "engine_error", End.FULL: "replica_full"}


class _CallFailed(Exception):
    def __init__(self, end: End) -> None:
        self.end = end


class Result(Report):
    """The report of the last call, and what its answer gave the client."""

    retries: tuple[str, ...] = ()  # Why it was a retry, or took one, as the metric names that.
    has_output: bool = False
    adapter_digest: bytes | None = None
    usage: Tokens | None = None  # It is set if the engine computed an answer.
    held_error: HeldError | None = None
    cannot_resume: str = ""


class Attempt(Struct, eq=False):
    _request: Request
    _ticket: Ticket
    _endpoint: Endpoint
    _on_output: Callable[[], None]
    _can_move: Callable[[], Awaitable[bool]]

    async def run(self) -> Result:
        request, resumption = self._request, self._request.resumption
        if resumption and resumption.has_events:
            return await self._resume(resumption)
        seam = Seam.after_opening(request.writer.tail) if request.has_only_opening else None
        plain = Delivery(request.path, request.body, b"", seam)
        result, _ = await self._relay(resumption.from_start(seam) if resumption else plain)
        if last := request.history.last:
            result.retries += (_RETRY_REASONS.get(last, "replica_failed"),)
        return result

    async def prefill(self) -> Result:
        """The client gets nothing of its one token."""
        request, buffer = self._request, Buffer()
        assert request.message
        message = replace(request.message, body=for_lease(request, request.body))
        call = self._call(buffer, request.is_suspect)
        result = Result(*astuple(await call.run(message)))
        if result.end is End.ANSWERED:
            result.usage = request.route.dialect.usage(bytes(buffer.body))
        return result

    async def _resume(self, resumption: Resumption) -> Result:
        endpoint, now = self._endpoint, time.monotonic()
        try:
            step = await resumption.next_request(self._ask)
        except _CallFailed as failure:
            return Result(endpoint, now, failure.end)
        except CannotResume as why:
            return Result(endpoint, now, cannot_resume=str(why))
        if isinstance(step, bytes):
            self._request.writer.write(step, True)
            return Result(endpoint, now, End.ANSWERED, retries=("resumed",))
        result, relay = await self._relay(step)
        if not (head := relay.head):
            return result
        is_replay = isinstance(step.splice, Seam) and step.splice.is_replay
        if relay.has_other_adapter:
            result.cannot_resume = "its adapter's files have changed since it began"
        elif step.splice and is_replay and result.end is End.REFUSED and not has_notes(head):
            # An engine that cannot replay takes the notes for a bad body. Another way may do.
            step.splice.has_diverged, result.end = True, End.DIVERGED
            result.error = result.held_error = None
        elif head.status == 200 and result.end is not End.DIVERGED:
            result.retries += ("resumed",)
        return result

    async def _relay(self, delivery: Delivery) -> tuple[Result, Relay]:
        request, ticket, writer = self._request, self._ticket, self._request.writer
        assert request.message
        lines = request.message.headers + delivery.headers + adapter_header(ticket.model)
        message = Message(
            delivery.path, for_lease(request, delivery.body), lines, request.message.query
        )
        writer.is_foreign = self._endpoint.provider is not None
        own, writes_before = self._own_headers(), writer.writes
        relay = Relay(
            writer,
            writer.client.answer,
            request.route.dialect,
            own,
            self._on_output,
            delivery.splice,
            bool(ticket.fallbacks) and not writer.status,
            request.adapter_digest,
        )
        result = Result(*astuple(await self._call(relay, request.is_suspect).run(message)))
        result.has_output, head = relay.has_output, relay.head
        if head and (provider := self._endpoint.provider):
            is_of_route = bool(request.model_route)
            if refusal := provider.hear(request.path, head, is_of_route):
                raise refusal
            # It may not know a field that our engines do, and those will still take the request.
            if result.end is End.REFUSED and ticket.fallbacks:
                raise unavailable(
                    "model_unavailable", f"{provider.model.name} refuses the request."
                )
        if result.was_sent_twice:
            result.retries = ("stale_connection",)
        if result.end is End.ANSWERED and writer.status < 400:
            result.usage = self._usage(bool(delivery.splice), writer.writes - writes_before)
        elif head:
            result.adapter_digest = head.fields.get(headers.ADAPTER_DIGEST)
            if result.error and relay.error is not None:
                id = self._endpoint.entry.id
                result.held_error = HeldError(id, head, own, relay.error, writer.writes)
        return result, relay

    async def _ask(self, path: str, document: Json) -> Json:
        model, buffer = self._ticket.model, Buffer()
        if model.order:  # The adapter need not be loaded here yet, and has its base's tokenizer.
            document = document | {"model": model.base}
        message = Message(
            path, [json.dumps(document).encode()], b"Content-Type: application/json\r\n"
        )
        try:
            async with clock.timeout(_TOKENIZE_SECONDS):
                report = await self._call(buffer, False).run(message)
        except TimeoutError:
            raise _CallFailed(End.UNSENT) from None
        if report.end is End.REFUSED and report.error:
            raise CannotResume(f"{self._endpoint.entry.id} answers {report.error.status} on {path}")
        if report.end is not End.ANSWERED:
            raise _CallFailed(report.end if report.error else End.UNSENT)
        answer: Json = orjson.loads(buffer.body)
        return answer

    def _call(self, sink: Relay | Buffer, is_suspect: bool) -> Call:
        ticket, moves = self._ticket, self._request.history.moves
        is_last = len(ticket.model.serving) <= 1
        is_streamed = ticket.streamed and type(sink) is Relay
        return Call(self._endpoint, sink, is_streamed, is_last, is_suspect, moves, self._can_move)

    def _usage(self, is_resumed: bool, events: int) -> Tokens:
        """For the router, which needs to know what this one replica has computed."""
        writer = self._request.writer
        told = (
            writer.meter.tokens if writer.meter else self._request.route.dialect.usage(writer.tail)
        )
        if told and told.completion and not is_resumed:
            return told
        told = told or Tokens(0, 0, 0)
        return Tokens(0 if is_resumed else told.prompt, told.cached, told.completion or events)

    def _own_headers(self) -> bytes:
        request = self._request
        id = request.id.encode(errors="surrogateescape")
        values = id, self._endpoint.raw_id, self._ticket.model.raw_name
        own = b"x-request-id: %b\r\nx-warmgate-replica: %b\r\nx-warmgate-model: %b\r\n" % values
        for name in request.route.dialect.id_headers[1:]:
            own += b"%b: %b\r\n" % (name.encode(), id)
        if origins := request.settings.cors_origins:
            own += headers.encode(headers.cors(request.http, origins))
        if request.permit:
            own += request.permit.headers
        if request.tenant.admin and "x-warmgate-explain" in request.http.headers:
            own += b"x-warmgate-decision: %b\r\n" % _explain(request)
        return own


def _explain(request: Request) -> bytes:
    lease = request.lease
    assert lease
    chosen = lease.replica.id
    weighed = sorted(lease.candidates, key=lambda c: (c.id != chosen, -c.cached_tokens))
    rows = [
        {k: v if isinstance(v, str) else round(v) for k, v in msgspec.structs.asdict(c).items()}
        for c in weighed[:_EXPLAINED_REPLICAS]
    ]
    tokens = round(lease.size / lease.replica.scale.bytes_per_token)
    wait = {"queue_seconds": round(request.queued, 3), "waited_for": request.waited_for or None}
    return orjson.dumps({"chosen": chosen, "prompt_tokens": tokens, **wait, "candidates": rows})
