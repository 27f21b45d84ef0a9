"""All clients' connections, and which of them gives way when descriptors or memory run out."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from ...routing.protocol.table import MIB, Limits
from .. import clock
from ..errors import unavailable
from ..tasks import OnePerTurn
from .buffers import ANSWERS, ARRIVING, CONNECTIONS, KEPT, Account, Buffers, Hold

# A client that has not sent or read a good piece for this long is slow.
SLOW_SECONDS = 0.5
# A new connection's request may be on its way, or not yet read.
IDLE_SECONDS = 0.25
# So that a low `buffered_bytes` still leaves room for thousands of connections.
LEAST_CONNECTION_BYTES = 256 * MIB
_WATCH_SECONDS = 0.1


class Client(Protocol):
    def holds(self, account: Account) -> bool: ...
    def drop(self) -> None: ...
    def refuse_body(self) -> None: ...
    def has_read_more(self) -> bool: ...
    def read_ahead(self) -> None: ...


class Line(OrderedDict[Client, float]):
    """Clients that the gateway waits for, each with the time since when. The longest is first."""

    def restart(self, client: Client) -> None:
        self[client] = clock.awake()
        self.move_to_end(client)

    def longest(self, seconds: float, account: Account | None = None) -> Client | None:
        """The first that has been waited for so long, and holds bytes of the account."""
        latest = clock.awake() - seconds
        for client, since in self.items():
            if since > latest:
                break
            if account is None or client.holds(account):
                return client
        return None


class Clients:
    def __init__(
        self, buffers: Buffers, limits: Callable[[], Limits], most: Callable[[], int]
    ) -> None:
        """`most` says for how many connections there are descriptors."""
        self.limits = limits
        self.open: set[Client] = set()
        self.idle = Line()  # no whole request has come: none at all, or part of a head or a body
        self.senders = Line()  # those of them whose body is being read
        self.readers = Line()  # they have not taken all that was written to them
        self.large_reads = OnePerTurn()  # of their answers, from the engines
        self._buffers = buffers
        self._count_most, self._most = most, most()

    def hold(self, least_limit: int = 0) -> Hold:
        return Hold(self._buffers, max(self.limits().buffered_bytes, least_limit), self._make_room)

    def add(self, client: Client) -> None:
        self.open.add(client)
        self.idle.restart(client)

    def forget(self, client: Client) -> None:
        self.open.discard(client)
        for line in (self.idle, self.senders, self.readers):
            line.pop(client, None)

    def has_room_for_connection(self) -> bool:
        is_full = len(self.open) >= self._most or self._fills_memory()
        return not is_full or self.close_one()

    def check_room_for_request(self) -> None:
        """The last sixteenth is left to probes and peers, and to telling clients so."""
        is_full = len(self.open) - len(self.idle) > self._most * 15 // 16
        if is_full and not self._drop_slowest_reader(None):
            message = "The gateway has no file descriptors to spare. Raise its `ulimit -Hn`."
            raise unavailable("overloaded", message)

    def close_one(self) -> bool:
        if client := self.idle.longest(IDLE_SECONDS):
            client.drop()
            return True
        return not self.idle and self._drop_slowest_reader(None)

    async def watch(self, is_crowded: Callable[[], bool]) -> None:
        """`is_crowded` says whether requests wait for a place, which a slow reader may hold."""
        counted_at = 0.0
        while True:
            if time.monotonic() - counted_at > 1:
                self._most, counted_at = self._count_most(), time.monotonic()
            await asyncio.sleep(_WATCH_SECONDS)
            now, patience, others_wait = clock.awake(), self.limits().read_seconds, is_crowded()
            for client, since in list(self.readers.items()):
                if client not in self.readers:
                    continue
                if client.has_read_more():
                    self.readers.restart(client)
                elif now - since > patience:
                    client.drop()
                elif others_wait and now - since > SLOW_SECONDS:
                    client.read_ahead()

    def _fills_memory(self) -> bool:
        limit = max(self.limits().buffered_bytes, LEAST_CONNECTION_BYTES)
        return self._buffers[CONNECTIONS] >= limit

    def _make_room(self, account: Account) -> bool:
        if account == CONNECTIONS:
            return self.close_one()
        if account in (ANSWERS, KEPT):
            return self._drop_slowest_reader(account)
        if account == ARRIVING and (client := self.senders.longest(SLOW_SECONDS, account)):
            client.refuse_body()
            return True
        return False

    def _drop_slowest_reader(self, account: Account | None) -> bool:
        while client := self.readers.longest(SLOW_SECONDS, account):
            if not client.has_read_more():
                client.drop()
                return True
            self.readers.restart(client)
        return False
