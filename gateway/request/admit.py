"""Gets a request a lease on an endpoint, at once or after its turn in the queue."""

import asyncio
import time
from collections import defaultdict

from msgspec.structs import replace

from ...routing.balance.router import Router
from ..cluster.catalog import Catalog
from ..cluster.queues import Queues, Ticket
from ..dialects.chat import Tokens
from ..errors import Refusal, over_limit
from ..stream.meter import Meter
from ..upstream.endpoint import Endpoint
from .probation import Probation, banned, digest_of
from .state import Request

OUT_OF_PATIENCE = "fallback_after_seconds_exceeded"


class Admission:
    def __init__(self, catalog: Catalog, queues: Queues, router: Router, seed: int) -> None:
        self.waiting = 0
        self._catalog, self._queues, self._router, self._seed = catalog, queues, router, seed
        self._probations: defaultdict[str, Probation] = defaultdict(Probation)  # By base model.

    def enter(self, request: Request, base: str) -> None:
        """Counts it against a model."""
        if not request.hold.take(base, request.body_bytes):
            what = f"The requests for {base} fill the gateway's buffer"
            raise over_limit(429, what, "buffered_bytes", request.settings.limits.buffered_bytes)
        self._queues.arrivals[base] += 1
        if self._router.suspects.by_body:
            self._router.suspects.expire(request.started)
            # A body that has killed one model's engine stays suspect at the next.
            request.digest = request.digest or digest_of(request.path, request.body, self._seed)

    async def screen(self, request: Request, base: str) -> bool:
        """Whether it is suspected of killing engines. If so, it has now waited for its turn."""
        suspects, digest = self._router.suspects, request.digest
        assert digest is not None
        is_suspect = suspects.is_suspect(digest, now := time.monotonic())
        if is_suspect and not suspects.is_banned(digest, now):
            last_sent, deaths = request.sent_at or request.started, request.history.failures
            await self._probations[base].take_turn(request, last_sent, deaths)
        if suspects.is_banned(digest, time.monotonic()):
            raise banned()
        return is_suspect

    def try_now(self, request: Request, ticket: Ticket) -> Endpoint | None:
        if not (ticket.is_retry or request.lease):
            request.lease = self._queues.scheduler.try_now(ticket, time.monotonic())
        return self._endpoint(request)

    async def wait(self, request: Request) -> Endpoint:
        started = time.monotonic()
        self.waiting += 1
        try:
            if request.history.pause:
                await asyncio.sleep(request.history.pause)
            while not (endpoint := self._endpoint(request)):
                self.release(request, 0)  # Its endpoint may have left the table as its turn came.
                await self._take_turn(request)
            return endpoint
        finally:
            self.waiting -= 1
            request.queued += time.monotonic() - started

    def hand_over(self, request: Request, ticket: Ticket, usage: Tokens | None) -> None:
        """Its prefill is done. It gets a lease for the answer."""
        lease = request.lease
        assert lease
        request.prefilled_at = request.prefilled_at or lease.replica.id
        if usage and usage.prompt:
            if lease.uncached_bytes:
                lease.note_found(usage.cached / usage.prompt)
            meter = request.writer.meter = request.writer.meter or Meter(request.route.dialect)
            if meter.most_cached is None or usage.cached < meter.most_cached:
                meter.most_cached = usage.cached
        request.lease = self._queues.scheduler.hand_over(ticket, lease, time.monotonic())
        self._queues.wake()

    def first_token(self, request: Request, now: float) -> None:
        if request.lease and request.lease.streamed and request.writer.is_stream:
            self._router.first_token(request.lease, now)
            self._queues.wake()
        for probation in self._probations.values():
            probation.end_turn(request)

    def release(self, request: Request, reply_bytes: int) -> None:
        if lease := request.lease:
            request.lease = None
            self._queues.release(lease, reply_bytes, time.monotonic())
        for probation in self._probations.values():
            probation.end_turn(request)

    async def _take_turn(self, request: Request) -> None:
        assert request.ticket
        one = self._queues.enqueue(request.ticket)
        has_to_wait = not one.lease
        try:
            await self._queues.wait(one, request.ticket, request.path)
        finally:
            request.lease, model = one.lease, self._catalog.latest(request.ticket.model)
            request.ticket = replace(request.ticket, was_held=one.was_held, model=model)
            if has_to_wait and one.cause:
                request.waited_for = one.cause
        if one.refused:
            refusal = self._queues.refusal(one, model)
            has_no_replica = refusal.status == 503 or one.was_held
            if request.writer.status or (has_no_replica and request.history.failures):
                raise replica_failed(request, "No other replica could take it over.")
            raise refusal
        if not one.lease:
            raise Refusal(429, OUT_OF_PATIENCE, f"Every replica of {model.base} is busy.")

    def _endpoint(self, request: Request) -> Endpoint | None:
        replica = request.lease and request.lease.replica
        endpoint = self._catalog.endpoints.get(replica.url) if replica else None
        return endpoint if endpoint and endpoint.replica is replica else None


def replica_failed(request: Request, detail: str) -> Refusal:
    name = request.failed_at.entry.id if request.failed_at else request.replica
    message = f"The replica {name} failed before it had finished its answer. {detail}"
    return Refusal(502, "replica_failed", message)
