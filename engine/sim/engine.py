"""Runs the timing model by the clock, and turns its progress into pieces of text."""

import asyncio
import bisect
import itertools
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace

from . import peers, script, text
from .batching import Batcher, Hardware, Job
from .host_tier import HostTier


@dataclass
class Choice:
    index: int
    job: Job
    pieces: list[str]  # one for each token
    stopped_by: str | None  # a stop string
    parser: script.Parser
    cacheable_tokens: int  # of the prompt: its full blocks
    sent: int = 0

    @property
    def is_whole(self) -> bool:
        """Whether the model itself ended it, or a stop string. Else its length did."""
        return self.stopped_by is not None or self.pieces[-1] == script.END


class Engine:
    def __init__(
        self, hardware: Hardware, max_length: int, is_frozen: Callable[[], bool] = lambda: False
    ) -> None:
        """While it is frozen, its routes answer all the same."""
        self.batcher = Batcher(hardware)
        self.host_tier = HostTier(hardware) if hardware.host_tokens else None
        self.max_length = max_length
        self.first_tokens, self.first_token_seconds = 0, 0.0
        self._is_frozen = is_frozen
        self._work = asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self.batcher.is_busy:
                await asyncio.sleep(max(0.001, self.batcher.step_ends - time.monotonic()))
                await self._thaw()
                self.batcher.advance(time.monotonic())

    async def _thaw(self) -> None:
        while self._is_frozen():
            await asyncio.sleep(0.05)
            self.batcher.step_ends = time.monotonic()

    def plan(
        self,
        index: int,
        prompt: bytes,
        count: int,
        stops: Sequence[str],
        keep_stop: bool,
        salt: str,
        intent: script.Intent = script.PLAIN,
        weights: bytes = b"",
    ) -> Choice:
        prompt_tokens = text.count_tokens(prompt)
        if count < 1:
            raise ValueError("max_tokens must be at least 1")
        if prompt_tokens + count > self.max_length:
            raise ValueError(f"This model's maximum context length is {self.max_length} tokens.")
        pieces, stop = script.tokens(weights + prompt, intent, count), None
        reply = "".join(pieces)
        if found := [(at + len(s), at) for s in stops if s and (at := reply.find(s)) >= 0]:
            end, start = min(found)
            reply, stop = reply[: end if keep_stop else start], reply[start:end]
            # A part of a token comes last, so that a broken stream ends in a whole one.
            ends = list(itertools.accumulate(map(len, pieces)))
            tokens = bisect.bisect_left(ends, end) + 1
            whole = pieces[: min(bisect.bisect_right(ends, len(reply)), tokens - 1)]
            pieces = [*whole, *[""] * (tokens - 1 - len(whole)), reply[len("".join(whole)) :]]
        block_tokens = self.batcher.hardware.block_tokens
        chain = text.blocks(prompt + reply.encode(), block_tokens, salt)
        own = len(prompt) // (block_tokens * text.TOKEN_BYTES)
        job = Job(chain[:own], prompt_tokens, len(pieces), lambda *_: None, chain[own:])
        return Choice(index, job, pieces, stop, script.Parser(prompt, intent), own * block_tokens)

    async def produce(
        self, choices: Sequence[Choice], source: text.Json | None = None
    ) -> AsyncGenerator[tuple[Choice, script.Delta | None], None]:
        """What each token says. Closing it aborts what is left. `source` is a peer to pull from."""
        progress, arrived = asyncio.Event(), time.monotonic()
        await self._thaw()
        if self.host_tier:
            await self._fetch(self.host_tier, choices[0].job, source)
        for choice in choices:
            choice.job = replace(choice.job, on_tokens=lambda *_: progress.set())
            self.batcher.submit(choice.job, time.monotonic())
        self._work.set()
        try:
            while any(choice.sent < len(choice.pieces) for choice in choices):
                await progress.wait()
                progress.clear()
                for choice in choices:
                    while (start := choice.sent) < choice.job.produced:
                        if not start:
                            self.first_tokens += 1
                            self.first_token_seconds += time.monotonic() - arrived
                        choice.sent += 1
                        if self.host_tier and choice.sent in (1, len(choice.pieces)):
                            job = choice.job
                            self.host_tier.store(
                                [*job.blocks, *(job.reply_blocks if job.done else ())]
                            )
                        yield choice, choice.parser.read(choice.pieces[start])
        finally:
            for choice in choices:
                choice.job.aborted = True

    async def _fetch(self, tier: HostTier, job: Job, source: text.Json | None) -> None:
        at_peer = await peers.look_up(source, job.blocks) if source else 0
        here, now = tier.holds(job.blocks), time.monotonic()
        job.fetched_blocks = max(here, at_peer)
        await asyncio.sleep(tier.fetch(self.batcher.holds(job.blocks), here, at_peer, now) - now)
