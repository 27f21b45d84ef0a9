"""A scheduler and its replicas, with no engine and a clock that the test moves."""

from bench.simulated_gateway import Clock, Outbox
from warmgate.routing.balance.prefix_policy import PREFIX
from warmgate.routing.balance.replica import Replica
from warmgate.routing.balance.router import Router
from warmgate.routing.cache.key import read_prompt
from warmgate.routing.protocol.peer_messages import Reading, decode_batch, encode_batch
from warmgate.routing.protocol.table import Limits
from warmgate.routing.schedule.queue import Waiting
from warmgate.routing.schedule.scheduler import Scheduler
from warmgate.routing.schedule.ticket import Ticket

SECOND = 40_000  # bytes of prefill


class Pool:
    def __init__(self, replicas=1, max_requests=256, cache=10**7, engines=1, **limits):
        self.now, self.router, self.refused, self.is_starting = (
            0.0,
            Router(Outbox(Clock(), None)),
            {},
            False,
        )
        self.replicas = [Replica(str(n), str(n), max_requests) for n in range(replicas)]
        for replica in self.replicas:
            self.router.replicas[replica.url] = replica
            replica.take_reading(Reading(cache // 4, engines=engines), 0)
        self.scheduler = Scheduler(
            self.router, lambda *_: self.replicas, lambda _: self.is_starting
        )
        self.scheduler.limits = Limits(**limits)
        self._count = 0

    def measure(self):
        for replica in self.replicas:
            lease = self.router.begin(self.prompt(SECOND // 10), True, replica, 0, self.now)
            self.now += 0.1
            self.router.first_token(lease, self.now)
            self.router.release(lease, 1, self.now)
        return self

    def prompt(self, size, start=""):
        self._count += 1
        texts = [start] * bool(start) + [str(self._count).ljust(size)]
        return read_prompt({"messages": [{"role": "user", "content": t} for t in texts]}, 0)

    def ask(self, size, start="", streamed=True, policy=PREFIX, **fields):
        ticket = Ticket("m", self.prompt(size, start), streamed, policy, self.now, **fields)
        if lease := self.scheduler.try_now(ticket, self.now):
            return Waiting(ticket, self.now, self.now, False, lease=lease)
        one = self.scheduler.enqueue(ticket, self.now)
        self.wait(0)
        return one

    def hear(self, other, at=None):
        """What waits at another gateway."""
        state = other.scheduler.queues["m"].tell(other.now if at is None else at)
        self.scheduler.hear("peer", *decode_batch(encode_batch([state])), self.now)

    def first_token(self, ticket):
        self.router.first_token(ticket.lease, self.now)
        self.wait(0)

    def end(self, ticket):
        self.scheduler.release(ticket.lease, 1, self.now)
        self.wait(0)

    def wait(self, seconds):
        """Serves only when the scheduler has asked for it."""
        until = self.now + seconds
        while True:
            self.refused |= {one: one for one in self.scheduler.serve(self.now) if one.refused}
            if self.scheduler.due > until:
                break
            self.now = max(self.now, self.scheduler.due)
        self.now = until
