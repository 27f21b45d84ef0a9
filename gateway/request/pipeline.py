"""A request's way: authenticate, read, resolve, (admit, attempt, decide) until done, finish.

A phase gets what it needs and returns a value, or raises a `Refusal`.
"""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from msgspec import Raw

from ...routing.protocol.tenants import RANK, Tenant
from ...routing.retry import End, Step
from ..cluster.adapters import Adapters
from ..cluster.catalog import Catalog
from ..cluster.descriptors import Descriptors
from ..cluster.queues import Ticket
from ..cluster.quotas import Quotas
from ..dialects.responses import Responses
from ..errors import Refusal, unavailable
from ..observe.record import Fallback, outcome_of_answer, outcome_of_refusal
from ..server import headers
from ..server.buffers import KEPT
from ..server.connection import Written
from ..server.keys import Keys
from ..server.refusals import internal_error
from ..stream.keep_alive import KeepAlive
from ..stream.meter import Meter
from ..stream.resume.resumption import Resumption
from ..stream.writer import Writer
from ..upstream.endpoint import Endpoint
from .admit import Admission, replica_failed
from .attempt import Attempt, Result
from .authenticate import authenticate
from .count import count, usage_changes
from .decide import Decider, Decision
from .fall_back import fall_back
from .finish import Finisher
from .media_hosts import check_hosts
from .priority import engine_priority, priority_changes, priority_of
from .private_cache import salt_changes, salt_of
from .read import Reader
from .resolve import Target, renaming, resolve, ticket_for
from .rewrite import rewrite_form, rewrite_json
from .state import Request
from .steering import check_steering
from .stored import StoredResponses
from .summary import Summary

_KEPT_ALIVE, _CLOSED = Written(True), Written(False)


@dataclass
class Pipeline:
    keys: Keys
    reader: Reader
    catalog: Catalog
    quotas: Quotas
    admission: Admission
    descriptors: Descriptors
    decider: Decider
    finisher: Finisher
    adapters: Adapters
    responses: StoredResponses
    counts_tokens: bool = False
    keep_alive: KeepAlive = field(default_factory=KeepAlive)
    running: int = 0
    waiting: int = 0  # of those, for a place

    async def serve(self, request: Request) -> web.StreamResponse:
        writer = request.writer
        self.running += 1
        try:
            self._identify(request, authenticate(self.keys, request.http))
            request.body = await self.reader.read(request)
            request.body_bytes = sum(map(len, request.body))
            writer.client.clients.check_room_for_request()
            summary = await self.reader.summarize(request)
            if request.tenant_name and summary.fields:
                check_steering(summary.fields)
            if type(request.route.dialect) is Responses:
                summary = await self._recall(request, summary)
            if self.counts_tokens:
                meter = request.draft.meter if request.draft else Meter(request.route.dialect)
                request.meter = writer.meter = meter
            if self.adapters.has_folders and summary.model and not self.catalog.has(summary.model):
                await self.adapters.look_again()
            target = resolve(self.catalog, summary, request.tenant)
            if request.tenant.limits:
                request.permit = await self.quotas.let_in(request.tenant.name, summary.prompt.size)
            while True:
                try:
                    if summary.media and summary.media.hosts:
                        listed = request.settings.media_hosts
                        await check_hosts(summary.media.hosts, listed, target.model.is_guarded)
                    await self._answer(request, self._enter(request, summary, target))
                    break
                except Refusal as refusal:
                    if not (following := fall_back(self.catalog, request, target, refusal)):
                        raise
                    target, reason = following
                    self._leave(request, reason)
            if request.draft and request.draft.meter.is_holding:
                request.error = None  # no replica's error may stand in for the store's
                writer.release(await self.responses.keep(request, request.draft))
        except asyncio.CancelledError:
            if writer.client.transport:  # or else the client has left
                self._fail(request, unavailable("not_ready", "The gateway is shutting down."))
            raise
        except Refusal as refusal:
            return self._fail(request, refusal)
        except Exception as error:
            return self._fail(request, internal_error(error))
        finally:
            self.running -= 1
            self.keep_alive.discard(writer)
            request.status = writer.status or request.status
            if request.meter:
                request.tokens, request.is_estimate = count(request)
            self.finisher.finish(request)
        return _written(writer)

    async def _answer(self, request: Request, ticket: Ticket) -> None:
        """By one model, on as many of its replicas as it takes."""
        while True:
            if request.digest is not None:
                request.is_suspect = await self.admission.screen(request, ticket)
            endpoint = self.admission.try_now(ticket) or await self._wait(request, ticket)
            request.replica = endpoint.entry.id
            if not endpoint.pool.idle:
                self.descriptors.spare_one_for_engines()
            attempt = Attempt(request, ticket, endpoint, self.decider.can_move)
            result = await attempt.run(partial(self._on_output, request, ticket, endpoint))
            decision = await self.decider.decide(request, ticket, result)
            request.retries += self.finisher.end_attempt(request, ticket, result)
            if self._follow(request, ticket, result, decision):
                return

    def _identify(self, request: Request, tenant: Tenant) -> None:
        request.tenant = tenant
        if self.keys.tenants:
            request.tenant_name, request.salt = tenant.name, salt_of(tenant, self.keys.salt_secret)
        elif self.keys.tenants is None:  # A slow body could outlast the news of tenants.
            raise unavailable("model_unavailable", "The gateway has not heard from its controller.")
        request.priority = priority_of(tenant, request.http)

    async def _recall(self, request: Request, summary: Summary) -> Summary:
        """Puts a stored conversation into the body, so that it is routed as if it had been sent."""
        request.draft = draft = self.responses.draft(request, summary.fields)
        if draft:
            draft.earlier, changes = await self.responses.recall(request, draft)
            if changes:
                request.body = rewrite_json(request.body, changes, summary.fields)
                request.body_bytes = sum(map(len, request.body))
                return await self.reader.summarize(request)
        return summary

    def _enter(self, request: Request, summary: Summary, target: Target) -> Ticket:
        request.ticket = ticket = ticket_for(self.catalog, target, summary, request)
        request.model, request.model_route = target.model.name, target.route
        request.guard_headers = _guard_headers(request, summary) if target.model.is_guarded else b""
        if target.fallbacks:
            request.original = request.body.copy()
        if (renamed := renaming(target, summary)) or request.tenant_name:
            self._rewrite(request, summary, renamed)
        digest = self.admission.enter(request, ticket)
        # A body that has killed one model's engine takes its strikes along to the next.
        request.digest = request.digest or digest
        if ticket.streamed:
            request.writer.has_choices = summary.has_choices
            self.keep_alive.add(request.writer)
            request.resumption = Resumption(
                request.path,
                request.body,
                request.settings.resume,
                request.writer.client.transcript,
            )
            request.writer.transcript = request.resumption.transcript
        return ticket

    def _rewrite(self, request: Request, summary: Summary, renamed: dict[str, str]) -> None:
        """The one step that changes a body, for the features that need it."""
        route, fields = request.route, summary.fields
        changes: dict[str, object] = {**renamed}
        if request.tenant_name:
            request.engine_priority = RANK[request.priority]
            if "priority" in fields or not route.has_priority_header:
                request.engine_priority = engine_priority(request.priority, fields)
                changes |= priority_changes(request.engine_priority, route, fields)
            if request.tenant.private_cache or "cache_salt" in fields:
                changes |= salt_changes(request.tenant, route, fields, self.keys.salt_secret)
            if summary.media:
                changes |= {name: Raw(value) for name, value in summary.media.rewritten.items()}
            if request.meter and "stream" in fields and (asking := usage_changes(route, fields)):
                request.meter.hides_usage, changes = True, changes | asking
        if not changes:
            return
        if route.upload:
            content_type = request.http.headers.get("Content-Type", "")
            request.body = rewrite_form(request.body, renamed, content_type)
        else:
            request.body = rewrite_json(request.body, changes, fields)
        request.body_bytes = sum(map(len, request.body))

    def _leave(self, request: Request, reason: Fallback) -> None:
        """One model, for the next."""
        assert request.ticket and request.original
        self.admission.release(request.ticket, 0)
        request.passed_over += ((request.model, reason),)
        request.body, request.original = request.original, None
        request.body_bytes = sum(map(len, request.body))
        request.start_afresh()

    async def _wait(self, request: Request, ticket: Ticket) -> Endpoint:
        started = time.monotonic()
        self.waiting += 1
        try:
            return await self.admission.wait(request, ticket)
        finally:
            self.waiting -= 1
            request.queued += time.monotonic() - started
            request.waited_for = ticket.cause or ""

    def _on_output(self, request: Request, ticket: Ticket, endpoint: Endpoint) -> None:
        """An attempt's first token. From here on, the body is needed only to resume a stream."""
        now, writer = time.monotonic(), request.writer
        self.admission.first_token(request, ticket, now)
        endpoint.note_output(now)
        if not request.first_byte:
            request.first_byte, request.original, ticket.fallbacks = now, None, ()
            if request.faults and writer.status < 400:
                self.finisher.charge(request.faults, endpoint.replica)
                request.faults = ()
            if not (writer.transcript and request.hold.take(KEPT, request.body_bytes)):
                writer.transcript, request.digest = None, self.decider.digest(request)
                request.body.clear()
                request.hold.release()

    def _follow(self, request: Request, ticket: Ticket, result: Result, decision: Decision) -> bool:
        """Whether the request is done."""
        writer, endpoint = request.writer, result.endpoint
        if decision.step is Step.FINISH:
            if decision.ending is not None:
                writer.write(decision.ending, True)
            request.outcome = outcome_of_answer(writer.status)
            if request.faults and result.usage:
                self.finisher.charge(request.faults, endpoint.replica)
            return True
        if decision.history.failures > request.history.failures:
            request.failed_at, request.sent_at = endpoint, result.sent_at
        if decision.is_fault:
            request.faults += (endpoint,)
        # A refusal tells the client what to change, which a later 5xx does not.
        is_refused = request.error and request.error[1].head.status in range(400, 429)
        if result.error and result.error.fits(writer) and not (decision.has_died or is_refused):
            request.error = endpoint, result.error
        request.history, request.digest, ticket.is_retry = decision.history, decision.digest, True
        if result.end is End.FULL:
            ticket.full += (endpoint.replica,)
        elif result.end is not End.DIVERGED:
            ticket.tried += (endpoint.replica,)
        if result.has_output:
            ticket.weights, request.adapter_digest = endpoint.replica.weights, result.adapter_digest
        if decision.step is Step.GIVE_UP:
            raise replica_failed(request, decision.why)
        return False

    def _fail(self, request: Request, refusal: Refusal) -> web.StreamResponse:
        writer = request.writer
        writer.drop_held()
        if request.error and request.error[1].fits(writer):  # no other replica has done better
            endpoint, error = request.error
            error.send_to(writer)
            request.replica = endpoint.entry.id
            request.outcome = "engine_refused" if 400 <= writer.status < 500 else "engine_error"
            return _written(writer)
        request.status, request.outcome = refusal.status, outcome_of_refusal(refusal.status)
        if request.outcome == "broken" and request.failed_at:
            request.replica = request.failed_at.entry.id
        if not writer.status:
            return refusal.response(request.route.dialect)
        writer.break_off(request.route.dialect.error_event(refusal.error, writer.tail))
        return _written(writer)


def _guard_headers(request: Request, summary: Summary) -> bytes:
    lines = b""
    if request.salt and request.tenant.private_cache:
        lines = b"%b: %b\r\n" % (headers.SALT, request.salt.encode())
    if summary.media and summary.media.hosts:
        listed = ",".join(request.settings.media_hosts).encode()
        lines += b"%b: %b\r\n" % (headers.MEDIA_HOSTS, listed)
    return lines


def _written(writer: Writer) -> web.StreamResponse:
    return _KEPT_ALIVE if writer.keep_alive else _CLOSED
