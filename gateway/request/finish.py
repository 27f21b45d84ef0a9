"""The one place that counts what a request has used, and frees its load and its bytes."""

import time

from ...routing.balance.replica import Replica
from ...routing.health import Failed, SaidFull
from ...routing.outcome import FAULTS, End
from ...routing.protocol.peer_messages import Stage
from ..cluster.catalog import Catalog
from ..cluster.queues import Ticket
from ..dialects.chat import Tokens
from ..observe.metrics import Metrics
from ..store.ledger import Ledger
from ..store.usage import Usage
from ..tenants.quotas import Quotas
from ..upstream.endpoint import Endpoint
from .admit import Admission
from .attempt import Result
from .recorder import Recorder
from .state import Request


class Finisher:
    def __init__(
        self,
        admission: Admission,
        quotas: Quotas,
        catalog: Catalog,
        metrics: Metrics,
        ledger: Ledger,
        recorder: Recorder,
    ) -> None:
        self._admission, self._quotas, self._catalog = admission, quotas, catalog
        self._metrics, self._ledger, self._recorder = metrics, ledger, recorder

    def end_attempt(self, request: Request, ticket: Ticket, result: Result) -> int:
        """Credits the endpoint with what it has computed. Returns the retries that this took."""
        endpoint, prompt, reply_bytes = result.endpoint, ticket.prompt, 0
        if result.usage and request.lease:
            usage, scale = result.usage, endpoint.replica.scale
            if (unanswered := self._catalog.unanswered) and prompt.hashes[-1:] in unanswered:
                unanswered.remove(prompt.hashes[-1:])
            if request.route.computes:
                endpoint.note_answer(time.monotonic())
            endpoint.routed_bytes += prompt.size
            endpoint.predicted_bytes += prompt.size_of(request.lease.cached)
            if usage.prompt and prompt.is_text:
                scale.learn(prompt.size, usage.prompt)
            if usage.prompt and prompt.is_text and request.lease.stage is Stage.WHOLE:
                request.lease.note_found(usage.cached / usage.prompt)
            if usage.completion > 1 and request.meter:
                scale.learn_pace(usage.completion, request.lease.decode_seconds(time.monotonic()))
            reply_bytes = int(usage.completion * scale.bytes_per_token) or 1
        elif result.error and result.error.is_of_adapter:
            pass
        elif result.end in FAULTS:
            endpoint.note_error(time.monotonic(), result.end is End.REFUSED)
        # Some requests are too large for any room, and must not shut the others out for long.
        elif result.end is End.FULL and endpoint.replica not in ticket.full:
            endpoint.tell(SaidFull(endpoint.replica.requests - 1))
        elif result.end is End.ABORTED and endpoint.entry.model:  # its /health may lag
            endpoint.tell(Failed("is ending"))
        self._admission.release(request, reply_bytes)
        for reason in result.retries:
            self._metrics.retries.labels(request.model, reason).inc()
        return len(result.retries)

    def charge(self, faults: tuple[Endpoint, ...], answering: Replica) -> None:
        """Another replica answers what these have failed, so the errors were their own."""
        for endpoint in faults:
            if endpoint.replica is not answering:
                self._catalog.note_fault(endpoint)

    def finish(self, request: Request) -> None:
        self._admission.release(request, 0)
        tokens = request.tokens if request.meter else None
        if tokens and request.ticket and (rates := request.ticket.model.rates):
            used = tokens.prompt, tokens.cached, tokens.completion, request.audio_seconds
            request.cost = rates.cost(*used)
        if request.permit:
            prompt, reply = (tokens.prompt, tokens.completion) if tokens else (0, 0)
            self._quotas.settle(request.permit, prompt, reply, request.cost or 0)
        request.hold.release()
        request.original = None
        if request.draft:
            request.draft.hold.release()
        if tokens:
            self._ledger.add(_usage_of(request, tokens))
        request.body.clear()  # an exception's traceback may keep the request for a while
        self._recorder.add(request)


def _usage_of(request: Request, tokens: Tokens) -> Usage:
    return Usage(
        request.tenant.name,
        request.model,
        1,
        tokens.prompt,
        tokens.cached,
        tokens.completion,
        int(request.is_estimate),
        request.audio_seconds,
        int(request.cost is not None),
        request.cost or 0,
        request.key,
    )
