"""python -m bench.chaos [--rounds N] [--faults NAME...] [--store valkey-server]. Needs root."""

import argparse
import asyncio
import contextlib
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

from ..hosts import Network
from .faults import Faults, url_of
from .load import Load
from .stage import ADAPTERS, NAMES, SLEEPERS, TENANTS, Stage

_CALM_SECONDS = 1.0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each has every fault once")
    parser.add_argument("--faults", nargs="+", help="(default: all but `head`)")
    parser.add_argument("--store", help="a Redis or Valkey server program, for the head's state")
    parser.add_argument("--rate", type=float, default=25, help="requests a second")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--logs", type=Path, help="a folder in which to leave them")
    return parser.parse_args()


def _break_things(stage: Stage, load: Load, args: argparse.Namespace) -> None:
    faults, order = Faults(stage, load, args.seed), random.Random(args.seed)
    names = args.faults or [name for name in faults.by_name if name != "head"]
    rows: defaultdict[str, list[tuple[float | None, float, float]]] = defaultdict(list)
    for name in [name for _ in range(args.rounds) for name in order.sample(names, len(names))]:
        stage.until(lambda: stage.is_spread() and stage.is_whole())
        failed = len(load.failed_at)
        faults.by_name[name]()
        stage.until_whole()
        seconds = time.monotonic() - faults.began
        time.sleep(_CALM_SECONDS)
        rows[name].append((faults.out_of_rotation, load.longest_pause, seconds))
        times = load.failed_at[failed:]
        lost = f"{len(times)} failed over {times[-1] - times[0]:.0f} s" if times else "none failed"
        print(f"{name}: whole after {seconds:.1f} s, {lost}", flush=True)
    print("\n| fault | out of rotation, s | longest pause, s | whole again, s |  (median / worst)")
    for name in names:
        columns = ([x for x in column if x is not None] for column in zip(*rows[name], strict=True))
        cells = [f"{statistics.median(c):.1f} / {max(c):.1f}" if c else "" for c in columns]
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> int:
    args = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        folder = args.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        stage = Stage(stack.enter_context(contextlib.closing(Network())), folder.absolute())
        stack.enter_context(stage.head.entered())
        stack.callback(stage.close)
        stage.start(args.store)
        load = Load([url_of(host) for host in stage.hosts], NAMES, args.rate, args.seed)
        load.keys, load.adapters, load.agents_share = list(TENANTS), ADAPTERS, 0.4
        load.in_turn = SLEEPERS
        sending = threading.Thread(target=lambda: asyncio.run(load.run()))
        sending.start()
        try:
            _break_things(stage, load, args)
        finally:
            load.is_ending = True
            sending.join()
            print(
                f"\n{load.sent.total()} requests, {len(load.failures)} failed",
                f"Answers by model: {dict(load.sent)}",
                *load.failures[:20],
                sep="\n",
            )
        stage.command("down")
        deadline = time.monotonic() + 20
        while (left := stage.leftovers()) and time.monotonic() < deadline:
            time.sleep(0.2)
        print(f"{len(left)} processes left over", *left, sep="\n")
    return 1 if load.failures or left else 0


if __name__ == "__main__":
    sys.exit(main())
