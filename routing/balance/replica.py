"""What is known of one replica: its cache, and its load from all gateways together."""

from collections import deque
from collections.abc import Sequence
from math import inf

from msgspec import Struct

from ..cache.index import CacheIndex
from ..cache.prompt import Prompt
from ..protocol.peer_messages import Flow, Reading, Stage
from ..protocol.table import Figures
from .policy import Candidate
from .prefill import PrefillQueue
from .shared_cache import SharedCache
from .slots import Slots
from .trust import Trust
from .window import Window

# For an engine that does not report its cache. It sizes the index, and never makes a replica full.
ASSUMED_CACHE_TOKENS = 1_000_000
_STALLING_BYTES = 2048  # A shorter prefill hardly holds up the streams beside it.
_RECENT_READINGS = 15  # about half a minute
_STALE_SECONDS = 10.0  # An engine that has not been read for so long has no rates.


class TokenScale:
    """What the `usage` in a model's answers has taught, and their length."""

    def __init__(self) -> None:
        self.bytes_per_token = 4.0
        self.reply_bytes = 0.0
        self.hashes = Trust(1.0)  # in a prefix whose hashes match
        self.hints = Trust(0.5)  # in the rest of a session's last prompt
        self._bytes, self._tokens = 1024.0, 256.0
        self._written, self._seconds = 2.0, 0.1  # A guess, which the first answer outweighs.

    @property
    def tokens_per_second(self) -> float:
        """Of one answer."""
        return self._written / self._seconds

    def learn_pace(self, tokens: int, seconds: float) -> None:
        self._written, self._seconds = self._written * 0.95 + tokens, self._seconds * 0.95 + seconds

    def learn(self, size: int, tokens: int) -> None:
        # Outside these bounds the prompt was cut short, or is mostly the template's text.
        if tokens <= size <= 16 * tokens:
            self._bytes = self._bytes * 0.98 + size
            self._tokens = self._tokens * 0.98 + tokens
            self.bytes_per_token = self._bytes / self._tokens


class Lease(Struct, eq=False):
    """One request's booked place at one replica. It is released once."""

    number: int
    replica: "Replica"
    hashes: list[int]
    ends: list[int]
    cached: int  # blocks that were expected in the cache
    streamed: bool
    flow: Flow | None = None
    adapter: int = 0
    computed: bool = False
    is_oversized: bool = False
    began_at: float = 0.0
    session: int = 0
    hinted_bytes: int = 0  # past the blocks that were expected, what its session's last prompt had
    found_bytes: int | None = None  # in the cache, if the engine has said
    era: int = 0
    size: int = 0
    matched_bytes: int = 0
    candidates: Sequence[Candidate] = ()  # How the replicas looked when this one was chosen.
    stage: Stage = Stage.WHOLE
    pulled: int = 0  # The last so many of the cached blocks come from another replica.
    source: "Replica | None" = None  # Only the gateway that sends it knows which.
    prefilled_before: float = 0.0  # The replica's total, less what it had yet to do.

    def __post_init__(self) -> None:
        self.era, self.size = self.replica.era, self.ends[-1] if self.ends else 0
        self.matched_bytes = self.ends[self.cached - 1] if self.cached else 0

    @property
    def uncached_bytes(self) -> int:
        return self.size - self.matched_bytes

    @property
    def pulled_bytes(self) -> int:
        own = self.cached - self.pulled
        return self.matched_bytes - (self.ends[own - 1] if own else 0)

    def decode_seconds(self, now: float) -> float:
        """Its time at the replica so far, less what its prefill should have taken."""
        return max(0.0, now - self.began_at - self.uncached_bytes / self.replica.prefill.speed)

    def note_found(self, share: float) -> None:
        """Of the prompt, by the engine. One that has never found anything may just not say."""
        if share or self.replica.reports_hits:
            self.replica.reports_hits, self.found_bytes = True, int(share * self.size)


class Replica:
    def __init__(self, id: str, url: str, max_requests: int) -> None:
        self.id = id
        self.url = url  # what peers know it by
        self.max_requests = max_requests
        self.longest_prompt = float("inf")  # in tokens
        self.scale = TokenScale()
        self.index = CacheIndex()
        self.prefill: PrefillQueue[Lease] = PrefillQueue()
        self.cache_address = "", 0  # Where its peers pull from it.
        self.shared: SharedCache[Replica] | None = None
        self.streams = self.stream_bytes = 0  # Its requests that it is to answer.
        self._arriving: dict[Lease, None] = {}  # Their prompts are not yet whole in its cache.
        self._prefilled, self._pulled_at = 0, -inf
        self.reports_hits = False
        self.window = Window()
        self.slots = Slots()
        self.reading = Reading()
        self.read_at = float("-inf")
        self.weights = ""
        self.group = ""  # data-parallel ranks of one group fail together
        self.variant: object = None  # Replicas of one variant take and refuse the same requests
        self.errors = self.refusals = 0  # of its answers to this gateway, in a row
        self.answered_at = self.failing_until = float("-inf")
        self._recent: deque[tuple[float, Reading]] = deque(maxlen=_RECENT_READINGS)
        self.era = 0  # counts the times that its cache was lost
        self._read_while_busy = False
        self.owned = 0
        self.owned_peak = 0  # since the engine was last asked
        self.unowned = 0
        self.context_bytes = 0
        self._unconfirmed_bytes = 0  # of prompts that look too long, and so push nothing out
        self.began_at = float("-inf")  # of its newest request
        self.usual_seconds = 0.0  # that a request stays; 0: none has ended yet
        self.ended = self.freed_bytes = 0  # totals

    @property
    def requests(self) -> int:
        return self.owned + self.unowned

    def figures(self, now: float) -> Figures:
        if len(self._recent) < 2 or now > self.read_at + _STALE_SECONDS:
            return Figures(self.requests)
        (began, old), (ended, new) = self._recent[0], self._recent[-1]
        queries, firsts = new.cache_queries - old.cache_queries, new.first_tokens - old.first_tokens
        seconds = max(ended - began, 1.0)
        return Figures(
            self.requests,
            max(0.0, firsts) / seconds,
            max(0.0, new.prompt_tokens - old.prompt_tokens) / seconds,
            (new.cache_hits - old.cache_hits) / queries if queries > 0 else None,
            (new.first_token_seconds - old.first_token_seconds) / firsts if firsts > 0 else None,
        )

    @property
    def is_ours(self) -> bool:
        """Or else the others who send to it would take every place that we left."""
        return 8 * self.unowned <= self.owned

    @property
    def is_paced(self) -> bool:
        """Whether we can tell when it needs more prefill. What reports no KV cache may be many
        servers."""
        return self.prefill.is_measured and self.reading.cache_tokens > 0 and self.is_ours

    @property
    def cache_bytes(self) -> float:
        return self.reading.cache_tokens * self.scale.bytes_per_token

    def wants_prefill(self, now: float) -> bool:
        return self.prefill.dry_at - self.prefill.lead <= now or not self.is_paced

    @property
    def free_bytes(self) -> float:
        """The cache that running requests leave."""
        if not self.owned or not self.reading.cache_tokens:
            return inf
        free = self.reading.cache_tokens * self.scale.bytes_per_token - self.index.pinned_bytes
        return free if free > 0 else 0

    def is_too_short_for(self, size: int) -> bool:
        """The engine will refuse such a prompt, or it is a batch. It needs no room."""
        return size > self.longest_prompt * self.scale.bytes_per_token

    def prefills_for(self, prompt: Prompt, blocks: int) -> int:
        """Of the prompt's first blocks, the bytes that one request has yet to compute here."""
        for lease in self.prefill.requests:
            if lease.cached < blocks <= len(lease.hashes) and (
                lease.hashes[blocks - 1] == prompt.hashes[blocks - 1]
            ):
                return prompt.size_of(blocks) - prompt.size_of(lease.cached)
        return 0

    @property
    def pulling_bytes(self) -> int:
        """Only a stream tells when its pull has ended."""
        return sum([one.pulled_bytes for one in self._arriving if one.pulled and one.streamed])

    def computed_blocks(self, prompt: Prompt) -> int:
        """Those that a peer could pull now."""
        blocks = self.index.match(prompt)
        for lease in self._arriving:
            had = lease.cached - lease.pulled
            if had < min(blocks, len(lease.hashes)) and lease.hashes[had] == prompt.hashes[had]:
                blocks = had
        return blocks

    def has_room(self, prompt: Prompt) -> bool:
        if self.owned + self.unowned >= self.max_requests:
            return False
        return not (self.owned and self.reading.cache_tokens) or self.fits(prompt, self.free_bytes)

    def fits(self, prompt: Prompt, free_bytes: float) -> bool:
        size = prompt.size
        if size <= free_bytes or self.is_too_short_for(size):
            return True
        return self.index.unpinned_bytes(prompt) <= free_bytes

    def begin(self, lease: Lease, now: float) -> None:
        self.began_at = lease.began_at = now
        self.owned += 1
        if self.owned > self.owned_peak:
            self.owned_peak = self.owned
        if lease.adapter:
            self.slots.begin(lease.adapter)
        size = lease.size
        self.context_bytes += size
        if self.is_too_short_for(size):
            lease.is_oversized = True
            self._unconfirmed_bytes += size
        cached = int(lease.matched_bytes * self.scale.hashes.share)
        if lease.stage is not Stage.PREFILL:
            self.streams, self.stream_bytes = self.streams + 1, self.stream_bytes + size
        if self.shared:
            self._begin_shared(self.shared, lease, now)
        if lease.stage is not Stage.DECODE:
            self.prefill.add(lease, size - cached, lease.streamed, now)
        # Nothing is evicted yet: the engine may still refuse it.
        self.index.pin(lease.hashes, lease.ends)

    def first_token(self, lease: Lease, now: float) -> None:
        lease.computed = True
        if self.shared and lease.pulled and lease in self._arriving:
            self._measure_pull(self.shared, lease, now)
        self._arriving.pop(lease, None)
        self.prefill.first_token(lease, now, is_telling=not lease.pulled)
        self.trim()

    def _begin_shared(self, shared: "SharedCache[Replica]", lease: Lease, now: float) -> None:
        self._arriving[lease] = None
        lease.prefilled_before = self._prefilled - self.prefill.backlog(now)
        self._prefilled += (work := lease.uncached_bytes)
        if work >= _STALLING_BYTES:
            shared.prefill_load.add(work / self.prefill.speed, now)
        if lease.pulled:
            shared.note_pull(lease.pulled_bytes, now)

    def _measure_pull(self, shared: "SharedCache[Replica]", lease: Lease, now: float) -> None:
        """Its time, less that of all prefill that may have gone before it, if that is little."""
        others = (self._prefilled - lease.prefilled_before) / self.prefill.speed
        # Pulls share a link, so one counts only from the end of the one before.
        seconds, self._pulled_at = now - max(lease.began_at, self._pulled_at), now
        if 4 * others <= lease.pulled_bytes / self.prefill.speed or seconds > 2 * others:
            shared.measure_pull(lease.pulled_bytes, max(seconds - others, seconds / 4), now)

    def end(self, lease: Lease, reply_bytes: int, now: float) -> None:
        """A reply of no bytes means that the request failed or was given up."""
        self.owned -= 1
        if not self.owned and self._read_while_busy:
            self.unowned = 0  # an engine counts each prompt of a batch, so those may have been ours
        self.context_bytes -= lease.size
        if lease.stage is not Stage.PREFILL:
            self.streams, self.stream_bytes = self.streams - 1, self.stream_bytes - lease.size
        self._arriving.pop(lease, None)
        if lease.is_oversized:
            self._unconfirmed_bytes -= lease.size
        self.prefill.discard(lease, now)
        if lease.adapter:
            self.slots.end(lease.adapter, bool(reply_bytes or lease.computed))
        if reply_bytes:
            self.scale.reply_bytes += (reply_bytes - self.scale.reply_bytes) / 64
        if lease.found_bytes is not None:
            self.scale.hashes.learn(lease.matched_bytes, lease.found_bytes)
            self.scale.hints.learn(lease.hinted_bytes, lease.found_bytes - lease.matched_bytes)
        computed = (
            len(lease.hashes) if reply_bytes or lease.computed else lease.cached - lease.pulled
        )
        if lease.era != self.era or not self.reading.caches_prefixes:
            computed = reply_bytes = 0
        pinned = self.index.pinned_bytes
        self.index.unpin(lease.hashes, lease.ends, computed, reply_bytes)
        self.freed_bytes += pinned - self.index.pinned_bytes
        self.ended += 1
        weight = 0.125 if self.ended > 8 else 1 / self.ended
        self.usual_seconds += (now - lease.began_at - self.usual_seconds) * weight
        self.trim()

    def forget(self) -> None:
        self.era += 1
        self.index.forget()

    def trim(self) -> None:
        # Host memory holds a copy of all that the device does, so the larger of the two counts.
        tokens = max(self.reading.cache_tokens, self.reading.host_tokens) or ASSUMED_CACHE_TOKENS
        self.index.evict(tokens * self.scale.bytes_per_token + self._unconfirmed_bytes)

    def take_reading(self, reading: Reading, now: float) -> None:
        before = self.reading
        # Two readings can cross on their way, so a small fall in the total proves nothing.
        fell = reading.prompt_tokens < before.prompt_tokens / 2
        if fell or (before.started and reading.started != before.started):
            self.forget()
            self._recent.clear()
        self._recent.append((now, reading))
        self.prefill.engines = reading.engines
        self.window.update(reading, self.owned, self.ended, now)
        # An engine's gauges lag, so only load that is there twice in a row counts.
        self.unowned = min(before.unowned, reading.unowned)
        self.reading, self.read_at, self._read_while_busy = reading, now, self.owned > 0
        self.trim()
