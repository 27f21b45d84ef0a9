"""What a host cache and pulls give, with the real scheduler in virtual time.

    python -m bench.one_cache [--trace FILE] [--load 1.5] [--cache-tokens N] [--pull-speed N]

Each figure is also given as a ratio to the run without a host cache.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from warmgate.cli.bench.trace import read_trace
from warmgate.engine.sim.batching import Hardware
from warmgate.routing.protocol.table import Limits

from .simulator import HARDWARE, Arrival, Setting, Simulation, prepare
from .workloads import make_trace


def measure(arrivals: Sequence[Arrival], hardware: Hardware, **terms: object) -> dict[str, float]:
    setting = Setting(replicas=[hardware] * 8, limits=Limits(queue_seconds=600))
    outcome = Simulation(replace(setting, **terms)).run(arrivals)  # type: ignore[arg-type]
    paces = sorted(outcome.token_seconds)
    return {
        "hit_rate": outcome.hit_rate,
        "first_token_seconds": outcome.mean_first_token,
        "seconds": statistics.mean(outcome.duration),
        "token_seconds_p99": paces[len(paces) * 99 // 100],
        "calls": len(outcome.sent) / len(outcome.duration),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--load", type=float, default=1)
    parser.add_argument("--cache-tokens", type=int, default=HARDWARE.cache_tokens)
    parser.add_argument("--pull-speed", type=float, default=HARDWARE.pull_tokens_per_second)
    args = parser.parse_args()
    arrivals = prepare(read_trace(args.trace) if args.trace else make_trace("chats"), args.load)
    plain = replace(
        HARDWARE, cache_tokens=args.cache_tokens, pull_tokens_per_second=args.pull_speed
    )
    tiered, first = replace(plain, host_tokens=3 * args.cache_tokens), None
    for name, hardware, pulls in (
        ("none", plain, False),
        ("host", tiered, False),
        ("pulls", tiered, True),
    ):
        figures = measure(arrivals, hardware, pulls=pulls)
        first = first or figures
        row = {
            key: [round(value, 3), round(value / first[key], 2)] for key, value in figures.items()
        }
        print(json.dumps({"cache": name} | row), flush=True)


if __name__ == "__main__":
    main()
