"""Tries a routing policy on every workload, in virtual time.

python -m bench.simulate [--policy package.module:Class] [--trace FILE] [--gateways 1 4 8]
python -m bench.simulate --scale
"""

import argparse
import gc
import json
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from warmgate.cli.bench.trace import read_trace
from warmgate.routing.balance.policies import PolicyError, load_policy
from warmgate.routing.balance.replica import Replica
from warmgate.routing.balance.router import Router
from warmgate.routing.cache.index import MAX_IDLE_BLOCKS, CacheIndex
from warmgate.routing.cache.key import read_prompt
from warmgate.routing.protocol.table import Limits
from warmgate.routing.schedule.scheduler import Scheduler
from warmgate.routing.schedule.ticket import Ticket

from .simulated_gateway import Clock, Outbox
from .simulator import HARDWARE, Arrival, Outcome, Setting, Simulation, prepare
from .workloads import WORKLOADS, make_trace

_SLOW = replace(HARDWARE, prefill_tokens_per_second=4000, cache_tokens=400_000, step_seconds=0.03)
_FAST = replace(HARDWARE, prefill_tokens_per_second=16_000, cache_tokens=1_600_000)


def _cases(args: argparse.Namespace) -> Iterator[tuple[str, list[Arrival], Setting]]:
    policy = partial(load_policy, args.policy)
    usual = Setting(policy=policy, linked=not args.cut_off, streamed=not args.whole_answers)
    usual.limits = Limits(queue_seconds=args.queue_seconds)
    usual.tenants = args.tenants
    for path in args.trace:
        yield path.stem, prepare(read_trace(path), args.load), usual
    if not args.trace:
        yield from ((name, prepare(make_trace(name)), usual) for name in WORKLOADS)
        yield "unequal", prepare(make_trace("chats")), replace(usual, replicas=[_SLOW, _FAST] * 4)


def _by_size(outcome: Outcome) -> dict[str, tuple[int, float]]:
    """The requests, and their mean time to the first token."""
    classes: dict[str, list[float]] = {}
    for tokens, seconds in sorted(zip(outcome.uncached_tokens, outcome.first_token, strict=True)):
        least = max(bound for bound in (0, 4000, 16_000, 32_000, 64_000) if bound <= tokens)
        classes.setdefault(f"from {least}", []).append(seconds)
    return {name: (len(each), round(statistics.mean(each), 1)) for name, each in classes.items()}


def _compare(args: argparse.Namespace) -> None:
    for name, arrivals, setting in _cases(args):
        setting.restart_at = arrivals[len(arrivals) // 2].at if args.restart else None
        for gateways in args.gateways:
            outcome = Simulation(replace(setting, gateways=gateways)).run(arrivals)
            row: dict[str, object] = {
                "workload": name,
                "gateways": gateways,
                "hit_rate": round(outcome.hit_rate, 3),
                "first_token_seconds": round(outcome.mean_first_token, 2),
                "first_token_p99": round(outcome.first_token_at(99), 1),
                "seconds": round(statistics.mean(outcome.duration), 1),
                "refused": len(outcome.refused),
            }
            if args.by_size:
                row["by_uncached_tokens"] = _by_size(outcome)
            print(json.dumps(row), flush=True)


def _at_scale(gateways: int, replicas: int) -> dict[str, object]:
    arrivals = prepare([pair for pair in make_trace("chats", 1, replicas) if pair[0] < 50])
    setting = Setting(gateways, [HARDWARE] * replicas)
    gc.disable()  # one process holds every gateway here, and its collections are nobody's cost
    outcome = Simulation(setting).run(arrivals)
    alone = Simulation(replace(setting, gateways=1)).run(arrivals)
    gc.enable()
    count, seconds = len(arrivals), arrivals[-1].at
    return {
        "gateways": gateways,
        "replicas": replicas,
        "requests_per_second": round(count / seconds),
        "hit_rate_to_one_gateways": round(outcome.hit_rate / alone.hit_rate, 3),
        "first_token_to_one_gateways": round(outcome.mean_first_token / alone.mean_first_token, 3),
        "microseconds_per_decision": round(1e6 * outcome.decision_seconds / count),
        "microseconds_per_request_heard": round(
            1e6 * outcome.hearing_seconds / count / (gateways - 1)
        ),
        "kib_per_second_each_way": round(outcome.peer_bytes / gateways / seconds / 1024),
    }


def _full_index_mib(replicas: int, message_bytes: int) -> float:
    """Measured on one replica's cache of a million tokens."""
    tracemalloc.start()
    router = Router(Outbox(Clock(), None))
    router.replicas["r"] = replica = Replica("r", "r", 1)
    for number in range(3 * 4_000_000 // message_bytes // 8):
        messages = [{"role": "user", "content": f"{number}".ljust(message_bytes)}] * 8
        prompt = read_prompt({"messages": messages}, 0)
        router.release(router.begin(prompt, True, replica, 0, 0), 1, 0)
    alone = tracemalloc.get_traced_memory()[0]
    replica.forget()
    size = alone - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return round(size * replicas / 2**20)


def _longest_pauses() -> dict[str, object]:
    """The worst single call on the largest index, as the median of five tries."""

    def timed(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def one_try() -> tuple[float, float, float]:
        index, worst = CacheIndex(), 0.0
        for number in range(MAX_IDLE_BLOCKS // 8):
            one = read_prompt({"messages": [{"role": "user", "content": str(number)}] * 32}, 0)
            index.pin(one.hashes, one.ends)
            worst = max(worst, timed(partial(index.unpin, one.hashes, one.ends, 32, 1)))
            index.evict(sys.maxsize)
        shrink = timed(partial(index.evict, 0))
        index.add_older((block << 40, 1) for block in range(MAX_IDLE_BLOCKS))
        return worst, shrink, timed(index.forget)

    medians = map(statistics.median, zip(*(one_try() for _ in range(5)), strict=True))
    names = ("grow_ms", "evict_ms", "forget_ms")
    return {name: round(1000 * value, 2) for name, value in zip(names, medians, strict=True)}


def _a_million_prompts() -> list[int]:
    """This process's MiB after each tenth. All differ, and they fork from a shared opening."""
    router, policy, memory = Router(Outbox(Clock(), None)), load_policy("prefix"), []
    replicas = [Replica(str(n), str(n), 1) for n in range(8)]
    scheduler = Scheduler(router, lambda *_: replicas)
    for number in range(1_000_000):
        texts = str(number // 5), str(number).ljust(300)
        prompt = read_prompt({"messages": [{"role": "user", "content": t} for t in texts]}, 0)
        lease = scheduler.try_now(Ticket("m", prompt, True, policy, number), number)
        assert lease
        scheduler.release(lease, 9, number)
        if (number + 1) % 100_000 == 0:
            memory.append(psutil.Process().memory_info().rss // 2**20)
    return memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="prefix")
    parser.add_argument("--gateways", type=int, nargs="+", default=[4])
    parser.add_argument("--trace", type=Path, nargs="+", default=[])
    parser.add_argument("--load", type=float, default=1.5, help="times a trace's own rate")
    parser.add_argument("--restart", action="store_true", help="restart one gateway halfway")
    parser.add_argument("--cut-off", action="store_true", help="no gateway hears another")
    parser.add_argument("--whole-answers", action="store_true", help="no answer is streamed")
    parser.add_argument("--queue-seconds", type=float, default=Limits().queue_seconds)
    parser.add_argument("--tenants", type=int, default=0, help="that share the requests")
    parser.add_argument("--by-size", action="store_true", help="who waits for how long")
    parser.add_argument("--scale", action="store_true", help="costs at 64 gateways, 256 replicas")
    args = parser.parse_args()
    try:
        load_policy(args.policy)
    except PolicyError as error:
        parser.error(str(error))
    if not args.scale:
        return _compare(args)
    print(json.dumps({"mib_over_a_million_prompts": _a_million_prompts()}))
    print(json.dumps(_longest_pauses()))
    print(json.dumps({f"index_mib_messages_of_{n}": _full_index_mib(256, n) for n in (2048, 200)}))
    print(json.dumps(_at_scale(64, 256)))


if __name__ == "__main__":
    main()
