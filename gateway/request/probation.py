"""Keeps a body that kills engines from killing them all, without blaming its neighbours.

A replica's death leaves several suspects. They are sent again one at a time, the last to arrive
first, so that a second death points to one of them.
"""

import asyncio
import time

from xxhash import xxh3_64

from ...routing.poison import BAN_SECONDS
from ..errors import Refusal

_TURN_SECONDS = 0.5
_MAX_WAIT_SECONDS = 3.0
_PATIENCE = 10  # both are so much longer once a second death has not told them apart
_POLL_SECONDS = 0.02


def digest_of(path: str, body: list[bytes], seed: int) -> int:
    state = xxh3_64(path.encode(), seed)
    for piece in body:
        state.update(piece)
    return state.intdigest()


def banned() -> Refusal:
    message = (
        "Several engines have died while they worked on this very request, so it is refused for "
        f"{BAN_SECONDS:g} s. Change the request. The engines' logs say why they died."
    )
    return Refusal(422, "request_kills_engines", message, headers={"x-should-retry": "false"})


class Probation:
    """The turns of one model's suspects."""

    def __init__(self) -> None:
        self._waiting: dict[object, float] = {}
        self._holder: object = None
        self._until = 0.0

    async def take_turn(self, suspect: object, last_sent: float, deaths: int) -> None:
        """Returns without a turn if there are too many to wait for."""
        patience = _PATIENCE if deaths > 1 else 1
        self._waiting[suspect] = last_sent
        deadline = time.monotonic() + _MAX_WAIT_SECONDS * patience
        try:
            while time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
                now = time.monotonic()
                if now >= self._until and last_sent == max(self._waiting.values()):
                    self._holder, self._until = suspect, now + _TURN_SECONDS * patience
                    return
        finally:
            del self._waiting[suspect]

    def end_turn(self, suspect: object) -> None:
        if self._holder is suspect:
            self._holder, self._until = None, 0.0
