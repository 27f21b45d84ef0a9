"""How many requests to have under way. It is told the time, and has no clock."""

import math

_FIRST_SIZE = 16
_ROUND_SECONDS = 0.5  # A shorter round would measure mostly noise.
_WORTHWHILE = 1.1  # the rate after a doubling, over the rate before it
_ROUNDS_OF_REST = 4


class Window:
    """It doubles while that brings more answers a second, and shrinks when requests are refused.

    After a step back it rests and then tries again, since replicas and other clients come and go.
    """

    def __init__(self, most: int, now: float) -> None:
        self.size = min(_FIRST_SIZE, most)
        self._most = most
        self._before: tuple[int, float] | None = None  # the size and rate before a doubling
        self._rest = 0
        self._shrunk_at = -math.inf
        self._began, self._answers = now, 0

    def answered(self, now: float) -> None:
        self._answers += 1
        if self._answers < 2 * self.size or now - self._began < _ROUND_SECONDS:
            return
        rate, before = self._answers / (now - self._began), self._before
        self.interrupted(now)
        if before and rate < _WORTHWHILE * before[1]:
            self.size, self._rest = before[0], _ROUNDS_OF_REST
        elif self._rest:
            self._rest -= 1
        elif self.size < self._most:
            self._before = self.size, rate
            self.size = min(2 * self.size, self._most)

    def refused(self, sent_at: float, now: float) -> None:
        # What was sent before the last shrinking says nothing about the present size.
        if sent_at > self._shrunk_at:
            self.size = max(1, self.size * 2 // 3)
            self._shrunk_at, self._rest = now, _ROUNDS_OF_REST
            self.interrupted(now)

    def interrupted(self, now: float) -> None:
        """Begins a new round, which is compared with no earlier one."""
        self._began, self._answers, self._before = now, 0, None
