"""Replicas that can pull cached prefixes from each other, and what is known of them together.

It is all learnt from the events that every gateway hears, so all come to the same picture.
"""

from math import exp, inf
from typing import Generic, TypeVar

R = TypeVar("R")

_LOAD_SECONDS = 20.0  # The prefill of about so long a past says how much is to come.
_PULL_MEMORY, _PULL_SECONDS = 0.9, 30.0
# So long after the last pull, one more is tried, however slow the earlier ones were.
_TRIAL_SECONDS = 60.0
# A pull must be so many times as fast as computing, since it also adds a call and its delay.
WORTHWHILE = 2.0
_ASSUMED = 5.0


class Rate:
    """How much has lately come in a second."""

    def __init__(self) -> None:
        self._sum, self._at, self._since = 0.0, 0.0, inf

    def add(self, amount: float, now: float) -> None:
        self._since = min(self._since, now - _LOAD_SECONDS / 10)
        self._sum, self._at = self._left(now) + amount, now

    def at(self, now: float) -> float:
        if not self._sum:
            return 0.0
        return self._left(now) / _LOAD_SECONDS / (1 - exp((self._since - now) / _LOAD_SECONDS))

    def _left(self, now: float) -> float:
        return self._sum * exp(min(self._at - now, 0) / _LOAD_SECONDS)


class SharedCache(Generic[R]):
    def __init__(self) -> None:
        self.sources: list[R] = []  # All that can be pulled from, also those that drain.
        self.serving: list[R] = []  # In an order that is the same at every gateway.
        self.prefill_load = Rate()  # In seconds, so it is how many replicas long prompts keep busy.
        self.pull_load = Rate()  # In bytes.
        self._pulled, self._pull_seconds = 0.0, 0.0
        self._measured_at = self._pulled_at = -inf

    def note_pull(self, size: int, now: float) -> None:
        self.pull_load.add(size, now)
        self._pulled_at = now

    def measure_pull(self, size: int, seconds: float, now: float) -> None:
        memory = min(_PULL_MEMORY, exp((self._measured_at - now) / _PULL_SECONDS))
        self._pulled = self._pulled * memory + size
        self._pull_seconds = self._pull_seconds * memory + seconds
        self._measured_at = now

    def needs_measuring(self, now: float) -> bool:
        return now > self._measured_at + _TRIAL_SECONDS / 2

    @property
    def pull_speed(self) -> float | None:
        """In bytes of prompt a second. A pull that fails is as slow as computing."""
        return self._pulled / self._pull_seconds if self._pull_seconds else None

    def gain(self, prefill_speed: float, now: float) -> float:
        """How many times as fast as computing a pull is taken to be."""
        if (speed := self.pull_speed) is None:
            return _ASSUMED
        is_trial_due = now > self._pulled_at + _TRIAL_SECONDS
        return max(speed / prefill_speed, WORTHWHILE * is_trial_due)
