"""Work in the background: a task for each member of a set, and actions that take turns."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

log = logging.getLogger(__name__)


class KeyedTasks(Generic[Key]):
    def __init__(self, work: Callable[[Key], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._tasks: dict[Key, asyncio.Task[None]] = {}

    def keep(self, keys: Iterable[Key]) -> None:
        wanted = set(keys)
        for key in self._tasks.keys() - wanted:
            self._tasks.pop(key).cancel()
        for key in wanted - self._tasks.keys():
            self.start(key)

    def start(self, key: Key) -> None:
        """Unless it runs already. It is forgotten when its work returns."""
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._persist(key))

    async def _persist(self, key: Key) -> None:
        while True:
            try:
                await self._work(key)
                del self._tasks[key]
                return
            except Exception:
                log.exception("A background task failed, and starts again")
                await asyncio.sleep(1)


class OnePerTurn:
    """Runs one action in each turn of the event loop, so that many cannot make a turn long."""

    def __init__(self) -> None:
        self._actions: deque[Callable[[], None]] = deque()

    def add(self, action: Callable[[], None]) -> None:
        self._actions.append(action)
        if len(self._actions) == 1:
            asyncio.get_running_loop().call_soon(self._run_next)

    def _run_next(self) -> None:
        action = self._actions.popleft()
        if self._actions:
            asyncio.get_running_loop().call_soon(self._run_next)
        action()
