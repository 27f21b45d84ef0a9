"""One replica as a gateway reaches it. It owns its health and its connections until its last
request has ended, whether or not it is still in the table."""

import asyncio
import contextlib
import logging
import string
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from urllib.parse import quote

import orjson
from yarl import URL

from ...routing import outliers
from ...routing.balance.replica import Replica
from ...routing.health import Action, Event, Failed, Health, State, Use, step, use_of
from ...routing.outliers import Reputation
from ...routing.poison import SAME_DEATH_SECONDS
from ...routing.protocol.peer_messages import Stalled
from ...routing.protocol.table import ReplicaEntry, Standing
from .. import clock
from .buffer import fetch
from .kinds import VLLM, OpenAIServer, kind_of
from .pool import Pool, describe_failure, is_our_own_shortage
from .provider import Provider

ModelCard = dict[str, Any]  # one entry of an engine's /v1/models

_ALIVE_SECONDS = 2.0
_FAILING_SECONDS = 1.0  # after an error, for which its lack of load does not count as room
STANDS_OUT_AFTER = 2  # refusals in a row
_TRIALS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hello"},
}

log = logging.getLogger(__name__)


class Running(Protocol):
    """A request at an endpoint."""

    is_suspect: bool  # of an earlier death
    quiet_since: float

    @property
    def has_output(self) -> bool: ...
    @property
    def is_streamed(self) -> bool: ...
    def poll(self, now: float) -> bool:
        """Whether tokens have come since the last poll. Brings `quiet_since` up to date."""

    async def reconsider(self, is_sure: bool) -> None:
        """Leaves the endpoint, if its health says so."""


class Endpoint:
    def __init__(
        self,
        entry: ReplicaEntry,
        key: str | None,
        on_change: Callable[["Endpoint", Stalled | None], None],
        provider: Provider | None = None,
    ) -> None:
        url, now = URL(entry.url), clock.awake()
        self.entry, self.provider = entry, provider
        self.host = url.host
        self.replica = Replica(entry.id, entry.url, entry.max_requests)
        self.health = Health(now, now)
        self.reputation = Reputation()
        self.ejections = 0  # in all
        self.cards: list[ModelCard] = []
        self.kind: OpenAIServer = VLLM
        self.base = ""  # its first model name
        self.is_listed = True  # in the table
        self.is_left_out = False  # other replicas take its model's requests
        self.draining_since = float("inf")
        self.running: set[Running] = set()
        self.has_moved = False  # since it was last observed
        self.routed_bytes = self.predicted_bytes = 0  # of our prompts, and of those in its cache
        self.pool = Pool(url, entry.host)
        self.check_now = asyncio.Event()
        # Its connection is never idle for long, so a hang-up is the first sign of a death.
        self.checks = Pool(url, entry.host, self.check_now.set)
        named = url.with_host(entry.host) if entry.host else url
        authorization = f"Authorization: Bearer {key}\r\n" if key else ""
        self.raw_headers = f"Host: {named.host_port_subcomponent}\r\n{authorization}".encode()
        self.raw_prefix = b"" if provider else url.raw_path.rstrip("/").encode()
        self.raw_id = quote(entry.id, string.punctuation + " ").encode()
        self._on_change = on_change
        self._refusing_since = 0.0
        self._tokenizes = False
        self._last_death = float("-inf"), 0, 0  # when, with how many requests and suspects

    @property
    def use(self) -> Use:
        """The one answer to whether it may get a request."""
        is_ejected = bool(self.reputation.ejected)
        return use_of(self.health, is_ejected=is_ejected, is_draining=self.entry.draining)

    @property
    def problem(self) -> str:
        """Why it is out of rotation, in words."""
        if self.entry.draining:
            return "is stopping"
        ejected = self.reputation.ejected
        return self.health.problem or (ejected and f"is ejected: it {ejected}")

    @property
    def standing(self) -> Standing:
        if self.entry.draining:
            return "draining"
        if self.health.state is State.NEW:
            return "new"
        return "suspect" if self.health.problem else "serving"

    def follow(self, entry: ReplicaEntry) -> None:
        """Takes what a new table says of it."""
        self.entry, self.replica.group = entry, entry.group
        self.replica.cache_address = self.host or "", entry.cache_port
        self.replica.slots.count = entry.adapter_slots
        self.replica.max_requests = min(entry.max_requests, self.health.limit)
        if entry.draining:
            self.draining_since = min(self.draining_since, time.monotonic())

    def tell(self, event: Event, cards: list[ModelCard] | None = None) -> None:
        """The only way that its health and its models change."""
        problem, limit = self.health.problem, self.health.limit
        has_new_cards = cards and _essence(cards) != _essence(self.cards)
        self.health, action = step(self.health, event, clock.awake())
        if cards:
            self.cards, self.kind = cards, kind_of(cards[0].get("owned_by"))
        self.replica.max_requests = min(self.entry.max_requests, self.health.limit)
        if action is Action.FORGET_CACHE:
            self.replica.forget()
        if has_new_cards or self.health.problem != problem:
            self._announce(Stalled(self.entry.url) if action is Action.TELL_PEERS else None)
        elif limit < self.replica.max_requests:
            self._on_change(self, None)

    def rate(self, reputation: Reputation, *, is_hearsay: bool = False) -> None:
        was_ejected, self.reputation = bool(self.reputation.ejected), reputation
        if was_ejected != bool(reputation.ejected):
            self.ejections += not was_ejected
            is_news = not (was_ejected or is_hearsay)
            self._announce(Stalled(self.entry.url, reputation.ejected) if is_news else None)

    def _announce(self, to_peers: Stalled | None) -> None:
        names = ", ".join(card["id"] for card in self.cards)
        level = logging.WARNING if self.problem else logging.INFO
        log.log(level, "%s %s", self.entry.id, self.problem or f"serves {names}")
        self._on_change(self, to_peers)

    def note_output(self, now: float) -> None:
        replica = self.replica
        replica.errors = replica.refusals = 0
        replica.answered_at, replica.failing_until = now, 0.0

    def note_answer(self, now: float) -> None:
        self.note_output(now)
        self.has_moved = True
        self.reputation = outliers.answered(self.reputation)

    def note_error(self, now: float, is_refusal: bool) -> None:
        replica = self.replica
        if not replica.refusals:
            self._refusing_since = now
        replica.refusals += is_refusal
        replica.errors += not is_refusal
        # One bad request says nothing of a replica, and only answers can clear it of the doubt.
        if not is_refusal or replica.refusals >= STANDS_OUT_AFTER:
            replica.failing_until = now + _FAILING_SECONDS

    def stands_out(self, others: Sequence[Replica]) -> bool:
        """Whether there is reason to think that its refusals are its own fault."""
        if self.reputation.faults > 0.5 or self.reputation.is_on_probation(clock.awake()):
            return True
        have_answered = any(other.answered_at > self._refusing_since for other in others)
        return have_answered and self.replica.refusals >= STANDS_OUT_AFTER

    def has_work_older_than(self, seconds: float) -> bool:
        """Requests that came with one that it has refused may be about to be refused too."""
        before = clock.awake() - seconds - 0.1
        older = (one.has_output or one.quiet_since < before for one in self.running)
        return self.replica.unowned > 0 or any(older)

    def count_at_failure(self, now: float) -> tuple[int, int]:
        """Its requests, and the suspects among them."""
        # Those that fail together learn of it one after the other.
        if now - self._last_death[0] > SAME_DEATH_SECONDS:
            suspects = sum(one.is_suspect and not one.has_output for one in self.running)
            self._last_death = now, self.replica.owned, suspects
        return self._last_death[1:]

    async def ask(self, path: str, seconds: float, body: bytes = b"") -> tuple[int, bytes]:
        """A request of the gateway's own: a GET, or a POST of JSON. Raises OSError."""
        head = b"%b%b HTTP/1.1\r\n%b" % (self.raw_prefix, path.encode(), self.raw_headers)
        if not body:
            return await fetch(self.checks, b"GET %b\r\n" % head, seconds)
        head += b"Content-Type: application/json\r\nContent-Length: %d\r\n" % len(body)
        return await fetch(self.checks, b"POST %b\r\n%b" % (head, body), seconds)

    async def has_died(self) -> bool:
        """One that is only slow to say has not. A provider has no route that would say."""
        if self.provider:
            return False
        try:
            if (status := (await self.ask("/health", _ALIVE_SECONDS))[0]) < 500:
                return False
            self.tell(Failed(f"answers {status} on /health"))
        except OSError as error:
            if isinstance(error, TimeoutError) or is_our_own_shortage(error):
                return False
            self.tell(Failed(*describe_failure(error)))
        self.check_now.set()
        return True

    async def passes_trial(self, seconds: float) -> bool:
        with contextlib.suppress(OSError):
            for path, fields in _TRIALS.items():
                body = orjson.dumps({"model": self.base, **fields})
                if (status := (await self.ask(path, seconds, body))[0]) not in (400, 404, 405, 422):
                    return status < 400
            return True  # it takes neither kind, so only clients' requests can tell
        return False

    async def can_tokenize(self) -> bool:
        """Only a yes is remembered, since a no may be a passing trouble."""
        if not self._tokenizes:
            with contextlib.suppress(OSError):
                body = orjson.dumps({"model": self.base, "prompt": "Hello"})
                self._tokenizes = (await self.ask("/tokenize", _ALIVE_SECONDS, body))[0] == 200
        return self._tokenizes

    async def works(self) -> bool:
        """An engine of ours that has lost a rank answers /health until the controller ends it."""
        if self.entry.model:
            return await self.passes_trial(_ALIVE_SECONDS)
        return not await self.has_died()


def _essence(cards: list[ModelCard]) -> list[object]:
    """vLLM changes the rest at every call."""
    return [(card["id"], card.get("root"), card.get("max_model_len")) for card in cards]
