"""Gathers the facts that `routing/misses.py` needs, as a request begins and as it ends."""

import re

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest as hash64

from ...routing.balance.router import Router
from ...routing.misses import Conversations, Found, Miss, Reason, miss_of, outline_of
from ...routing.protocol.peer_messages import Stage, Topic, Turn
from ..cluster.questions import Questions
from ..cluster.queues import Ticket
from ..observe.record import shortened
from ..stream.meter import Meter
from .diagnostics import DIAGNOSED, Asked, Diagnosis, answer_to_compare
from .state import Request
from .summary import Summary

_ID = re.compile(rb'"id": ?"([^"\\]{1,200})"')


class AnsweredTurns:
    """The turns that this gateway has answered, by the answer's id."""

    def __init__(self) -> None:
        self._turns = Conversations()

    def add(self, id: bytes, turn: Turn) -> None:
        self._turns.add(replace(turn, keys=(hash64(id),)))

    def find(self, tenant: str | None, id: str) -> bytes:
        turn = self._turns.last(tenant or "", (hash64(id.encode()),))
        return msgspec.msgpack.encode(turn) if turn else b""


class Misses:
    def __init__(self, router: Router, questions: Questions, answered: AnsweredTurns) -> None:
        self._router, self._questions, self._answered = router, questions, answered

    async def look_up(self, request: Request, summary: Summary) -> None:
        """The answer that the client wants its request compared with, if it names one."""
        if id := answer_to_compare(request.path, summary.fields):
            found, are_all = await self._questions.ask(
                Topic.TURN, request.tenant_name, shortened(id), one_will_do=True
            )
            earlier = msgspec.msgpack.decode(found[0], type=Turn) if found else None
            request.asked = Asked(earlier, are_all and not self._router.is_cut_off)

    def begin(self, request: Request, ticket: Ticket) -> None:
        """It has a lease, so a request that is refused in the queue never counts as a turn."""
        lease, prompt, turn = request.lease, ticket.prompt, request.turn
        if lease and lease.stage is not Stage.DECODE and not request.first_byte:
            request.expected_bytes = lease.matched_bytes
        if not prompt.hashes or (turn and turn.model == ticket.model.name):
            return
        outline = outline_of(prompt)
        keys: tuple[int, ...] = (outline.opener,)
        if request.conversation:
            # An agent's side requests carry its name too, so the first message tells them apart.
            name = request.conversation.encode(errors="surrogatepass")
            keys = hash64(name, outline.opener), hash64(name)
        if not turn:
            request.last_turn = self._router.conversations.last(request.tenant_name, keys)
        request.turn = Turn(
            request.tenant_name, keys, ticket.model.name, outline.marks, prompt.size
        )
        self._router.add_turn(request.turn)
        if request.asked:
            meter = request.writer.meter = request.writer.meter or Meter(request.route.dialect)
            addition = Diagnosis(request.asked, outline, request.turn).addition(request.path)
            meter.addition = None if ticket.model.provider else addition

    def end(self, request: Request, turn: Turn) -> None:
        if not (0 < request.writer.status < 400 and (request.first_byte or request.tokens)):
            # Nothing of it is in a cache, so the next is compared with the one before.
            last, request.turn = request.last_turn, None
            self._router.add_turn(replace(last, keys=turn.keys) if last else replace(turn, size=0))
        elif request.path in DIAGNOSED and (id := _id_of_answer(request)):
            self._answered.add(id, turn)


def explain_miss(request: Request) -> Miss | None:
    ticket, turn, last = request.ticket, request.turn, request.last_turn
    serving = ticket.model.serving if ticket else []
    if not (ticket and turn and serving and serving[0].reading.caches_prefixes):
        return None
    tokens, told, size = request.tokens, None, max(turn.size, 1)
    prompt = size / serving[0].scale.bytes_per_token
    if tokens and tokens.prompt and not request.is_estimate:
        prompt, count = tokens.prompt, request.route.dialect.cached_count
        is_told = tokens.cached or serving[0].reports_hits or count in request.writer.tail
        told = tokens.cached if is_told else None
    found = Found(prompt, prompt * (request.expected_bytes / size), told)
    miss = miss_of(outline_of(ticket.prompt), turn, last, found)
    if miss and miss.reason is Reason.EVICTED:
        called = {call.replica for call in request.calls}
        blocks = [one.index.match(ticket.prompt) for one in serving if one.id not in called]
        held = prompt * ticket.prompt.size_of(max(blocks, default=0)) / size
        if held - found.cached > miss.tokens / 2:
            return replace(miss, reason=Reason.ELSEWHERE)
    return miss


def _id_of_answer(request: Request) -> bytes | None:
    if request.draft:
        return request.draft.id.encode()
    found = _ID.search(request.writer.opening)
    return found[1] if found else None
