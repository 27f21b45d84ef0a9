"""Counts the work that each tenant of one priority has had, and delays those that are ahead.

This is the virtual token counter of arXiv 2401.00588: work is uncached prompt plus reply, over the
tenant's weight, and a tenant that comes back from a pause starts level with the others. A lead
adds to a request's rank, where VTC makes it the whole order. So among tenants that are nearly
level, the cheap and the warm still go first, as in arXiv 2501.14312.

Every gateway counts every request, whoever sent it.
"""

from collections.abc import Collection, Mapping
from math import inf

from msgspec import Struct

from ..balance.replica import Lease
from ..protocol.peer_messages import Flow, Stage

# A lead of one second of all the replicas' work delays a tenant by so many seconds.
GAIN = 60.0
_MEMORY = 1 - 1 / 128  # the weight left to the past at each request
_BEHIND_SECONDS = 0.1  # Leads change a little all the time, and that must not swap two ranks.
_PULL = 1 / 32  # towards a peer's count, at each of its messages
_CLOSE_SECONDS = 0.25  # of delay. Closer than that, each pull would only cause another message


class _Account(Struct, gc=False):
    served: float  # bytes, over the weight
    reply_bytes: float  # that a request is charged in advance


class TokenCounters:
    def __init__(self, now: float) -> None:
        self._accounts: dict[Flow, _Account] = {}
        self._advances: dict[Lease, float] = {}
        self._waiting: Collection[Flow] = ()  # at any gateway
        self._level = 0.0  # what the waiting tenant that is furthest behind has had
        self._least = -inf  # and what any is taken to have had
        self._began_at = now
        # Recent sums: the work and the time that it took, and replies and their requests' time.
        self._work, self._seconds = 1.0, 0.1
        self._reply_bytes, self._reply_seconds = 0.0, 1e-3

    @property
    def _seconds_per_byte(self) -> float:
        """Of delay, for a byte of lead."""
        return GAIN * self._seconds / self._work

    def delay(self, flow: Flow) -> float:
        """In seconds, for a tenant that waits."""
        return (self._accounts[flow].served - self._level) * self._seconds_per_byte

    def set_waiting(self, firsts: Mapping[Flow, float], now: float) -> None:
        """`firsts` has each waiting tenant's earliest rank. One that starts to wait is put behind
        the others' first requests, and not behind their whole queues, however old those are."""
        last = max([rank for one, rank in firsts.items() if one in self._waiting], default=now)
        # Several may have started to wait since the last call, and all go behind the others.
        new = [rank - _BEHIND_SECONDS for one, rank in firsts.items() if one not in self._waiting]
        start = self._level + min(last - min([now, *new]), 0) / self._seconds_per_byte
        for flow in firsts:
            account = self._account(flow)
            least = self._least if flow in self._waiting else max(self._least, start)
            account.served = max(account.served, least)
        self._waiting = firsts
        self._level = min([self._accounts[one].served for one in firsts], default=self._level)

    def hear(self, flow: Flow, delay: float) -> None:
        """Gateways that began to count at different times would otherwise differ for good."""
        if flow in self._waiting and abs(more := delay - self.delay(flow)) > _CLOSE_SECONDS:
            self._accounts[flow].served += _PULL * more / self._seconds_per_byte

    def begin(self, flow: Flow, lease: Lease, now: float) -> None:
        account = self._account(flow)
        if flow not in self._waiting:
            account.served = max(account.served, self._level)
        if not self._waiting:  # it takes nothing from anybody
            self._level = account.served
        # A tenant that waits for what no replica can give must not save up for ever.
        self._least = account.served - self._work
        advance = account.reply_bytes or lease.replica.scale.reply_bytes
        self._advances[lease] = advance = advance * (lease.stage is not Stage.PREFILL)
        work = (lease.uncached_bytes + advance + 1) / flow.weight
        account.served += work
        self._work = self._work * _MEMORY + work
        # A pause says nothing of how fast the replicas are.
        self._seconds = self._seconds * _MEMORY + min(now - self._began_at, self._seconds)
        self._began_at = now

    def end(self, flow: Flow, lease: Lease, reply_bytes: float, now: float) -> None:
        account, seconds = self._accounts[flow], now - lease.began_at
        if lease.stage is Stage.PREFILL:
            del self._advances[lease]
            return
        if reply_bytes:
            self._reply_bytes = self._reply_bytes * _MEMORY + reply_bytes
            self._reply_seconds = self._reply_seconds * _MEMORY + seconds
        else:  # its client hung up, which must not make it free
            reply_bytes = seconds * self._reply_bytes / self._reply_seconds
        account.served += (reply_bytes - self._advances.pop(lease)) / flow.weight
        account.reply_bytes += (reply_bytes - account.reply_bytes) / (
            8 if account.reply_bytes else 1
        )

    def _account(self, flow: Flow) -> _Account:
        if (account := self._accounts.get(flow)) is None:
            account = self._accounts[flow] = _Account(-inf, 0.0)
        return account
