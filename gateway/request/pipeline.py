"""A request's way, from top to bottom:

    authenticate -> read -> resolve -> prepare -> ( admit -> call+ -> outcome )* -> finish

A phase gets what it needs and returns a value, or raises a `Refusal`.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from ...routing.outcome import End, Fallback, Step
from ...routing.protocol.peer_messages import Stage
from ..cluster.adapters import Adapters
from ..cluster.catalog import Catalog
from ..cluster.descriptors import Descriptors
from ..cluster.queues import Ticket
from ..dialects.responses import Responses
from ..errors import Refusal, unavailable
from ..observe.record import CallRecord, outcome_of_answer
from ..server.buffers import KEPT
from ..server.refusals import internal_error
from ..stream.keep_alive import KeepAlive
from ..stream.meter import Meter
from ..stream.resume.resumption import Resumption
from ..tenants.authenticate import authenticate
from ..tenants.caller import Caller
from ..tenants.keys import Keys
from ..tenants.priority import priority_of
from ..tenants.quotas import Permit, Quotas, counting_account
from ..tenants.salts import salt_of
from ..tenants.steering import check_steering
from ..upstream.endpoint import Endpoint
from .admit import OUT_OF_PATIENCE, Admission, replica_failed
from .attempt import Attempt, Result
from .count import count
from .decide import Decider, Decision
from .diagnostics import DIAGNOSED
from .failing import fail, give_up, written
from .finish import Finisher
from .media_hosts import check_hosts
from .misses import Misses
from .prepare import prepare, with_earlier_turns
from .read import Reader
from .resolve import GENERATING, Target, conversation_of, resolve, ticket_for
from .state import Request
from .stored import StoredResponses
from .summary import Summary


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
    misses: Misses
    counts_tokens: bool = False
    keep_alive: KeepAlive = field(default_factory=KeepAlive)
    running: int = 0

    async def serve(self, request: Request) -> web.StreamResponse:
        writer = request.writer
        self.running += 1
        try:
            self._identify(request, await authenticate(self.keys, request.http))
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
            request.model = target.model.name
            request.max_tokens, request.audio_seconds = summary.max_tokens, summary.audio_seconds
            request.conversation = conversation_of(request, summary)
            if request.path in DIAGNOSED:
                await self.misses.look_up(request, summary)
            if request.tenant.limits:
                request.permit = await self._let_in(request, summary, target)
            await self._answer(request, summary, target)
            if request.draft and request.draft.meter.is_holding:
                request.error = None  # no replica's error may stand in for the store's
                writer.release(await self.responses.keep(request, request.draft))
        except asyncio.CancelledError:
            if writer.client.transport:  # or else the client has left
                give_up(request, unavailable("not_ready", "The gateway is shutting down."))
            raise
        except Refusal as refusal:
            return fail(request, refusal)
        except Exception as error:
            return fail(request, internal_error(error))
        finally:
            self.running -= 1
            self.keep_alive.discard(writer)
            request.status = writer.status or request.status
            if request.meter:
                request.tokens, request.is_estimate = count(request)
            if request.turn:
                self.misses.end(request, request.turn)
            self.finisher.finish(request)
        return written(writer)

    async def _answer(self, request: Request, summary: Summary, target: Target) -> None:
        """On as many replicas, and as many of a route's models, as it takes."""
        while True:
            try:
                if not request.ticket:
                    if summary.media and summary.media.hosts and not target.model.provider:
                        listed = request.settings.media_hosts
                        await check_hosts(summary.media.hosts, listed, target.model.is_guarded)
                    self._enter(request, summary, target)
                ticket, result = await self._call(request)
                decision = await self.decider.after_call(request, ticket, target, result)
                request.retries += self.finisher.end_attempt(request, ticket, result)
                if (outcome := decision.outcome).step is Step.FINISH:
                    return self._complete(request, result, decision)
                self._remember(request, ticket, result, decision)
                refusal = replica_failed(request, decision.why)
            except Refusal as error:
                outcome, refusal = self.decider.after_refusal(request, target, error), error
            if outcome.is_passing:
                request.error = None
                raise _too_long_for_now(target)
            if outcome.step is Step.FAIL:
                raise refusal
            if outcome.fallback:
                if refusal.code == OUT_OF_PATIENCE:  # It comes back if no fallback answers it.
                    target = replace(target, fallbacks=(*target.fallbacks, target.model.name))
                target = self._fall_back(request, target, *outcome.fallback)

    async def _call(self, request: Request) -> tuple[Ticket, Result]:
        assert request.ticket
        if request.digest is not None:
            request.is_suspect = await self.admission.screen(request, request.ticket.queue)
        admission = self.admission
        while True:
            endpoint = admission.try_now(request, request.ticket) or await admission.wait(request)
            ticket, call = request.ticket, self._begin_call(request, endpoint)
            on_output = partial(self._on_output, request, endpoint)
            can_move = partial(self.decider.can_move, request, ticket, endpoint)
            attempt = Attempt(request, ticket, endpoint, on_output, can_move)
            is_prefill = call.stage is Stage.PREFILL
            result = await (attempt.prefill() if is_prefill else attempt.run())
            call.ended, call.end = time.monotonic(), result.end
            if not is_prefill:
                return ticket, result
            if result.end is End.ANSWERED:
                endpoint.note_answer(time.monotonic())
                admission.hand_over(request, ticket, result.usage)
            elif result.end in (End.REFUSED, End.ERROR):
                # We have changed the request, so only the real one can show whose fault that is.
                admission.release(request, 0)
                request.ticket = replace(ticket, can_pull=False, is_retry=True)
            else:
                return ticket, result

    def _begin_call(self, request: Request, endpoint: Endpoint) -> CallRecord:
        lease, ticket, message = request.lease, request.ticket, request.message
        assert lease and ticket and message
        request.replica = id = endpoint.entry.id
        call = CallRecord(id, lease.stage, request.queued, request.waited_for, time.monotonic())
        request.calls.append(call)
        if request.trace:
            lines = request.trace.begin_call(message.headers)
            request.message = message if endpoint.provider else replace(message, headers=lines)
        if request.path in GENERATING:
            self.misses.begin(request, ticket)
        if not endpoint.pool.idle:
            self.descriptors.spare_one_for_engines()
        return call

    def _identify(self, request: Request, caller: Caller) -> None:
        request.tenant = tenant = caller.tenant
        if self.keys.tenants:
            request.key, request.subject = caller.key, caller.subject
            request.tenant_name, request.salt = tenant.name, salt_of(tenant, self.keys.salt_secret)
        elif self.keys.tenants is None:  # A slow body could outlast the news of tenants.
            raise unavailable("model_unavailable", "The gateway has not heard from its controller.")
        request.priority = priority_of(tenant, request.http)

    async def _let_in(self, request: Request, summary: Summary, target: Target) -> Permit | None:
        name, route = request.tenant.name, request.route
        if not route.computes:
            return await self.quotas.let_in(counting_account(name), 0, 0)
        reply = (summary.max_tokens or math.inf) if route.dialect.generates else 0
        models = target.model, *map(self.catalog.model, target.fallbacks)
        dearest = max((one.rates for one in models if one.rates), default=None, key=sum)
        return await self.quotas.let_in(name, summary.prompt.size, reply, dearest)

    async def _recall(self, request: Request, summary: Summary) -> Summary:
        """Puts a stored conversation into the body, so that it is routed as if it had been sent."""
        request.draft = draft = self.responses.draft(request, summary.fields)
        if draft:
            draft.earlier, items = await self.responses.recall(request, draft)
            if items:
                request.body = with_earlier_turns(request, summary, items)
                request.body_bytes = sum(map(len, request.body))
                return await self.reader.summarize(request)
        return summary

    def _enter(self, request: Request, summary: Summary, target: Target) -> None:
        """Makes the request one for that model."""
        request.model, request.model_route = target.model.name, target.route
        request.ticket = ticket = ticket_for(self.catalog, target, summary, request)
        if target.fallbacks:
            request.original = request.body.copy()
        request.message = message = prepare(request, summary, target, self.keys.salt_secret)
        if message.body is not request.body:
            request.body, request.body_bytes = message.body, sum(map(len, message.body))
        self.admission.enter(request, ticket.queue)
        if ticket.streamed:
            request.writer.has_choices = summary.has_choices
            self.keep_alive.add(request.writer)
            request.resumption = request.writer.transcript = None
        if ticket.streamed and not target.model.provider:
            request.resumption = Resumption(
                request.path,
                request.body,
                request.settings.resume,
                request.writer.client.transcript,
            )
            request.writer.transcript = request.resumption.transcript

    def _fall_back(self, request: Request, target: Target, position: int, why: Fallback) -> Target:
        self.admission.release(request, 0)
        request.passed_over += ((target.model.name, why),)
        if request.original:
            request.body, request.original = request.original, None
            request.body_bytes = sum(map(len, request.body))
        request.start_afresh()
        if meter := request.writer.meter:
            meter.most_cached = None
        name, *later = target.fallbacks[position:]
        return Target(self.catalog.model(name), target.route, tuple(later))

    def _on_output(self, request: Request, endpoint: Endpoint) -> None:
        """A call's first token. From here on, the body is needed only to resume a stream."""
        now, writer = time.monotonic(), request.writer
        self.admission.first_token(request, now)
        endpoint.note_output(now)
        request.calls[-1].first_byte = now
        if not request.first_byte:
            request.first_byte, request.original = now, None
            if request.faults and writer.status < 400:
                self.finisher.charge(request.faults, endpoint.replica)
                request.faults = ()
            if not (writer.transcript and request.hold.take(KEPT, request.body_bytes)):
                writer.transcript, request.digest = None, self.decider.digest(request)
                request.body.clear()
                request.hold.release()

    def _complete(self, request: Request, result: Result, decision: Decision) -> None:
        if decision.ending is not None:
            request.writer.write(decision.ending, True)
        request.outcome = outcome_of_answer(request.writer.status)
        if usage := result.usage:  # A meter's count takes the place of this one.
            request.tokens, request.is_estimate = usage, not usage.prompt
        if request.faults and result.usage:
            self.finisher.charge(request.faults, result.endpoint.replica)

    def _remember(
        self, request: Request, ticket: Ticket, result: Result, decision: Decision
    ) -> None:
        """What the next call needs to know of one that has failed."""
        endpoint, history = result.endpoint, decision.outcome.history
        if history.failures > request.history.failures:
            request.failed_at, request.sent_at = endpoint, result.sent_at
        if result.end is not End.FULL:
            request.ran_until = time.monotonic()
        if decision.outcome.is_fault:
            request.faults += (endpoint,)
        if history.error is not request.history.error:
            request.error = result.held_error
        if result.has_output:
            request.adapter_digest = result.adapter_digest
        request.history, request.digest = history, decision.digest
        request.ticket = replace(
            ticket,
            is_retry=True,
            can_pull=ticket.can_pull and not request.writer.status,
            full=ticket.full + (endpoint.replica,) * (result.end is End.FULL),
            tried=ticket.tried + (endpoint.replica,) * (result.end not in (End.FULL, End.DIVERGED)),
            weights=endpoint.replica.weights if result.has_output else ticket.weights,
            fallbacks=() if request.first_byte else ticket.fallbacks,
            patience=None if request.writer.status else ticket.patience,
        )


def _too_long_for_now(target: Target) -> Refusal:
    message = (
        f"The prompt is too long for {target.model.name}, and the model of {target.route} that may "
        "take it cannot answer now. Try again, or shorten the prompt."
    )
    return unavailable("model_unavailable", message)
