"""The controller's one source of time. On a loop with virtual time, it tells that time."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

# Whatever waits reads the clock twice as often as this. So in a longer gap, we did not run.
_GAP_SECONDS = 1.0


class Clock:
    def __init__(self) -> None:
        self._read_at, self._lost = math.inf, 0.0

    def real(self) -> float:
        """For what runs out whether we run or not, as the leadership does."""
        return asyncio.get_running_loop().time()

    def now(self) -> float:
        """It stands still while we are paused or starved, so that nobody else is blamed."""
        before, self._read_at = self._read_at, self.real()
        self._lost += max(0.0, self._read_at - before - _GAP_SECONDS)
        return self._read_at - self._lost

    async def within(self, seconds: float, work: Awaitable[T]) -> T:
        """Cancels the work and raises TimeoutError, if it takes longer."""
        task, deadline = asyncio.ensure_future(work), self.now() + seconds
        try:
            while not (await asyncio.wait([task], timeout=_GAP_SECONDS / 2))[0]:
                if self.now() >= deadline:
                    raise TimeoutError
            return task.result()
        finally:
            task.cancel()

    async def until(self, condition: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = self.now() + seconds
        while not condition() and self.now() < deadline:
            await asyncio.sleep(0.05)
