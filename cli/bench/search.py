"""Which rate to try next, and what the steps so far show. It has no sockets and no clock."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .client import Result

_PRECISION = 1.1  # The search ends when a miss is at most so many times the best rate.
_MOST_STEPS = 20
_MOST_HALVINGS = 5
_NEARLY_IDLE = 0.25  # requests under way, on average
_FAILED_SHARE = 0.01


@dataclass(frozen=True)
class Target:
    ttft_p95: float
    itl_p95: float | None = None


@dataclass(frozen=True)
class Step:
    rate: float  # requests a second
    missed: tuple[str, ...] = ()  # of "ttft", "itl" and "failures"
    requests: int = 0
    failed: int = 0
    ttft_p95: float | None = None
    itl_p95: float | None = None
    hit_rate: float | None = None
    under_way: float = math.inf  # on average
    replicas: int = 0
    kept_up: bool = True  # False if this client was too slow for the rate
    obstacle: str | None = None  # why no other rate would do better
    errors: dict[str, int] = field(default_factory=dict)


def p95(values: Sequence[float]) -> float | None:
    """By the nearest rank, so it is above a bound exactly when more than 5% of the values are."""
    return sorted(values)[len(values) - len(values) // 20 - 1] if values else None


def is_lost(planned: int, late: int, failed: int) -> bool:
    """Whether a step misses its target, however its other requests do."""
    return late > planned // 20 or failed > _FAILED_SHARE * planned


def assess(rate: float, results: Sequence[Result], target: Target, kept_up: bool = True) -> Step:
    served = [result for result in results if not result.error]
    errors = Counter(result.error for result in results if result.error)
    ttft = p95([result.first_token for result in served if result.first_token is not None])
    itl = p95([gap for result in served for gap in result.gaps])
    misses = {
        "ttft": ttft is None or ttft > target.ttft_p95,
        "itl": target.itl_p95 is not None and (itl is None or itl > target.itl_p95),
        "failures": errors.total() > _FAILED_SHARE * len(results),
    }
    invalid = [error for error in errors.elements() if error[0] == "4" and error[:3] != "429"]
    obstacle = None
    if len(invalid) > _FAILED_SHARE * len(results):
        obstacle = f"The server rejects these requests at any rate ({invalid[0]})."
    elif served and target.itl_p95 is not None and itl is None:
        obstacle = "No answer had two tokens, so --itl-p95 cannot be judged. Ask for longer ones."
    cached = [result.cached_tokens for result in served if result.cached_tokens is not None]
    prompt_tokens = sum(result.prompt_tokens for result in served)
    return Step(
        rate,
        tuple(name for name, is_missed in misses.items() if is_missed),
        len(results),
        errors.total(),
        ttft,
        itl,
        sum(cached) / prompt_tokens if cached and prompt_tokens else None,
        rate * sum(result.seconds for result in results) / len(results),
        len({result.replica for result in served if result.replica}),
        kept_up,
        obstacle,
        dict(errors.most_common(10)),
    )


def bounds(steps: Sequence[Step]) -> tuple[float | None, float | None]:
    """The highest rate that met the target, and the lowest that the server missed it at."""
    valid = [step for step in steps if step.kept_up]
    missed = min((step.rate for step in valid if step.missed), default=None)
    met = [step.rate for step in valid if not step.missed and step.rate < (missed or math.inf)]
    return max(met, default=None), missed


def next_rate(steps: Sequence[Step], first: float) -> float | None:
    """It doubles or halves until the answer lies between two rates, and then narrows them."""
    if not steps:
        return first
    if steps[-1].obstacle or len(steps) >= _MOST_STEPS:
        return None
    met, _ = bounds(steps)
    too_high = [step.rate for step in steps if step.missed or not step.kept_up]
    if met is None:
        is_idle = steps[-1].kept_up and steps[-1].under_way < _NEARLY_IDLE
        return None if is_idle or len(steps) > _MOST_HALVINGS else min(too_high) / 2
    if not too_high:
        return 2 * met
    return math.sqrt(met * min(too_high)) if min(too_high) > _PRECISION * met else None


def is_lower_bound(steps: Sequence[Step]) -> bool:
    """Whether the search ended before it came close to a rate that the server misses."""
    met, missed = bounds(steps)
    return met is not None and (missed is None or missed > _PRECISION * met)
