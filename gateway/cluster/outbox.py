"""Gathers the news for the other gateways into batches, and sends each batch over every link."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from ...routing.protocol.peer_messages import (
    ENDED_SECONDS,
    PeerMessage,
    encode_batch,
    next_batch_due,
)
from .peer_link import PeerLink


class Outbox:
    def __init__(self) -> None:
        self.links: dict[str, PeerLink] = {}  # By the peer's id.
        self.is_linked = False
        self._batch: list[PeerMessage] = []
        self._latest: Callable[[float], list[PeerMessage]] | None = None
        self._batch_due, self._flush_at = 0.0, math.inf
        self._timer: asyncio.TimerHandle | None = None

    def link(self, link: PeerLink) -> None:
        self.flush()  # What is batched is already part of the link's greeting.
        self.links[link.peer], self.is_linked = link, True

    def unlink(self, link: PeerLink) -> None:
        del self.links[link.peer]
        self.is_linked = bool(self.links)

    def add(self, message: PeerMessage, is_urgent: bool = True) -> None:
        self._batch.append(message)
        self._flush_by(self._batch_due if is_urgent else time.monotonic() + ENDED_SECONDS)

    def add_latest(self, news: Callable[[float], list[PeerMessage]]) -> None:
        """For news that each change outdates. It is asked for when the batch leaves."""
        self._latest = news
        self._flush_by(self._batch_due)

    def hurry(self) -> None:
        if self._batch:
            self._flush_by(self._batch_due)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        now = time.monotonic()
        self.send(self._batch + self._latest(now) if self._latest else self._batch)
        self._batch, self._latest, self._timer, self._flush_at = [], None, None, math.inf
        self._batch_due = next_batch_due(self._batch_due, now)

    def send(self, messages: Sequence[PeerMessage]) -> None:
        """At once, past the batch."""
        batch = encode_batch(messages)
        for link in self.links.values() if messages else ():
            link.send(batch)

    def _flush_by(self, at: float) -> None:
        if at < self._flush_at:
            if self._timer:
                self._timer.cancel()
            self._flush_at, delay = at, max(0, at - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay, self.flush)
