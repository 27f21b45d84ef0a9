"""What a store holds, whichever kind it is. docs/usage.md describes the format for its users.

Every write can be repeated without harm, since an answer that is lost leaves open whether it ran.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, Protocol

from .usage import Usage

# It rises only for a change that this release must keep away from. New tables, keys, columns and
# fields are no such change: they are left as they are.
FORMAT = 1
# A gateway repeats a day's counts for so many days after it, and the store must know them again.
REPEAT_DAYS = 7
TIMEOUT_SECONDS = 3.0
_ALWAYS_ALLOWED_PART, _ALWAYS_ALLOWED_BYTES = 1 / 64, 64 * 2**20


class StoreError(Exception):
    """Its text completes "The store ... cannot be used: ", and never holds a password."""


def other_format(found: object) -> StoreError:
    return StoreError(
        f"it has format {found}, and this release reads format {FORMAT}. Upgrade warmgate"
    )


class Turn(NamedTuple):
    """What one response added to its conversation. It lasts as long as any that follows it."""

    id: str
    previous: str  # "" for the first
    items: bytes  # packed


class Space(NamedTuple):
    """In bytes. A store that does not tell its size has a `total` of 0."""

    own: int
    free: int
    total: int

    def allows(self, size: int) -> bool:
        """A tenant may hold as much as stays free, so each always leaves space for the next."""
        # A server that evicts other programs' keys is always full, and takes writes all the same.
        least = min(self.total * _ALWAYS_ALLOWED_PART, _ALWAYS_ALLOWED_BYTES)
        return not self.total or self.own + size <= max(self.free - size, least)


class Gate:
    """Times only the store's own work, so that a queue in front of it is never its fault."""

    def __init__(self, places: int) -> None:
        self._places = asyncio.Semaphore(places)
        self._timeouts = 0

    @contextlib.asynccontextmanager
    async def enter(self) -> AsyncIterator[None]:
        timeouts = self._timeouts
        async with self._places:
            if timeouts == self._timeouts:  # Otherwise, each in the queue would wait it out anew.
                try:
                    async with asyncio.timeout(TIMEOUT_SECONDS):
                        yield
                        return
                except TimeoutError:
                    self._timeouts += 1
        raise StoreError(f"it does not answer within {TIMEOUT_SECONDS:g} s")


class Backend(Protocol):
    """All methods but `aclose` raise StoreError. A day is in UTC, as YYYY-MM-DD."""

    name: str

    async def write_usage(self, day: str, writer: str, totals: Sequence[Usage]) -> int:
        """Takes all that this writer has counted, unless it has a later figure.

        Returns how many of the writer's requests it then holds.
        """

    async def read_usage(self, day: str) -> list[Usage]:
        """Summed over all writers."""

    async def days(self) -> list[str]: ...

    async def space(self, tenant: str) -> Space:
        """Also proves that it takes writes."""

    async def write_response(
        self, tenant: str, turn: Turn, response: bytes, earlier: Sequence[str], seconds: float
    ) -> None:
        """Keeps it for that long, and the `earlier` turns for at least as long."""

    async def read_response(self, tenant: str, id: str) -> bytes | None: ...

    async def read_turns(self, tenant: str, id: str, most: int) -> list[Turn]:
        """From that response's backwards, until one is missing. None if the response is gone."""

    async def delete_response(self, tenant: str, id: str) -> bool:
        """With its turn. Returns whether it was there."""

    async def remove_expired(self) -> bool:
        """Returns whether it holds any that a later call will have to remove."""

    async def aclose(self) -> None: ...
