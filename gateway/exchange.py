"""One request's way from admission to the end of its answer."""

import asyncio
import re
import time
from typing import TYPE_CHECKING

import msgspec
import orjson
from aiohttp import web

from . import headers
from .admission import Ticket
from .errors import Refusal
from .record import Record
from .relay import CLOSED, KEPT_ALIVE, Relay
from .routes import Route
from .upstream import UpstreamConnection
from .watch import describe_failure, is_our_own_shortage

if TYPE_CHECKING:
    from .app import Gateway

# A body that took two engines down with it is not offered to a third.
_MAX_DELIVERIES = 2
_EXPLAINED_REPLICAS = 16
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?(\d{1,12})')
_REPLY_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d{1,12})')


class Exchange:
    __slots__ = (
        *("_backend", "_body", "_deliveries", "_gateway", "_held_bytes", "_record", "_relay"),
        *("_request", "_route", "_ticket"),
    )

    def __init__(
        self,
        gateway: "Gateway",
        request: web.BaseRequest,
        route: Route,
        body: list[bytes],
        ticket: Ticket,
        relay: Relay,
        record: Record,
    ) -> None:
        self._gateway = gateway
        self._request = request
        self._route = route
        self._body = body
        self._ticket = ticket
        self._relay = relay
        self._record = record
        self._held_bytes = 0
        self._deliveries = 0

    async def run(self) -> web.StreamResponse:
        gateway, ticket, relay, record = self._gateway, self._ticket, self._relay, self._record
        gateway.admission.hold_bytes(ticket.model.base, record.body_bytes, gateway.limits)
        self._held_bytes = record.body_bytes
        try:
            while not await self._attempt():
                if relay.committed:
                    record.outcome = "broken"
                    relay.break_off(self._failure().event(self._route.dialect, relay.writes))
                    break
                if self._deliveries >= _MAX_DELIVERIES:
                    raise self._failure()
                self._count_retry("replica_failed")
        finally:
            self._drop_body()
            record.status = relay.status if relay.committed else 0
        return KEPT_ALIVE if relay.keep_alive else CLOSED

    async def _attempt(self) -> bool:
        """Takes a place at one replica, and gives it back however the attempt ends."""
        gateway, ticket = self._gateway, self._ticket
        reply_bytes = 0
        try:
            if not gateway.admission.try_now(ticket, time.monotonic()):
                await self._queue()
            assert ticket.flight
            ticket.avoid += (ticket.flight.replica,)
            backend = gateway.fleet.backends.get(ticket.flight.replica.url)
            if backend is None:  # it left the table as our turn came
                return False
            self._backend = backend
            self._record.replica = backend.entry.id
            whole, delivered = await self._deliver()
            if whole:
                reply_bytes = self._learn_from_answer()
            elif delivered:
                self._deliveries += 1
                backend.check_now.set()
            return whole
        finally:
            gateway.admission.release(ticket, reply_bytes, time.monotonic())

    async def _deliver(self) -> tuple[bool, bool]:
        """Whether the answer came whole, and whether the engine may have seen the request."""
        if reused := self._backend.pool.take():
            whole = await self._send(reused)
            if whole or reused.answered:
                return whole, True
            self._count_retry("stale_connection")  # the engine closed it as we took it
        if fresh := await self._connect():
            return await self._send(fresh), True
        return False, reused is not None

    async def _queue(self) -> None:
        started = time.monotonic()
        try:
            await self._gateway.admission.wait(self._ticket, self._gateway.limits)
        except Refusal as refusal:
            if refusal.status == 503 and self._deliveries:
                raise self._failure() from None
            raise
        finally:
            self._record.queued += time.monotonic() - started

    async def _connect(self) -> UpstreamConnection | None:
        try:
            return await self._backend.pool.connect()
        except OSError as error:
            if is_our_own_shortage(error):
                message = f"The gateway cannot open another connection: {error.strerror}."
                raise Refusal(503, "overloaded", message, headers={"Retry-After": "1"}) from None
            problem, gone = describe_failure(error)
            # The last replica gets the benefit of the doubt, or its whole queue would fail.
            if gone or len(self._ticket.model.serving) > 1:
                self._gateway.fleet.mark_down(self._backend, problem, cache_lost=gone)
            self._backend.check_now.set()
            return None

    async def _send(self, connection: UpstreamConnection) -> bool:
        request, backend, record = self._request, self._backend, self._record
        request_id = record.request_id.encode(errors="surrogateescape")
        query = request.raw_path.partition("?")[2]
        target = f"{self._route.path}?{query}" if query else self._route.path
        head = b"POST %b%b HTTP/1.1\r\n%b%bContent-Length: %d\r\nx-request-id: %b\r\n\r\n" % (
            backend.raw_prefix,
            target.encode(errors="surrogateescape"),
            backend.raw_headers,
            headers.to_engine(request.raw_headers),
            record.body_bytes,
            request_id,
        )
        own = b"x-request-id: %b\r\nx-warmgate-replica: %b\r\n" % (request_id, backend.raw_id)
        for name, value in record.cors.items():
            own += f"{name}: {value}\r\n".encode()
        if "x-warmgate-explain" in request.headers:
            own += b"x-warmgate-decision: %b\r\n" % self._explain()
        done: asyncio.Future[bool] = self._relay.start(
            connection, [head, *self._body], own, self._on_first_bytes
        )
        try:
            return await done
        finally:
            self._relay.stop()

    def _on_first_bytes(self) -> None:
        now, ticket = time.monotonic(), self._ticket
        self._record.first_byte = now
        if ticket.flight and ticket.streamed and self._relay.status == 200:
            self._gateway.router.first_token(ticket.flight, now)
        self._drop_body()

    def _drop_body(self) -> None:
        self._gateway.admission.free_bytes(self._ticket.model.base, self._held_bytes)
        self._held_bytes = 0
        self._body.clear()

    def _learn_from_answer(self) -> int:
        """Returns the reply's size in the engine's cache, or 0 if the request left nothing."""
        status, prompt = self._relay.status, self._ticket.prompt
        if status >= 400:
            self._record.outcome = "engine_error" if status >= 500 else "engine_refused"
            return 0
        self._record.outcome = "ok"
        scale, tail = self._backend.replica.scale, self._relay.tail()
        if prompt.is_text and (found := _PROMPT_TOKENS.search(tail)):
            scale.learn(prompt.size, int(found[1]))
        found = _REPLY_TOKENS.search(tail)
        return int((int(found[1]) if found else self._relay.writes) * scale.bytes_per_token) or 1

    def _explain(self) -> bytes:
        chosen, ticket = self._backend.entry.id, self._ticket
        weighed = sorted(ticket.weighed, key=lambda c: (c.id != chosen, -c.cached_tokens))
        rows = [
            {k: v if isinstance(v, str) else round(v) for k, v in msgspec.structs.asdict(c).items()}
            for c in weighed[:_EXPLAINED_REPLICAS]
        ]
        tokens = round(ticket.prompt.size / self._backend.replica.scale.bytes_per_token)
        return orjson.dumps({"chosen": chosen, "prompt_tokens": tokens, "candidates": rows})

    def _count_retry(self, reason: str) -> None:
        self._record.retries += 1
        self._gateway.metrics.retries.labels(self._ticket.model.name, reason).inc()

    def _failure(self) -> Refusal:
        message = f"The replica {self._backend.entry.id} failed before it had finished its answer."
        return Refusal(502, "replica_failed", message)
