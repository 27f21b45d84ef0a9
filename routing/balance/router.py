"""One gateway's view of all replicas, kept from its own requests and from its peers' messages.

Every gateway applies the same three events per request (began, first token, ended), whoever
dispatched it. That is why many gateways decide as one would.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ..cache.forks import Forks
from ..cache.prompt import Prompt
from ..protocol.peer_messages import (
    Began,
    Cached,
    Ended,
    FirstToken,
    Message,
    Read,
    Reading,
    Share,
    Struck,
)
from ..strikes import Strike, Strikes
from .policy import Candidate, Request
from .replica import Flight, Replica
from .sessions import Sessions
from .slots import Popularity

_SNAPSHOT_SLICE = 1024


class Weighing(Struct, gc=False):
    """One prompt against some replicas. The lists are in the order of those."""

    replicas: Sequence[Replica]
    request: Request
    candidates: list[Candidate]
    cached_blocks: list[int]


class Accounts(Protocol):
    """Told of each request that has a share, whichever gateway sent it."""

    def begin(self, share: Share, flight: Flight, now: float) -> None: ...

    def end(self, share: Share, flight: Flight, reply_bytes: int, now: float) -> None: ...


class Router:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}  # by URL
        self.publish: Callable[[Message], None] | None = None  # None while nobody listens
        self.on_begin: Callable[[Flight], None] | None = None  # whichever gateway sent it
        self.accounts: Callable[[Share, float], Accounts] | None = None
        self.is_cut_off = False  # from some peer
        self.flights: dict[int, Flight] = {}  # this gateway's own
        self._peer_flights: dict[str, dict[int, Flight]] = {}
        self.strikes = Strikes()
        self.adapters = Popularity()
        self._count = 0
        self.forks = Forks()
        self._sessions = Sessions()

    def weigh(
        self,
        prompt: Prompt,
        replicas: Sequence[Replica],
        now: float,
        matches: list[int] | None = None,
    ) -> Weighing:
        """`matches` are the blocks that each has of the prompt, if those are known already."""
        matches = matches or [replica.index.match(prompt) for replica in replicas]
        per_byte = 1 / replicas[0].scale.bytes_per_token
        ends, per_matched_byte = prompt.ends, per_byte * replicas[0].scale.hashes.share
        hashes, candidates, has_failing = prompt.hashes, [], False
        for at, replica in enumerate(replicas):
            blocks, prefill = matches[at], replica.prefill
            candidates.append(
                Candidate(
                    replica.id,
                    ends[blocks - 1] * per_matched_byte if blocks else 0.0,
                    replica.owned + replica.unowned,
                    prefill.backlog(now) * per_byte if replica.owned else 0.0,
                    replica.context_bytes * per_byte,
                    prefill.speed * per_byte,
                    replica.index.users(hashes[blocks - 1]) if blocks else 0,
                )
            )
            if now < replica.failing_until:
                has_failing = True
        if has_failing:
            candidates = _without_false_room(candidates, replicas, now)
        best = max(matches)
        if prompt.session:
            self._sessions.credit(prompt, replicas, candidates, prompt.size_of(best))
        is_common = best > 0 and self.forks.is_common(hashes[best - 1])
        request = Request(
            prompt.size * per_byte,
            prompt.session or self.forks.conversation(prompt),
            ends[best - 1] * per_byte if is_common else 0.0,
            _unheard_share(replicas) if self.is_cut_off else 0.0,
            replicas[0].scale.reply_bytes * per_byte,
        )
        return Weighing(replicas, request, candidates, matches)

    def begin(
        self,
        prompt: Prompt,
        streamed: bool,
        replica: Replica,
        cached_blocks: int,
        now: float,
        share: Share | None = None,
    ) -> Flight:
        self._count += 1
        flight = Flight(
            self._count, replica, prompt.hashes, prompt.ends, cached_blocks, streamed, share
        )
        flight.adapter, flight.session = prompt.adapter, prompt.session
        self.flights[flight.number] = flight
        self._begin(flight, now)
        if self.publish:
            self.publish(_began(flight))
        return flight

    def first_token(self, flight: Flight, now: float) -> None:
        flight.replica.first_token(flight, now)
        if self.publish:
            self.publish(FirstToken(flight.number))

    def release(self, flight: Flight, reply_bytes: int, now: float) -> None:
        del self.flights[flight.number]
        self._end(flight, reply_bytes, now)
        if self.publish:
            self.publish(Ended(flight.number, reply_bytes, flight.found_bytes))

    def take_reading(self, replica: Replica, reading: Reading, now: float) -> None:
        replica.take_reading(reading, now)
        if self.publish:
            self.publish(Read(replica.url, reading))

    def strike(self, digest: int, replica: Replica, weight: int, now: float) -> None:
        self.hear("", message := Struck(digest, replica.url, weight, 0.0), now)
        if self.publish:
            self.publish(message)

    def hear(self, peer: str, message: Message, now: float) -> None:
        """Messages on replicas or requests that we do not know are dropped: tables can differ."""
        flights = self._peer_flights.setdefault(peer, {})
        match message:
            case Began() if message.replica in self.replicas and message.number not in flights:
                flights[message.number] = flight = Flight(
                    message.number,
                    self.replicas[message.replica],
                    message.hashes,
                    message.ends,
                    message.cached,
                    message.streamed,
                    message.share,
                    adapter=message.adapter,
                    session=message.session,
                )
                self._begin(flight, now)
            case FirstToken() if message.number in flights:
                flight = flights[message.number]
                flight.replica.first_token(flight, now)
            case Ended() if message.number in flights:
                flight = flights.pop(message.number)
                flight.found_bytes = message.found_bytes
                self._end(flight, message.reply_bytes, now)
            case Read() if message.replica in self.replicas:
                self.replicas[message.replica].take_reading(message.reading, now)
            case Cached() if message.replica in self.replicas:
                replica = self.replicas[message.replica]
                replica.index.add_older(zip(message.hashes, message.sizes, strict=False))
                replica.trim()
            case Struck(digest, url, weight, seconds_ago) if weight:
                self.strikes.add(digest, Strike(url, weight, now - seconds_ago))
            case Struck():
                self.strikes.clear(message.digest)

    def drop_peer(self, peer: str, now: float) -> None:
        """Its load goes. What its requests left in the caches stays."""
        for flight in self._peer_flights.pop(peer, {}).values():
            self._end(flight, 0, now)

    def running(self, now: float) -> Iterator[Message]:
        """Our own requests and all strikes, for a peer that has just connected."""
        for digest, strikes in self.strikes.by_body.items():
            for strike in strikes:
                yield Struck(digest, strike.replica, strike.weight, now - strike.at)
        for flight in self.flights.values():
            yield _began(flight)
            if flight.computed:
                yield FirstToken(flight.number)

    def snapshot(self) -> Iterator[Message]:
        """All caches, in slices. Other work may go on between two slices."""
        for replica in list(self.replicas.values()):
            if replica.reading.cache_tokens:  # or the newcomer would cut it to the size it assumes
                yield Read(replica.url, replica.reading)
            hashes, sizes = replica.index.newest_first()
            for start in range(0, len(hashes), _SNAPSHOT_SLICE):
                end = start + _SNAPSHOT_SLICE
                yield Cached(replica.url, hashes[start:end], sizes[start:end])

    def _begin(self, flight: Flight, now: float) -> None:
        flight.replica.begin(flight, now)
        if flight.adapter:
            self.adapters.note(flight.adapter)
        if self.on_begin:
            self.on_begin(flight)
        is_fork = 0 < flight.cached < len(flight.hashes)
        self.forks.note(flight.hashes[flight.cached - 1] if is_fork else None)
        if flight.session:
            self._sessions.begin(flight)
        if (share := flight.share) and self.accounts:
            self.accounts(share, now).begin(share, flight, now)

    def _end(self, flight: Flight, reply_bytes: int, now: float) -> None:
        flight.replica.end(flight, reply_bytes, now)
        if flight.session and (reply_bytes or flight.computed):
            self._sessions.end(flight)
        if (share := flight.share) and self.accounts:
            self.accounts(share, now).end(share, flight, reply_bytes, now)


def _without_false_room(
    candidates: list[Candidate], replicas: Sequence[Replica], now: float
) -> list[Candidate]:
    """A replica that fails its requests at once has none, and would look idle."""
    well = [one for one, r in zip(candidates, replicas, strict=True) if now >= r.failing_until]
    if not well:
        return candidates
    requests = math.ceil(fmean(one.requests for one in well))
    queued = fmean(one.queued_tokens for one in well)
    context = fmean(one.context_tokens for one in well)
    return [
        replace(
            one,
            requests=max(one.requests, requests + 1),
            queued_tokens=max(one.queued_tokens, queued),
            context_tokens=max(one.context_tokens, context),
        )
        if now < replica.failing_until
        else one
        for one, replica in zip(candidates, replicas, strict=True)
    ]


def _unheard_share(replicas: Sequence[Replica]) -> float:
    """A peer that cannot be heard may just be down. Under load, the engines' own counts tell."""
    unowned = sum(replica.unowned for replica in replicas)
    return (unowned + len(replicas)) / (sum(r.requests for r in replicas) + len(replicas))


def _began(flight: Flight) -> Began:
    return Began(
        flight.number,
        flight.replica.url,
        flight.hashes,
        flight.ends,
        flight.cached,
        flight.streamed,
        flight.share,
        adapter=flight.adapter,
        session=flight.session,
    )
