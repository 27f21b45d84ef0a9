"""One gateway's view of all replicas, kept from its own requests and from its peers' messages.

Every gateway applies the same three events per request (began, first token, ended), whoever
dispatched it. That is why many gateways decide as one would.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ..cache.forks import Forks
from ..cache.prompt import Prompt
from ..misses import Conversations
from ..poison import Crash, Suspects
from ..protocol.peer_messages import (
    Began,
    Cached,
    Crashed,
    Ended,
    FirstToken,
    Flow,
    PeerMessage,
    Read,
    Reading,
    Stage,
    Turn,
)
from .policy import Candidate, Request
from .replica import Lease, Replica
from .sessions import Sessions
from .slots import Popularity

_SNAPSHOT_SLICE = 1024


class Weighing(Struct, gc=False):
    """One prompt against some replicas. The lists are in the order of those."""

    replicas: Sequence[Replica]
    request: Request
    candidates: list[Candidate]
    cached_blocks: list[int]
    # The rest is set only where the replicas share their caches.
    costs: list[float] | None = None
    source: Replica | None = None  # Each would pull from it what it lacks of `cached_blocks`.
    own_blocks: Sequence[int] = ()
    decoders: Sequence[Replica] = ()  # Any other would hand the request over after its prefill.


class Outbox(Protocol):
    """The way to the other gateways."""

    is_linked: bool  # While it is not, no message is even made.

    def add(self, message: PeerMessage, is_urgent: bool = True) -> None: ...


class Router:
    def __init__(self, outbox: Outbox) -> None:
        self.replicas: dict[str, Replica] = {}  # by URL
        self._outbox = outbox
        self.is_cut_off = False  # from some peer
        self.leases: dict[int, Lease] = {}  # this gateway's own
        self._peer_leases: dict[str, dict[int, Lease]] = {}
        self.suspects = Suspects()
        self.adapters = Popularity()
        self._count = 0
        self.forks = Forks()
        self._sessions = Sessions()
        self.conversations = Conversations()

    def weigh(self, prompt: Prompt, replicas: Sequence[Replica], now: float) -> Weighing:
        matches = [replica.index.match(prompt) for replica in replicas]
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
        flow: Flow | None = None,
        pulled: int = 0,
        stage: Stage = Stage.WHOLE,
    ) -> Lease:
        self._count += 1
        lease = Lease(
            self._count, replica, prompt.hashes, prompt.ends, cached_blocks, streamed, flow
        )
        lease.adapter, lease.session = prompt.adapter, prompt.session
        lease.pulled, lease.stage = pulled, stage
        self.leases[lease.number] = lease
        self._begin(lease, now)
        if self._outbox.is_linked:
            self._outbox.add(_began(lease))
        return lease

    def first_token(self, lease: Lease, now: float) -> None:
        lease.replica.first_token(lease, now)
        if self._outbox.is_linked:
            self._outbox.add(FirstToken(lease.number))

    def release(self, lease: Lease, reply_bytes: int, now: float, is_awaited: bool = True) -> None:
        del self.leases[lease.number]
        self._end(lease, reply_bytes, now)
        if self._outbox.is_linked:
            self._outbox.add(Ended(lease.number, reply_bytes, lease.found_bytes), is_awaited)

    def take_reading(self, replica: Replica, reading: Reading, now: float) -> None:
        replica.take_reading(reading, now)
        if self._outbox.is_linked:
            self._outbox.add(Read(replica.url, reading))

    def add_turn(self, turn: Turn) -> None:
        self.conversations.add(turn)
        if self._outbox.is_linked:
            self._outbox.add(turn)

    def blame(self, digest: int, replica: Replica, weight: int, now: float) -> None:
        self.hear("", message := Crashed(digest, replica.url, weight, 0.0), now)
        if self._outbox.is_linked:
            self._outbox.add(message)

    def hear(self, peer: str, message: PeerMessage, now: float) -> Lease | None:
        """Returns the lease that has begun or ended, if any.

        Tables can differ, so messages on replicas or requests that we do not know are dropped.
        """
        leases = self._peer_leases.setdefault(peer, {})
        match message:
            case Began() if message.replica in self.replicas and message.number not in leases:
                leases[message.number] = lease = Lease(
                    message.number,
                    self.replicas[message.replica],
                    message.hashes,
                    message.ends,
                    message.cached,
                    message.streamed,
                    message.flow,
                    adapter=message.adapter,
                    session=message.session,
                    pulled=message.pulled,
                    stage=message.stage,
                )
                self._begin(lease, now)
                return lease
            case FirstToken() if message.number in leases:
                lease = leases[message.number]
                lease.replica.first_token(lease, now)
            case Ended() if message.number in leases:
                lease = leases.pop(message.number)
                lease.found_bytes = message.found_bytes
                self._end(lease, message.reply_bytes, now)
                return lease
            case Turn():
                self.conversations.add(message)
            case Read() if message.replica in self.replicas:
                self.replicas[message.replica].take_reading(message.reading, now)
            case Cached() if message.replica in self.replicas:
                replica = self.replicas[message.replica]
                replica.index.add_older(zip(message.hashes, message.sizes, strict=False))
                replica.trim()
            case Crashed(digest, url, weight, seconds_ago) if weight:
                self.suspects.add(digest, Crash(url, weight, now - seconds_ago))
            case Crashed():
                self.suspects.clear(message.digest)
        return None

    def drop_peer(self, peer: str, now: float) -> list[Lease]:
        """Returns its leases, which have now ended. What they left in the caches stays."""
        leases = list(self._peer_leases.pop(peer, {}).values())
        for lease in leases:
            self._end(lease, 0, now)
        return leases

    def running(self, now: float) -> Iterator[PeerMessage]:
        """Our own requests and all crashes, for a peer that has just connected."""
        for digest, crashes in self.suspects.by_body.items():
            for crash in crashes:
                yield Crashed(digest, crash.replica, crash.weight, now - crash.at)
        for lease in self.leases.values():
            yield _began(lease)
            if lease.computed:
                yield FirstToken(lease.number)

    def snapshot(self) -> Iterator[PeerMessage]:
        """All caches, in slices. Other work may go on between two slices."""
        for replica in list(self.replicas.values()):
            if replica.reading.cache_tokens:  # or the newcomer would cut it to the size it assumes
                yield Read(replica.url, replica.reading)
            hashes, sizes = replica.index.newest_first()
            for start in range(0, len(hashes), _SNAPSHOT_SLICE):
                end = start + _SNAPSHOT_SLICE
                yield Cached(replica.url, hashes[start:end], sizes[start:end])

    def _begin(self, lease: Lease, now: float) -> None:
        lease.replica.begin(lease, now)
        if lease.stage is Stage.DECODE:
            return
        if lease.adapter:
            self.adapters.note(lease.adapter)
        is_fork = 0 < lease.cached < len(lease.hashes)
        self.forks.note(lease.hashes[lease.cached - 1] if is_fork else None)
        if lease.session:
            self._sessions.begin(lease)

    def _end(self, lease: Lease, reply_bytes: int, now: float) -> None:
        lease.replica.end(lease, reply_bytes, now)
        if lease.session and (reply_bytes or lease.computed):
            self._sessions.end(lease)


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


def _began(lease: Lease) -> Began:
    return Began(
        lease.number,
        lease.replica.url,
        lease.hashes,
        lease.ends,
        lease.cached,
        lease.streamed,
        lease.flow,
        adapter=lease.adapter,
        session=lease.session,
        pulled=lease.pulled,
        stage=lease.stage,
    )
