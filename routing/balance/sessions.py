"""Where each session that a client has named was last answered.

The name is a hint that a prompt repeats the session's last one, even where their hashes part.
"""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..cache.prompt import Prompt
from .policy import Candidate
from .replica import Lease, Replica

REMEMBERED = 16_384


class _Turn(Struct, frozen=True, gc=False):
    url: str
    era: int
    size: int

    def is_at(self, replica: Replica) -> bool:
        return self.url == replica.url and self.era == replica.era


class Sessions:
    def __init__(self) -> None:
        self._last: OrderedDict[int, _Turn] = OrderedDict()  # the oldest first

    def credit(
        self, prompt: Prompt, replicas: Sequence[Replica], candidates: list[Candidate], matched: int
    ) -> None:
        """Adds to the session's replica a share of what lies past the best match of the hashes."""
        turn = self._last.get(prompt.session)
        if turn is None or (unexplained := min(turn.size, prompt.size) - matched) <= 0:
            return
        for position, replica in enumerate(replicas):
            if turn.is_at(replica):
                one, scale = candidates[position], replica.scale
                more = unexplained * scale.hints.share / scale.bytes_per_token
                candidates[position] = replace(one, cached_tokens=one.cached_tokens + more)

    def begin(self, lease: Lease) -> None:
        """One turn draws one request. So a name that many clients share cannot flood a replica."""
        turn = self._last.pop(lease.session, None)
        if turn and turn.is_at(lease.replica):
            lease.hinted_bytes = max(0, min(turn.size, lease.size) - lease.matched_bytes)

    def end(self, lease: Lease) -> None:
        """Of a request that has left its prompt in the cache."""
        if lease.replica.reading.caches_prefixes:
            self._last[lease.session] = _Turn(lease.replica.url, lease.era, lease.size)
        if len(self._last) > REMEMBERED:
            self._last.popitem(last=False)
