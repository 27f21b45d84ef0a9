"""Finds poison requests, whose bodies keep crashing engines. All gateways refuse the same ones."""

from msgspec import Struct

BAN_SECONDS = 300.0
HEAVY, LIGHT = 2, 1
# Two deaths may be chance, unless both came the instant that the body did.
_BANNED_AT_WEIGHT, _BANNED_AT_DEATHS = 4, 3
SAME_DEATH_SECONDS = 1.0
_MAX_BODIES = 4096


class Crash(Struct, frozen=True):
    replica: str
    weight: int
    at: float


class Suspects:
    def __init__(self) -> None:
        self.by_body: dict[int, list[Crash]] = {}  # by digest, the longest unchanged first

    def add(self, digest: int, crash: Crash) -> None:
        crashes = self._recent(digest, crash.at)
        # Many clients may send the same body at once, and one death counts once.
        for other in crashes:
            if other.replica == crash.replica and abs(crash.at - other.at) < SAME_DEATH_SECONDS:
                return
        self.by_body.pop(digest, None)
        self.by_body[digest] = [*crashes[-_BANNED_AT_DEATHS:], crash]
        if len(self.by_body) > _MAX_BODIES:
            del self.by_body[next(iter(self.by_body))]

    def clear(self, digest: int) -> None:
        self.by_body.pop(digest, None)

    def expire(self, now: float) -> None:
        while self.by_body and not self._recent(oldest := next(iter(self.by_body)), now):
            del self.by_body[oldest]

    def is_suspect(self, digest: int, now: float) -> bool:
        return bool(self._recent(digest, now))

    def is_banned(self, digest: int, now: float) -> bool:
        weights = [crash.weight for crash in self._recent(digest, now)]
        return len(weights) >= _BANNED_AT_DEATHS or sum(weights) >= _BANNED_AT_WEIGHT

    def _recent(self, digest: int, now: float) -> list[Crash]:
        crashes = self.by_body.get(digest, [])
        return crashes if crashes and now - crashes[-1].at < BAN_SECONDS else []
