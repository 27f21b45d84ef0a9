"""The Ray actor that holds the controller's leadership. It is safe to lose."""

import time
from collections.abc import Callable

TERM_SECONDS = 6.0


class StateActor:
    """Its methods are coroutines, so that Ray runs one at a time."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now, self._holder, self._expires = now, "", 0.0

    async def lease(self, holder: str) -> str:
        """Takes or renews the leadership if it can. Returns who holds it."""
        if holder == self._holder or self._now() >= self._expires:
            await self.seize(holder)
        return self._holder

    async def seize(self, holder: str) -> None:
        self._holder, self._expires = holder, self._now() + TERM_SECONDS

    async def give_up(self, holder: str) -> None:
        if holder == self._holder:
            self._expires = 0.0
