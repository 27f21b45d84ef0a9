"""A replica over time: it waits for room, starts, serves, starts again if it fails, and leaves."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from ..config.spec import Config, ModelSpec
from ..decisions.health import Sample, Verdict, judge
from ..decisions.model_facts import Inspection
from ..decisions.placement import Part
from .controller_metrics import ControllerMetrics
from .gateways import Gateways
from .lease import Lease
from .replica_run import ActorFailed, Run, RunFailed

_POLL_SECONDS = 0.25
_EXAMINE_SECONDS = 1.0
_CUT_OFF_SECONDS = 10.0
_UNWATCHED_DRAIN_SECONDS = 5.0
_STEADY_SECONDS = 60  # a run that served this long starts the back-off afresh
_MAX_BACKOFF_SECONDS = 60
_REFUSED_SECONDS = 20
_SUSPECT = "Gateways get no progress from it. It is replaced unless its engine shows some."


class Surroundings:
    """What all replicas of one controller share."""

    def __init__(
        self,
        token: str,
        control_port: int,
        config: Callable[[], Config],
        gateways: Gateways,
        lease: Lease,
        metrics: ControllerMetrics,
    ) -> None:
        self.token = token
        self.control_port = control_port
        self.config = config
        self.gateways = gateways
        self.lease = lease
        self.metrics = metrics
        self.card_turns: defaultdict[tuple[str, int], asyncio.Lock] = defaultdict(asyncio.Lock)
        self.last_stuck: dict[str, ReplicaLife] = {}  # by model


class ReplicaLife:
    def __init__(self, id: str, spec: ModelSpec, around: Surroundings) -> None:
        self.id = id
        self.spec = spec
        self.state = "waiting"
        self.reason = ""
        self.run: Run | None = None
        self.last_run: Run | None = None
        self.last_failure = ""
        self.has_served = self.was_reached = False
        self.lacks_room = self.cannot_load = False  # as the placer last found
        self.is_leaving = self.is_restarting = False
        self.restarts = 0
        self.released_at = float("-inf")  # when it last gave room back
        self.avoid: frozenset[str] = frozenset()
        self._around = around
        self._failures_in_a_row = 0
        self._doubts = 0  # whether it can start at all
        self._next_try = 0.0
        self._ready_since: float | None = None
        self._samples: list[Sample] = []
        self._task: asyncio.Task[None] | None = None

    @property
    def url(self) -> str:
        return (self.run and self.run.url) or ""

    @property
    def needs_room(self) -> bool:
        return self.state == "waiting" and self.run is None and time.monotonic() >= self._next_try

    @property
    def is_broken(self) -> bool:
        return self._doubts >= 2

    @property
    def is_hopeless(self) -> bool:
        """It will not serve until something else changes."""
        return self.is_broken or self.lacks_room or self.cannot_load

    def refused(self, reason: str, parts: Sequence[Part]) -> None:
        """Ray had less room than it seemed. Asking again at once would hold up other models."""
        self.reason, self.avoid = reason, frozenset(part.node for part in parts)
        self._next_try = time.monotonic() + _REFUSED_SECONDS

    def begin(self, run: Run, inspection: Inspection, threads: list[int]) -> None:
        self.run, self.reason, self.lacks_room = run, "", False
        self._switch_to(self._live(run, (inspection, threads)))

    def adopt(self, run: Run) -> None:
        self.run, self.state = run, "ready" if run.is_ready else "loading"
        self.has_served = self.was_reached = run.is_ready
        self._switch_to(self._live(run, None))

    def abandon(self) -> None:
        """Stops watching. Its engine serves on."""
        if self._task:
            self._task.cancel()

    def retire(self) -> None:
        self.is_leaving = True
        self._leave()

    def restart(self) -> None:
        self.is_restarting, self._doubts, self._failures_in_a_row = not self.is_leaving, 0, 0
        self._leave()

    def _leave(self) -> None:
        if self.state not in ("draining", "stopping", "stopped"):
            self.lacks_room = self.cannot_load = False
            self._enter("draining" if self.state == "ready" else "stopping")
            self._switch_to(self._finish())

    def _switch_to(self, work: Coroutine[Any, Any, None]) -> None:
        self.abandon()
        self._task = asyncio.create_task(work)

    async def _finish(self) -> None:
        run, started = self.run, time.monotonic()
        with contextlib.suppress(RunFailed):
            while run and self.state == "draining":
                limit = self._around.config().gateway.limits.drain_seconds
                is_idle = self._around.gateways.have_left(self.url) and not await run.requests()
                seconds = time.monotonic() - started
                if is_idle or seconds > limit:
                    break
                if seconds > _UNWATCHED_DRAIN_SECONDS and await self._is_stuck(run):
                    break
                self._enter("draining", f"It finishes its requests, for up to {limit:g} s.")
                await asyncio.sleep(_POLL_SECONDS)
                await run.poll()
        self._enter("stopping")
        await self._stop_run()
        self.restarts += self.is_restarting
        self.is_restarting, self._next_try = False, 0.0
        self._enter("stopped" if self.is_leaving else "waiting")

    async def _live(self, run: Run, fresh: tuple[Inspection, list[int]] | None) -> None:
        self._ready_since, began = None, time.monotonic()
        try:
            if fresh:
                await self._start(run, *fresh)
                seconds = time.monotonic() - began
                self._around.metrics.time_to_ready.labels(self.spec.name).observe(seconds)
            else:
                await self._load(run)
            self._ready_since, self.has_served, self.avoid = time.monotonic(), True, frozenset()
            self._doubts, self._samples = 0, []
            self._enter("ready")
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self._check(run)
        except RunFailed as failure:
            self.last_failure = str(failure)
            if self._ready_since is None:
                self._doubts += 2 if failure.is_certain else 1
            if self._ready_since is None or isinstance(failure, ActorFailed):
                self.avoid = frozenset(part.node for part in run.parts)
        await self._recover()

    async def _check(self, run: Run) -> None:
        polling, asked = asyncio.ensure_future(run.poll()), time.monotonic()
        try:
            while not (await asyncio.wait([polling], timeout=_POLL_SECONDS))[0]:
                is_silent = time.monotonic() - asked > _CUT_OFF_SECONDS
                if is_silent and self._around.gateways.suspect(self.url):
                    nodes = " or ".join(part.node for part in run.parts)
                    raise ActorFailed(f"Neither gateways nor the controller hear from {nodes}.")
            polling.result()
            await self._examine(run)
        except ActorFailed:
            if self._around.lease.is_held:
                raise
            await self._around.lease.until_held()  # the silence may have been our own
        finally:
            polling.cancel()

    async def _examine(self, run: Run) -> None:
        if not self._around.gateways.suspect(self.url):
            self._samples = []
            self._enter("ready")
            return
        is_stuck = await self._is_stuck(run)
        self._enter("ready", _SUSPECT)
        # If all look stuck, the cause may lie elsewhere, and killing all would only add to it.
        other = self._around.last_stuck.get(self.spec.name, self)
        is_turn = other is self or other.state in ("ready", "stopped") or other.is_hopeless
        if is_stuck and is_turn:
            self._around.last_stuck[self.spec.name] = self
            seconds = self._samples[-1][0] - self._samples[0][0]
            raise RunFailed(
                f"Its engine was stuck: it made no progress in {seconds:.0f} s of watching."
            )

    async def _is_stuck(self, run: Run) -> bool:
        if self._samples and time.monotonic() - self._samples[-1][0] < _EXAMINE_SECONDS:
            return False
        vitals = await run.vitals()
        self._samples.append((time.monotonic(), vitals))
        verdict = judge(self._samples)
        if verdict is Verdict.WORKS:
            del self._samples[:-1]
        return verdict is Verdict.STUCK

    async def _start(self, run: Run, inspection: Inspection, threads: list[int]) -> None:
        around = self._around
        await run.prepare(around.control_port, around.config().engine_ports)
        launches = run.launches(inspection, around.token, threads)
        if inspection.missing:
            self._enter("downloading")
            await run.download(launches)
        turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        if 0 < run.parts[0].gpus < 1:
            # vLLM measures a card's memory as it starts, and a neighbour's start would upset it.
            while await run.is_downloading():
                await asyncio.sleep(_POLL_SECONDS)
            turn = lock = around.card_turns[run.parts[0].node, run.parts[0].cards[0]]
            if lock.locked():
                self._enter("waiting", "Another engine on the same card is starting.")
        async with turn:
            await run.start(launches)
            await self._load(run)

    async def _load(self, run: Run) -> None:
        since = time.monotonic()
        while True:
            downloading = await run.is_downloading()
            if run.is_ready:
                return
            now = [spec for spec in self._around.config().models if spec.name == self.spec.name]
            limit = (now[0] if now else self.spec).start_seconds
            if downloading:
                since = time.monotonic()
            elif time.monotonic() - since > limit:
                why = f"It produced nothing within {limit:g} s of its start. See `start_seconds`."
                raise RunFailed(why, is_certain=True)
            self._enter("downloading" if downloading else "loading")
            await asyncio.sleep(_POLL_SECONDS / 2)

    async def _recover(self) -> None:
        if self._ready_since and time.monotonic() - self._ready_since > _STEADY_SECONDS:
            self._failures_in_a_row = 0
        pause = min(2**self._failures_in_a_row - 1, _MAX_BACKOFF_SECONDS)
        self._failures_in_a_row += 1
        self._around.metrics.failures.labels(self.spec.name).inc()
        self._enter("failed", self.last_failure)
        await self._stop_run()
        await asyncio.sleep(pause)
        self.restarts += 1
        self._enter("waiting")

    async def _stop_run(self) -> None:
        if self.run:
            await self._around.lease.until_held()
            await self.run.stop()
            self.run, self.last_run = None, self.run
            self.released_at = time.monotonic()

    def _enter(self, state: str, reason: str = "") -> None:
        if (state, reason) != (self.state, self.reason):
            self.state, self.reason = state, reason
            self._around.gateways.changed.set()
