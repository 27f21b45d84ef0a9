"""A timing model of one engine: continuous batching, chunked prefill, an LRU prefix cache.

It has no clock of its own, so the same model runs behind sockets and in virtual time.
"""

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """Assumptions that resemble a 32B dense model on four H100s. They are not measurements."""

    block_tokens: int = 16
    cache_tokens: int = 1_000_000
    step_tokens: int = 4096
    step_seconds: float = 0.015
    prefill_tokens_per_second: float = 10_000
    decode_seconds_per_context_token: float = 2.2e-8
    host_tokens: int = 0
    host_tokens_per_second: float = 400_000  # 100 GB/s, at 256 KiB a token
    pull_tokens_per_second: float = 100_000  # 200 Gb/s
    report_every: int = 1  # tokens; more makes a long simulation cheaper

    @property
    def max_length(self) -> int:
        return min(262_144, self.cache_tokens)


@dataclass(eq=False)
class Job:
    blocks: Sequence[int]  # chained hashes of the prompt's full blocks
    prompt_tokens: int
    output_tokens: int
    on_tokens: Callable[["Job", float], None]
    reply_blocks: Sequence[int] = ()  # the blocks that the reply completes
    fetched_blocks: int = 0  # From host memory or a peer, before it was submitted.
    tail_tokens: int = 2**31  # The most that is computed of a prompt whose blocks are all cached.
    cached_tokens: int = 0
    produced: int = 0
    aborted: bool = False
    prefill_left: int = 0
    private_blocks: int = 0

    @property
    def done(self) -> bool:
        return self.produced >= self.output_tokens


class Batcher:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.capacity = hardware.cache_tokens // hardware.block_tokens
        self.step_ends = 0.0
        self.waiting: deque[Job] = deque()
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._prefilling: Job | None = None
        self._finishing: list[Job] | None = None  # their prefill ends with the step under way
        self._decoding: list[tuple[int, int, Job]] = []  # by the step at which each reports next
        self._pinned: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._private = self._context_tokens = self._step = 0
        self._order = itertools.count()

    @property
    def running(self) -> int:
        return len(self._decoding) + (self._prefilling is not None) + len(self._finishing or ())

    @property
    def is_busy(self) -> bool:
        return self._finishing is not None

    @property
    def usage(self) -> float:
        # As in vLLM, it grows with each chunk of a prefill.
        to_come = self._prefilling.prefill_left if self._prefilling else 0
        blocks = len(self._pinned) + self._private - to_come // self.hardware.block_tokens
        return max(0, blocks) / self.capacity

    def holds(self, blocks: Sequence[int]) -> int:
        """How many of the first blocks."""
        pinned, idle = self._pinned, self._idle
        return sum(1 for _ in itertools.takewhile(lambda b: b in pinned or b in idle, blocks))

    def submit(self, job: Job, now: float) -> None:
        self.advance(now)
        self.waiting.append(job)
        self.advance(now)

    def advance(self, now: float) -> None:
        while self.step_ends <= now:
            if self._finishing is not None:
                self._end_step(self._finishing)
            if not (self.waiting or self.running):
                self.step_ends = now
                return
            self._begin_step()

    def _begin_step(self) -> None:
        hardware = self.hardware
        budget, self._finishing = hardware.step_tokens, []
        while budget and (job := self._prefilling or self._admit()):
            taken = min(budget, job.prefill_left)
            budget -= taken
            job.prefill_left -= taken
            self._prefilling = job if job.prefill_left else None
            if not job.prefill_left:
                self._finishing.append(job)
        self.step_ends += (
            hardware.step_seconds
            + (hardware.step_tokens - budget) / hardware.prefill_tokens_per_second
            + self._context_tokens * hardware.decode_seconds_per_context_token
        )

    def _end_step(self, finishing: list[Job]) -> None:
        self._step += 1
        while self._decoding and self._decoding[0][0] <= self._step:
            job = heapq.heappop(self._decoding)[2]
            self._emit(job, self._next_report(job))
        for job in finishing:
            self._context_tokens += job.prompt_tokens
            self.prompt_tokens += job.prompt_tokens
            self.cached_tokens += job.cached_tokens
            self._emit(job, 1)
        self._finishing = None

    def _next_report(self, job: Job) -> int:
        return min(self.hardware.report_every, job.output_tokens - job.produced)

    def _emit(self, job: Job, tokens: int) -> None:
        job.produced += tokens
        self.generated_tokens += tokens
        job.on_tokens(job, self.step_ends)
        if job.done or job.aborted:
            self._release(job)
        else:
            due = self._step + self._next_report(job)
            heapq.heappush(self._decoding, (due, next(self._order), job))

    def _admit(self) -> Job | None:
        while self.waiting and self.waiting[0].aborted:
            self.waiting.popleft()
        if not self.waiting:
            return None
        job, pinned, idle = self.waiting[0], self._pinned, self._idle
        total = -(-(job.prompt_tokens + job.output_tokens) // self.hardware.block_tokens)
        job.private_blocks = total - len(job.blocks)
        needed = job.private_blocks + sum(block not in pinned for block in job.blocks)
        if self.running and len(pinned) + self._private + needed > self.capacity:
            return None
        hits = max(self.holds(job.blocks), job.fetched_blocks)
        for block in job.blocks:
            idle.pop(block, None)
            pinned[block] = pinned.get(block, 0) + 1
        self._private += job.private_blocks
        while idle and len(idle) + len(pinned) + self._private > self.capacity:
            idle.popitem(last=False)
        job.cached_tokens = min(hits * self.hardware.block_tokens, job.prompt_tokens - 1)
        if hits == len(job.blocks):
            job.cached_tokens = max(job.cached_tokens, job.prompt_tokens - job.tail_tokens)
        job.prefill_left = job.prompt_tokens - job.cached_tokens
        return self.waiting.popleft()

    def _release(self, job: Job) -> None:
        self._context_tokens -= job.prompt_tokens
        self._private -= job.private_blocks
        # Tails are evicted before heads, as in vLLM.
        for block in reversed(job.reply_blocks if job.done else ()):
            if block not in self._pinned:
                self._idle[block] = None
        for block in reversed(job.blocks):
            self._pinned[block] -= 1
            if not self._pinned[block]:
                del self._pinned[block]
                self._idle[block] = None
