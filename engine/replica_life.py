"""A replica over time: it waits for room, starts, serves, and starts again when it fails."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from .launch import Launch
from .model_facts import Inspection
from .placement import Part
from .replica_run import Run, RunFailed
from .spec import ModelSpec, PortRange

_POLL_SECONDS = 0.25
_LOAD_SECONDS = 1800
_STEADY_SECONDS = 60  # a run that served this long starts the back-off afresh
_MAX_BACKOFF_SECONDS = 60
_REFUSED_SECONDS = 20


class Surroundings:
    """What all replicas of one controller share."""

    def __init__(self, token: str, control_port: int, ports: PortRange) -> None:
        self.token = token
        self.control_port = control_port
        self.ports = ports
        self.changed: Callable[[], None] = lambda: None
        self.card_turns: defaultdict[tuple[str, int], asyncio.Lock] = defaultdict(asyncio.Lock)


class ReplicaLife:
    def __init__(self, id: str, spec: ModelSpec, around: Surroundings) -> None:
        self.id = id
        self.spec = spec
        self.state = "waiting"
        self.reason = ""
        self.run: Run | None = None
        self.last_run: Run | None = None
        self.last_failure = ""
        self.has_served = False
        self.restarts = 0
        self.avoid: frozenset[str] = frozenset()
        self._around = around
        self._failures_in_a_row = 0
        self._next_try = 0.0
        self._ready_since: float | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def needs_room(self) -> bool:
        return self.state == "waiting" and self.run is None and time.monotonic() >= self._next_try

    def refused(self, reason: str, parts: Sequence[Part]) -> None:
        """Ray had less room than it seemed. Asking again at once would hold up other models."""
        self.reason, self.avoid = reason, frozenset(part.node for part in parts)
        self._next_try = time.monotonic() + _REFUSED_SECONDS

    def begin(self, run: Run, inspection: Inspection, threads: list[int]) -> None:
        self.run, self.reason = run, ""
        self._task = asyncio.create_task(self._live(run, (inspection, threads)))

    def adopt(self, run: Run) -> None:
        self.run, self.state = run, "ready" if run.is_ready else "loading"
        self._task = asyncio.create_task(self._live(run, None))

    def abandon(self) -> None:
        """Stops watching. Its engine serves on."""
        if self._task:
            self._task.cancel()

    async def stop(self) -> None:
        self.abandon()
        self._enter("stopping")
        if self.run:
            await self.run.stop()
        self.run = None
        self._enter("stopped")

    async def _live(self, run: Run, fresh: tuple[Inspection, list[int]] | None) -> None:
        self._ready_since = None
        try:
            if fresh:
                await self._start(run, *fresh)
            else:
                await self._load(run)
            self._ready_since, self.has_served, self.avoid = time.monotonic(), True, frozenset()
            self._enter("ready")
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await run.poll()
        except RunFailed as failure:
            self.last_failure = str(failure)
        await self._recover(run)

    async def _start(self, run: Run, inspection: Inspection, threads: list[int]) -> None:
        around = self._around
        await run.prepare(around.control_port, around.ports)
        master = run.seats[0]
        launches = [
            Launch(
                spec=self.spec,
                inspection=inspection,
                token=around.token,
                gpu=part.gpus / part.ranks,
                nodes=len(run.parts),
                node_rank=rank,
                master_address=master.address,
                master_port=master.master_port,
                threads=threads[rank],
            )
            for rank, part in enumerate(run.parts)
        ]
        if inspection.missing:
            self._enter("downloading")
            await run.download(launches)
        turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        if 0 < run.parts[0].gpus < 1:
            # vLLM measures a card's memory as it starts, and a neighbour's start would upset it.
            while await self._is_downloading(run):
                await asyncio.sleep(_POLL_SECONDS)
            turn = lock = around.card_turns[run.parts[0].node, run.parts[0].cards[0]]
            if lock.locked():
                self._enter("waiting", "Another engine on the same card is starting.")
        async with turn:
            await run.start(launches)
            await self._load(run)

    async def _is_downloading(self, run: Run) -> bool:
        await run.poll()
        return any(report.downloading for report in run.reports)

    async def _load(self, run: Run) -> None:
        deadline = time.monotonic() + _LOAD_SECONDS
        while True:
            downloading = await self._is_downloading(run)
            if run.is_ready:
                return
            if downloading:
                deadline = time.monotonic() + _LOAD_SECONDS
            elif time.monotonic() > deadline:
                raise RunFailed(f"It produced nothing within {_LOAD_SECONDS} s of its start.")
            self._enter("downloading" if downloading else "loading")
            await asyncio.sleep(_POLL_SECONDS / 2)

    async def _recover(self, run: Run) -> None:
        if self._ready_since is None:
            self.avoid = frozenset(part.node for part in run.parts)
        elif time.monotonic() - self._ready_since > _STEADY_SECONDS:
            self._failures_in_a_row = 0
        pause = min(2**self._failures_in_a_row - 1, _MAX_BACKOFF_SECONDS)
        self._failures_in_a_row += 1
        self._enter("failed", self.last_failure)
        await run.stop()
        self.run, self.last_run = None, run
        self._around.changed()
        await asyncio.sleep(pause)
        self.restarts += 1
        self._enter("waiting")

    def _enter(self, state: str, reason: str = "") -> None:
        if (state, reason) != (self.state, self.reason):
            self.state, self.reason = state, reason
            self._around.changed()
