"""One request at one endpoint: it is sent, its answer is relayed, and a result says how it went."""

import json
import time
from collections.abc import Awaitable, Callable

import msgspec
import orjson
from msgspec import Struct, field

from ...routing.health import Failed, Verdict, judge
from ...routing.retry import End
from .. import clock
from ..cluster.queues import Ticket
from ..dialects.chat import Tokens
from ..errors import unavailable
from ..server import headers
from ..stream.held_error import HeldError
from ..stream.notes import has_notes
from ..stream.relay import Relay
from ..stream.resume.resumption import Delivery
from ..stream.resume.seam import Seam
from ..stream.resume.shapes import CannotResume, Json
from ..upstream.connection import UpstreamConnection
from ..upstream.endpoint import Endpoint
from ..upstream.pool import describe_failure, is_our_own_shortage
from .state import Request

# A kept connection that closes later than this after a request was not closed for being idle.
STALE_SECONDS = 0.5
_TOKENIZE_SECONDS = 10.0
_EXPLAINED_REPLICAS = 16
_RETRY_REASONS = {End.ERROR: "engine_error", End.REFUSED: "engine_error", End.FULL: "replica_full"}

CanMove = Callable[[Request, Ticket, Endpoint], Awaitable[bool]]


class _EngineError(Exception):
    pass


class Result(Struct, gc=False):
    endpoint: Endpoint
    sent_at: float
    end: End = End.UNSENT
    retries: tuple[str, ...] = ()  # why it was a retry, or took one, as the metric names that
    has_output: bool = False
    adapter_digest: bytes | None = None
    usage: Tokens | None = None  # if it computed an answer
    error: HeldError | None = None
    cannot_resume: str = ""  # why not
    seconds: float = 0.0  # until it failed
    was_delivered: bool = False
    was_alone: bool = False  # at the endpoint, when it failed
    was_only_suspect: bool = False

    @property
    def is_adapters_fault(self) -> bool:
        return self.error is not None and self.error.is_of_adapter


class Attempt(Struct, eq=False):
    _request: Request
    _ticket: Ticket
    _endpoint: Endpoint
    _can_move: CanMove
    quiet_since: float = field(default_factory=clock.awake)
    is_suspect: bool = False
    _relay: Relay | None = None
    _polled_writes: int = 0

    async def run(self, on_output: Callable[[], None]) -> Result:
        request, endpoint = self._request, self._endpoint
        result = Result(endpoint, time.monotonic())
        endpoint.running.add(self)
        try:
            # A replica that was dead or silent already must not count against a suspect.
            self.is_suspect = request.is_suspect and await endpoint.works()
            if request.resumption and request.resumption.has_events:
                await self._resume(result, on_output)
            else:
                if last := request.history.last:
                    result.retries = (_RETRY_REASONS.get(last, "replica_failed"),)
                await self._deliver(result, self._from_start(), on_output)
            if result.end is not End.ANSWERED:
                requests, suspects = endpoint.count_at_failure(time.monotonic())
                result.was_alone = requests == 1
                result.was_only_suspect = self.is_suspect and suspects == 1
            return result
        finally:
            endpoint.running.discard(self)
            if self._relay:
                self._relay.stop()

    def _from_start(self) -> Delivery:
        request = self._request
        seam = Seam.after_opening(request.writer.tail) if request.has_only_opening else None
        if request.resumption:
            return request.resumption.from_start(seam)
        return Delivery(request.path, request.body, b"", seam)

    async def _resume(self, result: Result, on_output: Callable[[], None]) -> None:
        assert self._request.resumption
        try:
            step = await self._request.resumption.next_request(self._ask)
        except OSError:
            return
        except _EngineError:
            result.end = End.ERROR
            return
        except CannotResume as why:
            result.cannot_resume = str(why)
            return
        if isinstance(step, bytes):
            self._request.writer.write(step, True)
            result.end, result.retries = End.ANSWERED, ("resumed",)
            return
        await self._deliver(result, step, on_output)
        if not (self._relay and (head := self._relay.head)):
            return
        is_replay = isinstance(step.splice, Seam) and step.splice.is_replay
        if self._relay.has_other_adapter:
            result.cannot_resume = "its adapter's files have changed since it began"
        elif step.splice and is_replay and result.end is End.REFUSED and not has_notes(head):
            # An engine that cannot replay takes the notes for a bad body. Another way may do.
            step.splice.has_diverged, result.end, result.error = True, End.DIVERGED, None
        elif head.status == 200 and result.end is not End.DIVERGED:
            result.retries += ("resumed",)

    async def _deliver(
        self, result: Result, delivery: Delivery, on_output: Callable[[], None]
    ) -> None:
        request, writer, own = self._request, self._request.writer, self._own_headers()
        body, splice = delivery.body, delivery.splice
        request_head = self._head(delivery.path, delivery.headers, sum(map(len, body)))
        reused, writes_before = self._endpoint.pool.take(), writer.writes
        dialect, may_fall_back = request.route.dialect, bool(self._ticket.fallbacks)
        may_fall_back &= not writer.status
        while connection := reused or await self._connect():
            hold, digest = writer.client.answer, request.adapter_digest
            self._relay = relay = Relay(
                writer, hold, dialect, own, on_output, splice, may_fall_back, digest
            )
            sent_at = time.monotonic()
            result.end = await relay.start(connection, [request_head, *body])
            if result.end is End.ANSWERED:
                break
            result.seconds, close = time.monotonic() - sent_at, relay.close
            result.was_delivered = not close or close.was_delivered
            if not (reused and close and not close.has_answered and result.seconds < STALE_SECONDS):
                break
            reused, result.retries = None, (*result.retries, "stale_connection")
        else:
            return
        head = relay.head
        result.has_output = relay.first_output > 0
        result.adapter_digest = head.fields.get(headers.ADAPTER_DIGEST) if head else None
        if result.end is End.ANSWERED and writer.status < 400:
            told = writer.meter.tokens if writer.meter else request.route.dialect.usage(writer.tail)
            if splice or not (told and told.completion):
                told = told or Tokens(0, 0, 0)
                reply_tokens = told.completion or writer.writes - writes_before
                told = Tokens(0 if splice else told.prompt, told.cached, reply_tokens)
            result.usage = told
        elif result.end is End.ERROR and head and relay.error is not None:
            result.error = HeldError(head, own, relay.error, writer.writes)
            if not result.has_output:
                result.end = result.error.end(
                    self._endpoint.has_work_older_than(2 * result.seconds)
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
            is_sure = is_gone or len(self._ticket.model.serving) > 1
            self._endpoint.tell(Failed(problem, is_gone, is_sure))
            return None

    async def _ask(self, path: str, document: Json) -> Json:
        endpoint, model = self._endpoint, self._ticket.model
        if model.order:  # it need not be loaded here yet, and has its base's tokenizer
            document = document | {"model": model.base}
        status, page = await endpoint.ask(path, _TOKENIZE_SECONDS, json.dumps(document).encode())
        if status >= 500 or status == 429:
            raise _EngineError
        if status != 200:
            raise CannotResume(f"{endpoint.entry.id} answers {status} on {path}")
        answer: Json = orjson.loads(page)
        return answer

    def _head(self, path: str, more_headers: bytes, length: int) -> bytes:
        http, endpoint = self._request.http, self._endpoint
        passed = headers.to_engine(http.raw_headers, self._request.engine_priority)
        passed += self._request.guard_headers
        if order := self._ticket.model.order:
            passed += b"x-warmgate-adapter: %b\r\n" % order.encode()
        query = http.raw_path.partition("?")[2]
        return b"POST %b%b HTTP/1.1\r\n%b%bContent-Length: %d\r\nx-request-id: %b\r\n\r\n" % (
            endpoint.raw_prefix,
            (f"{path}?{query}" if query else path).encode(errors="surrogateescape"),
            endpoint.raw_headers + more_headers,
            passed,
            length,
            self._request.id.encode(errors="surrogateescape"),
        )

    def _own_headers(self) -> bytes:
        request = self._request
        id = request.id.encode(errors="surrogateescape")
        values = id, self._endpoint.raw_id, self._ticket.model.raw_name
        own = b"x-request-id: %b\r\nx-warmgate-replica: %b\r\nx-warmgate-model: %b\r\n" % values
        if origins := request.settings.cors_origins:
            own += headers.encode(headers.cors(request.http, origins))
        if request.permit:
            own += request.permit.headers
        if self._ticket.is_explained:
            decision = _explain(self._ticket, self._endpoint, request.queued)
            own += b"x-warmgate-decision: %b\r\n" % decision
        return own

    # The rest is what the endpoint's watcher asks of a request that runs there.

    @property
    def has_output(self) -> bool:
        return bool(self._relay and self._relay.first_output)

    @property
    def is_streamed(self) -> bool:
        return self._ticket.streamed or self._request.writer.is_stream

    @property
    def _later_writes(self) -> int:
        """A first event proves nothing: a server can open a stream without its engine."""
        first = self._relay.first_output if self._relay else 0
        return first and self._request.writer.writes - first

    def poll(self, now: float) -> bool:
        has_moved = self._later_writes > self._polled_writes
        # Behind a slow reader, the engine may long be done.
        if has_moved or self._request.writer.client.writing_paused:
            self.quiet_since, self._polled_writes = now, self._later_writes
        return has_moved

    async def reconsider(self, is_sure: bool) -> None:
        request, endpoint = self._request, self._endpoint
        has_flowed, moves, now = self._later_writes > 0, request.history.moves, clock.awake()
        verdict = judge(endpoint.health, now, has_flowed=has_flowed, moves=moves, is_sure=is_sure)
        may_move = verdict is Verdict.MOVE and await self._can_move(request, self._ticket, endpoint)
        # It may have ended while it was asked whether it could move.
        if (may_move or verdict is Verdict.GIVE_UP) and self._relay and self in endpoint.running:
            self._relay.leave()


def _explain(ticket: Ticket, endpoint: Endpoint, queued: float) -> bytes:
    chosen = endpoint.entry.id
    weighed = sorted(ticket.weighed, key=lambda c: (c.id != chosen, -c.cached_tokens))
    rows = [
        {k: v if isinstance(v, str) else round(v) for k, v in msgspec.structs.asdict(c).items()}
        for c in weighed[:_EXPLAINED_REPLICAS]
    ]
    tokens = round(ticket.prompt.size / endpoint.replica.scale.bytes_per_token)
    wait = {"queue_seconds": round(queued, 3), "waited_for": ticket.cause}
    return orjson.dumps({"chosen": chosen, "prompt_tokens": tokens, **wait, "candidates": rows})
