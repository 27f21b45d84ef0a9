"""Whether an engine that gateways suspect is stuck. Gateways suspect; only the controller kills."""

import enum
from collections.abc import Sequence

from msgspec import Struct

IDLE_SECONDS = 8.0
# While its counters are slow to come: time for two readings of them.
SLOW_SECONDS = 60.0
# A long step on a CPU and a hung collective both keep a core busy, and only time tells them apart.
BUSY_SECONDS = 120.0
_IDLE_CORES = 0.1  # answering checks takes less


class Vitals(Struct, frozen=True):
    """One node's share of an engine, at one time."""

    cpu_seconds: float
    is_stopped: bool = False  # some process of it, by a signal
    progress: float | None = None
    has_answered: bool = False  # a trial request, since it was last asked
    is_slow: bool = False  # it has been asked for its counters, and the answer is still to come


Sample = tuple[float, Sequence[Vitals]]  # a time, and each rank's


class Verdict(enum.Enum):
    WORKS = "works"
    UNSURE = "unsure"
    STUCK = "stuck"


def judge(samples: Sequence[Sample], engines: int = 1) -> Verdict:
    """Data-parallel engines wait for each other, so they work only if each of them does."""
    size = len(samples[0][1]) // engines
    verdicts = {
        _judge_engine([(at, parts[n * size : (n + 1) * size]) for at, parts in samples])
        for n in range(engines)
    }
    return next(v for v in (Verdict.STUCK, Verdict.UNSURE, Verdict.WORKS) if v in verdicts)


def _judge_engine(samples: Sequence[Sample]) -> Verdict:
    first_rank = [ranks[0] for _, ranks in samples]
    counters = {vitals.progress for vitals in first_rank} - {None}
    if len(counters) > 1 or any(vitals.has_answered for vitals in first_rank[1:]):
        return Verdict.WORKS
    now, last = samples[-1]
    if now - samples[0][0] >= BUSY_SECONDS:
        return Verdict.STUCK
    earlier = [sample for sample in samples if now - sample[0] >= IDLE_SECONDS]
    if not earlier:
        return Verdict.UNSURE
    then, before = earlier[-1]
    pairs = list(zip(before, last, strict=True))
    is_stopped = any(old.is_stopped and new.is_stopped for old, new in pairs)
    cores = max(abs(new.cpu_seconds - old.cpu_seconds) for old, new in pairs) / (now - then)
    may_have_moved = now - samples[0][0] < SLOW_SECONDS and any(v.is_slow for v in first_rank)
    is_idle = cores < _IDLE_CORES and not may_have_moved
    return Verdict.STUCK if is_stopped or is_idle else Verdict.UNSURE
