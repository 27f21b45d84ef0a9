"""Runs the steps of the search for the highest rate, one after another."""

import asyncio
import sys
import time
from collections.abc import Callable

from .client import Client
from .paced import Paced, derived_seed
from .search import Step, Target, assess, is_lost, next_rate

FEWEST_REQUESTS = 40  # With fewer, one or two requests would decide the 95th percentile.


def step_seconds(target: Target) -> float:
    """A rate 5% too high needs twenty times the target to build a queue that misses it."""
    return max(30.0, 20 * target.ttft_p95)


async def find_rate(
    new_client: Callable[[int], Client],
    new_workload: Callable[[int], Paced],
    target: Target,
    first_rate: float,
    seconds: float,
    seed: int,
) -> list[Step]:
    steps: list[Step] = []
    while rate := next_rate(steps, first_rate):
        count = max(FEWEST_REQUESTS, round(rate * seconds))
        _tell(f"Trying {rate:.2f} requests a second for {count / rate:.0f} s: ", end="")
        # Each step has text of its own, so it finds nothing of the earlier ones in a cache.
        own = derived_seed(seed, len(steps))
        steps.append(await _step(new_client(own), new_workload(own), target, rate, count))
        _tell(f"{outcome(steps[-1].missed, steps[-1].kept_up)}.")
    return steps


def outcome(missed: tuple[str, ...], kept_up: bool) -> str:
    if not kept_up:
        return "too fast for this client"
    return f"missed ({', '.join(missed)})" if missed else "met"


def _tell(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


async def _step(client: Client, workload: Paced, target: Target, rate: float, count: int) -> Step:
    """It ends with its last answer, so the next step meets no queue."""
    late = failed = 0

    async def send(number: int) -> None:
        nonlocal late, failed
        result = await workload.send(client, number)
        failed += bool(result.error)
        late += not result.error and (result.first_token or 0) > target.ttft_p95

    seconds, behind = count / rate, 0.0
    moments = workload.moments(count)
    start, cpu_at_start = time.monotonic(), time.process_time()
    async with asyncio.TaskGroup() as requests:
        for number, share in enumerate(moments):
            due = start + share * seconds
            await asyncio.sleep(max(0, due - time.monotonic()))
            if is_lost(count, late, failed):  # More load would only lengthen the queue.
                break
            behind = time.monotonic() - due
            requests.create_task(send(number))
        cpu_share = (time.process_time() - cpu_at_start) / max(time.monotonic() - start, 1)
    kept_up = behind < max(0.5, seconds / 20) and cpu_share < 0.9
    return assess(rate, client.results, target, kept_up)
