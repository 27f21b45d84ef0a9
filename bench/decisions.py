"""What one decision of the scheduler costs, with 1,024 requests waiting for 64 replicas.

python -m bench.decisions
"""

import json
import statistics
import time
from collections import defaultdict
from unittest.mock import patch

from warmgate.routing.protocol.table import Limits
from warmgate.routing.schedule.queue import Waiting
from warmgate.routing.schedule.scheduler import Scheduler
from warmgate.routing.schedule.ticket import Ticket

from .simulator import HARDWARE, Setting, Simulation, prepare
from .workloads import make_trace

REPLICAS, WAITING = 64, 1024

_seconds: defaultdict[str, list[float]] = defaultdict(list)


class _Timed(Scheduler):
    """Notes the calls that it gets while enough requests wait."""

    def _is_full(self) -> bool:
        return any(len(queue.waiting) >= WAITING for queue in self.queues.values())

    def enqueue(self, ticket: Ticket, now: float) -> Waiting:
        started = time.thread_time()
        one = super().enqueue(ticket, now)
        if self._is_full():
            _seconds["ranking a newcomer"].append(time.thread_time() - started)
        return one

    def serve(self, now: float) -> list[Waiting]:
        started = time.thread_time()
        decisions = super().serve(now)
        seconds, sent = time.thread_time() - started, len(decisions)
        if self._is_full() and sent:
            _seconds["sending one"] += [seconds / sent] * sent
        elif self._is_full():
            _seconds["finding nothing to send"].append(seconds)
        return decisions


def main() -> None:
    """The first requests let it measure the engines. Then more come than they can do."""
    trace = make_trace("chats", 1, REPLICAS)[:7000]
    hurried = [(at if at < 5 else 5 + at / 5, row) for at, row in trace]
    setting = Setting(
        gateways=1,
        replicas=[HARDWARE] * REPLICAS,
        limits=Limits(queue_requests=len(hurried), queue_seconds=600),
    )
    with patch("bench.simulated_gateway.Scheduler", _Timed):
        Simulation(setting).run(prepare(hurried))
    for call, seconds in _seconds.items():
        cuts = statistics.quantiles(seconds, n=100)
        found = {"mean": statistics.mean(seconds), "p50": cuts[49], "p99": cuts[98]}
        milliseconds = {f"{name}_ms": round(1000 * value, 3) for name, value in found.items()}
        print(json.dumps({"call": call, "times": len(seconds), **milliseconds}))


if __name__ == "__main__":
    main()
