"""Gathers the facts that `routing/outcome.py` needs, and asks it what follows."""

import time
from collections import defaultdict

from msgspec import Struct

from ...routing.balance.replica import Replica
from ...routing.balance.router import Router
from ...routing.health import Use
from ...routing.outcome import (
    Budget,
    Called,
    Death,
    End,
    Fallback,
    Other,
    Outcome,
    Refused,
    Sent,
    Spare,
    Step,
    blame,
    outcome,
)
from ..cluster import eligible
from ..cluster.catalog import Catalog
from ..cluster.queues import Queues, Ticket
from ..errors import Refusal
from ..stream.resume.shapes import CannotResume
from ..upstream.endpoint import Endpoint
from .attempt import Result
from .probation import digest_of
from .resolve import Target
from .state import Request

_MAY_BE_A_DEATH = (End.ERROR, End.BROKEN, End.ABORTED)


class Decision(Struct, frozen=True):
    outcome: Outcome
    digest: int | None = None  # Of the body, once it may be suspect.
    ending: bytes | None = None  # The last events of a stream that lacks nothing else.
    why: str = ""  # What the client is told if the request fails.


_FINISHED = Decision(Outcome(Step.FINISH))


class Decider:
    def __init__(self, catalog: Catalog, queues: Queues, router: Router, seed: int) -> None:
        self._catalog, self._queues, self._router, self._seed = catalog, queues, router, seed
        self._budgets: defaultdict[str, Budget] = defaultdict(Budget)  # By base model.

    def after_refusal(self, request: Request, target: Target, refusal: Refusal) -> Outcome:
        spares = self._spares(request, target)
        return outcome(Refused(refusal.status), request.history, Budget(), spares)

    async def after_call(
        self, request: Request, ticket: Ticket, target: Target, result: Result
    ) -> Decision:
        endpoint, digest, end = result.endpoint, request.digest, result.end
        if end is End.ANSWERED:
            if result.usage and digest in self._router.suspects.by_body:
                self._router.blame(digest, endpoint.replica, 0, time.monotonic())
            return _FINISHED
        has_died = end in _MAY_BE_A_DEATH and await endpoint.has_died()
        is_evidence = result.was_delivered and end is not End.ABORTED
        if group := endpoint.replica.group:  # The death of all its ranks is one death.
            is_evidence &= all(one.group != group for one in ticket.tried)
        if has_died and is_evidence and not endpoint.entry.draining:
            digest = self._blame(request, ticket, result)
        why = (
            "So did others before it."
            if request.failed_at
            else "No other replica could take it over."
        )
        try:
            if result.cannot_resume:
                raise CannotResume(result.cannot_resume)
            sent, ending = await _what_was_sent(request)
        except CannotResume as cause:
            sent, ending, why = (
                Sent.UNRESUMABLE,
                None,
                f"It cannot go on elsewhere, because {cause}.",
            )
        base, now, others = ticket.model.base, time.monotonic(), self._others(ticket, result)
        stands_out = end is End.REFUSED and endpoint.stands_out(others)
        # What a replica of another variant refuses, it may be right to refuse.
        may_refuse = end is End.REFUSED and (ticket.model.is_mixed or not stands_out)
        event = Called(
            end=end,
            sent=sent,
            has_died=has_died,
            other=Other.NONE if not others else Other.FAILING if others[0].errors else Other.WELL,
            is_doubted=stands_out or _may_differ(ticket, result, others),
            is_overdue=now - (request.ran_until or ticket.since)
            > request.settings.limits.queue_seconds,
            is_excused=may_refuse or bool(result.error and result.error.is_of_adapter),
            error=result.error
            if (held := result.held_error) and held.fits(request.writer)
            else None,
        )
        budget = self._budgets[base].refilled(self._queues.arrivals[base], now)
        found = outcome(event, request.history, budget, self._spares(request, target))
        self._budgets[base] = found.budget
        if found.is_fault and sent is Sent.UNRESUMABLE and result.has_output:
            self._catalog.note_unproven_fault(endpoint, ticket.prompt)
        return Decision(found, digest, ending, why)

    def _spares(self, request: Request, target: Target) -> list[Spare]:
        """Once the client has had a head, which names the model, no other can take over."""
        if request.writer.status:
            return []
        own = target.model.max_length or 0
        left = [name for name, why in request.passed_over if why is not Fallback.TOO_LONG]
        left = [name for name in left if name not in target.fallbacks]
        return [
            Spare(
                name not in left and (one.can_take(request.path) or one.is_expected),
                0 < (one.max_length or 0) <= own,
            )
            for name in (*target.fallbacks, *left)
            for one in [self._catalog.model(name)]
        ]

    def _others(self, ticket: Ticket, result: Result) -> list[Replica]:
        """The best that have not had it. Who holds an engine's answer needs no last resort."""
        replica = result.endpoint.replica
        model = self._catalog.models.get(ticket.model.name, ticket.model)
        weights = replica.weights if result.has_output else ticket.weights
        groups = [model.serving] if result.error else [model.serving, model.last_resort]
        return eligible.untried(groups, ticket.prompt, (*ticket.tried, replica), weights)

    async def can_move(self, request: Request, ticket: Ticket, endpoint: Endpoint) -> bool:
        """Whether another replica that is in rotation could take it over."""
        if not request.first_byte and self._catalog.can_take_over(ticket.fallbacks, well=True):
            return True
        weights = endpoint.replica.weights if request.first_byte else None
        serving = self._catalog.models.get(ticket.model.name, ticket.model).serving
        others = eligible.untried([serving], ticket.prompt, (endpoint.replica,), weights)
        other = self._catalog.endpoints.get(others[0].url) if others else None
        if not other or other.use is not Use.ANY:
            return False
        try:
            await _what_was_sent(request)
        except CannotResume:
            return False
        needs_tokenizer = request.resumption and request.resumption.needs_tokenizer
        return not needs_tokenizer or await other.can_tokenize()

    def digest(self, request: Request) -> int:
        return request.digest or digest_of(request.path, request.body, self._seed)

    def _blame(self, request: Request, ticket: Ticket, result: Result) -> int:
        """Blames the body as far as the death points to it, and returns its digest."""
        digest, now = self.digest(request), time.monotonic()
        endpoint, earlier = result.endpoint, request.failed_at
        death = Death(
            seconds=result.seconds,
            is_streamed=ticket.streamed,
            had_output=result.has_output,
            was_alone=result.was_alone,
            was_suspect=self._router.suspects.is_suspect(digest, now),
            was_only_suspect=result.was_only_suspect,
            may_share_cause=bool(earlier and self._catalog.may_fall_together(earlier, endpoint)),
        )
        if weight := blame(death):
            self._router.blame(digest, endpoint.replica, weight, now)
        return digest


def _may_differ(ticket: Ticket, result: Result, others: list[Replica]) -> bool:
    """Whether another replica is known to, or may have a route, name or file that this lacks."""
    variants, error = (
        {one.variant for one in (*ticket.tried, result.endpoint.replica)},
        result.error,
    )
    is_lacking = error is not None and (error.status in (404, 405) or error.is_of_adapter)
    return any(one.variant not in variants for one in others) or (is_lacking and not ticket.tried)


async def _what_was_sent(request: Request) -> tuple[Sent, bytes | None]:
    """With the stream's last events, if only those are missing. Raises CannotResume."""
    writer, resumption = request.writer, request.resumption
    if not writer.status or (writer.can_add_events and not request.first_byte):
        return Sent.NOTHING, None
    if not (resumption and writer.can_add_events):
        raise CannotResume("it was not kept")
    await resumption.read(writer.writes)
    ending = resumption.ending()
    return Sent.RESUMABLE if ending is None else Sent.ALL_TEXT, ending
