"""Gets a request a place at an endpoint: at once, or after its turn in the queue."""

import asyncio
import time
from collections import defaultdict

from ...routing.balance.router import Router
from ..cluster.catalog import Catalog
from ..cluster.queues import Queues, Ticket
from ..errors import Refusal, over_limit
from ..upstream.endpoint import Endpoint
from .probation import Probation, banned, digest_of
from .state import Request


class Admission:
    def __init__(self, catalog: Catalog, queues: Queues, router: Router, seed: int) -> None:
        self._catalog, self._queues, self._router, self._seed = catalog, queues, router, seed
        self._probations: defaultdict[str, Probation] = defaultdict(Probation)  # by base model

    def enter(self, request: Request, ticket: Ticket) -> int | None:
        """Counts it against its model. Returns its body's digest, while any body has strikes."""
        base, strikes = ticket.model.base, self._router.strikes
        if not request.hold.take(base, request.body_bytes):
            what = f"The requests for {base} fill the gateway's buffer"
            raise over_limit(429, what, "buffered_bytes", request.settings.limits.buffered_bytes)
        self._queues.arrivals[base] += 1
        if not strikes.by_body:
            return None
        strikes.expire(request.started)
        return digest_of(request.path, request.body, self._seed)

    async def screen(self, request: Request, ticket: Ticket) -> bool:
        """Whether it is suspected of killing engines. If so, it has now waited for its turn."""
        strikes, digest = self._router.strikes, request.digest
        assert digest is not None
        is_suspect = strikes.is_suspect(digest, now := time.monotonic())
        if is_suspect and not strikes.is_banned(digest, now):
            last_sent, deaths = request.sent_at or request.started, request.history.failures
            await self._probations[ticket.model.base].take_turn(ticket, last_sent, deaths)
        if strikes.is_banned(digest, time.monotonic()):
            raise banned()
        return is_suspect

    def try_now(self, ticket: Ticket) -> Endpoint | None:
        has_place = not ticket.is_retry and self._queues.try_now(ticket, time.monotonic())
        return self._endpoint(ticket) if has_place else None

    async def wait(self, request: Request, ticket: Ticket) -> Endpoint:
        if request.history.pause:
            await asyncio.sleep(request.history.pause)
        try:
            while not (endpoint := self._endpoint(ticket)):
                self.release(ticket, 0)  # if its endpoint left the table as its turn came
                await self._queues.wait(ticket)
        except Refusal as refusal:
            has_no_replica = refusal.status == 503 or ticket.was_held
            if request.writer.status or (has_no_replica and request.history.failures):
                raise replica_failed(request, "No other replica could take it over.") from None
            raise
        return endpoint

    def first_token(self, request: Request, ticket: Ticket, now: float) -> None:
        if ticket.flight and ticket.streamed and request.writer.is_stream:
            self._router.first_token(ticket.flight, now)
            self._queues.wake()
        if self._probations:
            self._probations[ticket.model.base].end_turn(ticket)

    def release(self, ticket: Ticket, reply_bytes: int) -> None:
        self._queues.release(ticket, reply_bytes, time.monotonic())
        if self._probations:
            self._probations[ticket.model.base].end_turn(ticket)

    def _endpoint(self, ticket: Ticket) -> Endpoint | None:
        replica = ticket.flight and ticket.flight.replica
        endpoint = self._catalog.endpoints.get(replica.url) if replica else None
        return endpoint if endpoint and endpoint.replica is replica else None


def replica_failed(request: Request, detail: str) -> Refusal:
    name = request.failed_at.entry.id if request.failed_at else request.replica
    message = f"The replica {name} failed before it had finished its answer. {detail}"
    return Refusal(502, "replica_failed", message)
