"""A replica over time: it waits for room, starts, serves, starts again if it fails, and leaves."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.spec import Config, ModelSpec
from ..decisions.fleet.health import Sample, Verdict, judge
from ..decisions.models.facts import Inspection
from ..decisions.placing.cluster import Part
from .clock import Clock
from .gateways import Gateways
from .leadership import Leadership
from .metrics import ControllerMetrics
from .nodes import LiveNode
from .run import Run, RunFailed
from .states import NO_REASON, Cause, Reason
from .states import ReplicaState as State

_POLL_SECONDS = 0.25
_EXAMINE_SECONDS = 1.0
_SILENT_SECONDS = 1.5  # sooner than a gateway gives up connecting
_CUT_OFF_SECONDS = 10.0
_START_CALL_SECONDS = 60.0
_UNWATCHED_DRAIN_SECONDS = 5.0
_STEADY_SECONDS = 60  # a run that served this long starts the back-off afresh
_MAX_BACKOFF_SECONDS = 60
_REFUSED_SECONDS = 20


@dataclass(frozen=True)
class Options:
    control_port: int
    tokens: tuple[str, ...]
    is_private: bool
    start_gateways: bool
    no_auth: bool
    gateway_secrets: dict[str, str]
    tenants_only: bool = False  # gateways listen beyond loopback, and have no other keys
    tracing: dict[str, str] = field(default_factory=dict)  # OpenTelemetry's variables.


@dataclass
class Context:
    """What all replicas of one controller share."""

    clock: Clock
    options: Options
    config: Callable[[], Config]
    gateways: Gateways
    leadership: Leadership
    metrics: ControllerMetrics = field(default_factory=ControllerMetrics)
    card_locks: dict[tuple[str, int], asyncio.Lock] = field(default_factory=dict)
    last_stuck: dict[str, "Replica"] = field(default_factory=dict)  # by model


class Replica:
    def __init__(self, id: str, spec: ModelSpec, context: Context) -> None:
        self.id, self.spec = id, spec
        self.state = State.WAITING
        self.reason = self.last_failure = NO_REASON
        self.outlook = NO_REASON  # its part in a swap that is to come
        self.growth = NO_REASON  # whether a node will be added for it
        self.gives_way_to = ""  # a model
        self.run: Run | None = None
        self.last_run: Run | None = None
        self.has_served = self.was_reached = False
        self.is_leaving = self.is_restarting = False
        self.is_silent = False  # it is ready, but leaves our poll unanswered
        self.is_outlier = False  # and chosen to be replaced
        self.is_moving = False  # away from others of its model
        self.restarts = 0
        self.released_at = -math.inf  # when it last gave room back
        self.avoid: frozenset[str] = frozenset()
        self._context, self._now = context, context.clock.now
        self.waiting_since = self.ready_since = self._now()
        self.start_seconds = 0.0  # that its engine last took to load
        self._failures_in_a_row = 0
        self._doubts = 0  # whether it can start at all
        self._next_try = 0.0
        self._samples: list[Sample] = []
        self._task: asyncio.Task[None] | None = None

    @property
    def urls(self) -> tuple[str, ...]:
        return self.run.urls if self.run else ()

    @property
    def url(self) -> str:
        return self.urls[0] if self.urls else ""

    @property
    def nodes(self) -> list[LiveNode]:
        return list(filter(None, self.run.nodes)) if self.run else []

    @property
    def is_ready(self) -> bool:
        return self.state is State.READY

    @property
    def needs_room(self) -> bool:
        return self.state is State.WAITING and self._now() >= self._next_try

    @property
    def lacks_room(self) -> bool:
        return self.reason.cause is Cause.NO_ROOM

    @property
    def is_drained(self) -> bool:
        return any(node.is_drained for node in self.nodes)

    @property
    def is_outdated(self) -> bool:
        """It is replaced for that only once every gateway would hear of its successor."""
        is_old = self.run is not None and self.run.is_outdated
        return is_old and not self._context.gateways.of_other_releases

    @property
    def awaits_node(self) -> bool:
        return self.growth.cause is Cause.NODE_COMING

    @property
    def is_blocked(self) -> bool:
        has_hope = self.outlook or self.awaits_node
        return self.reason.cause is Cause.CANNOT_LOAD or (self.lacks_room and not has_hope)

    @property
    def why(self) -> str:
        """Its reason, for operators."""
        return f"{self.growth} {self.reason}".strip() if self.lacks_room else str(self.reason)

    @property
    def is_broken(self) -> bool:
        return self._doubts >= 2

    @property
    def is_hopeless(self) -> bool:
        """It will not serve until something else changes."""
        return self.is_broken or self.is_blocked

    def refused(self, error: str, parts: Sequence[Part]) -> None:
        """Ray had less room than it seemed. Asking again at once would hold up other models."""
        self.avoid = frozenset(part.node for part in parts)
        self.reason = Cause.ROOM_REFUSED.of(", ".join(sorted(self.avoid)), error)
        self._next_try = self._now() + _REFUSED_SECONDS

    def begin(self, run: Run, inspection: Inspection, threads: list[int]) -> None:
        self.run = run
        self._enter(State.RESERVED)
        self._switch_to(self._live(run, lambda: self._start(run, inspection, threads)))

    def adopt(self, run: Run) -> None:
        self.run, self.state = run, State.READY if run.is_ready else State.LOADING
        self.has_served = self.was_reached = run.is_ready
        self._switch_to(self._live(run, lambda: self._load(run)))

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
        if self.state not in (State.DRAINING, State.STOPPING, State.STOPPED):
            self._enter(State.DRAINING if self.is_ready else State.STOPPING)
            self._switch_to(self._finish())

    def _switch_to(self, work: Coroutine[Any, Any, None]) -> None:
        self.abandon()
        self._task = asyncio.create_task(work)

    async def _finish(self) -> None:
        if self.run and self.state is State.DRAINING:
            with contextlib.suppress(RunFailed):
                await self._drain(self.run)
        self._enter(State.STOPPING)
        await self._stop_run()
        self.restarts += self.is_restarting
        self.is_restarting, self._next_try = False, 0.0
        self._enter(State.STOPPED if self.is_leaving else State.WAITING)

    async def _drain(self, run: Run) -> None:
        started = self._now()
        while not self._context.gateways.have_left(run.urls) or any(await run.call_all("requests")):
            limits = self._context.config().gateway.limits
            # In a swap a request has nowhere to go on, so it gets as long as the newcomer's wait.
            limit = max(limits.drain_seconds, limits.start_seconds if self.gives_way_to else 0)
            seconds = self._now() - started
            is_watched = seconds > _UNWATCHED_DRAIN_SECONDS
            if seconds > limit or (is_watched and await self._is_stuck(run)):
                return
            self._enter(State.DRAINING, Cause.FINISHING.of(limit))
            await asyncio.sleep(_POLL_SECONDS)
            await run.poll()

    async def _live(self, run: Run, get_ready: Callable[[], Coroutine[Any, Any, None]]) -> None:
        ready_since = None
        try:
            await get_ready()
            self.ready_since = ready_since = self._now()
            self.has_served, self.avoid = True, frozenset()
            for node in self.nodes:
                node.has_run[self.spec.name] = self.spec.weights
            self._doubts, self._samples = 0, []
            self._enter(State.READY)
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self._check(run)
        except RunFailed as failure:
            self.last_failure = failure.reason
            if ready_since is None:
                self._doubts += 2 if failure.is_certain else 1
            elif self._now() - ready_since > _STEADY_SECONDS:
                self._failures_in_a_row = 0
            if ready_since is None or failure.is_of_node:
                self.avoid = frozenset(part.node for part in run.parts)
        await self._recover()

    async def _check(self, run: Run) -> None:
        polling, asked = asyncio.ensure_future(run.poll()), self._now()
        try:
            while not (await asyncio.wait([polling], timeout=_POLL_SECONDS))[0]:
                seconds = self._now() - asked
                self.is_silent = seconds > _SILENT_SECONDS
                if seconds > _CUT_OFF_SECONDS and self._context.gateways.suspect(run.urls):
                    raise RunFailed(
                        Cause.CUT_OFF.of(" or ".join(dict.fromkeys(p.node for p in run.parts)))
                    )
            polling.result()
            await self._examine(run)
        except RunFailed as failure:
            if self._context.leadership.is_held or not failure.is_of_node:
                raise
            await self._context.leadership.until_held()  # the silence may have been our own
        finally:
            self.is_silent = False
            polling.cancel()

    async def _examine(self, run: Run) -> None:
        if not self._context.gateways.suspect(run.urls):
            self._samples = []
            self._enter(State.READY)
            return
        is_stuck = await self._is_stuck(run)
        self._enter(State.READY, Cause.SUSPECT.of())
        # If all look stuck, the cause may lie elsewhere, and killing all would only add to it.
        other = self._context.last_stuck.get(self.spec.name, self)
        if is_stuck and (other.state in (State.READY, State.STOPPED) or other.is_hopeless):
            self._context.last_stuck[self.spec.name] = self
            raise RunFailed(Cause.STUCK.of(self._samples[-1][0] - self._samples[0][0]))

    async def _is_stuck(self, run: Run) -> bool:
        if self._samples and self._now() - self._samples[-1][0] < _EXAMINE_SECONDS:
            return False
        vitals = await run.vitals()
        self._samples.append((self._now(), vitals))
        verdict = judge(self._samples, self.spec.data_parallel)
        if verdict is Verdict.WORKS:
            del self._samples[:-1]
        return verdict is Verdict.STUCK

    async def _start(self, run: Run, inspection: Inspection, threads: list[int]) -> None:
        context, began = self._context, self._now()
        await run.prepare(context.options.control_port, context.config().engine_ports)
        token = ",".join(context.options.tokens)
        launches = run.launches(inspection, token, threads, context.config())
        if inspection.missing and not all(node.has_weights(self.spec) for node in self.nodes):
            self._enter(State.DOWNLOADING)
            await run.download(launches, _START_CALL_SECONDS)
            # Ranks that have their weights would wait for the others only for minutes.
            while len(run.parts) > 1 and await run.is_downloading():
                await asyncio.sleep(_POLL_SECONDS)
        if lock := self._card_lock(run):
            while await run.is_downloading():
                await asyncio.sleep(_POLL_SECONDS)
            if lock.locked():
                self._enter(State.RESERVED, Cause.CARD_BUSY.of())
        async with lock or contextlib.nullcontext():
            await run.call_all("start", launches, _START_CALL_SECONDS)
            await self._load(run)
        context.metrics.time_to_ready.labels(self.spec.name).observe(self._now() - began)

    def _card_lock(self, run: Run) -> asyncio.Lock | None:
        """vLLM measures a card's memory as it starts, which a neighbour's start or stop upsets."""
        part = run.parts[0]
        if not 0 < part.gpus < 1:
            return None
        return self._context.card_locks.setdefault((part.node, part.cards[0]), asyncio.Lock())

    async def _load(self, run: Run) -> None:
        since = self._now()
        while True:
            downloading = await run.is_downloading()
            if run.is_ready:
                self.start_seconds = self._now() - since
                return
            in_file = (s for s in self._context.config().models if s.name == self.spec.name)
            limit = next(in_file, self.spec).start_seconds
            if downloading:
                since = self._now()
            elif self._now() - since > limit:
                raise RunFailed(Cause.START_TIMED_OUT.of(limit), is_certain=True)
            self._enter(State.DOWNLOADING if downloading else State.LOADING)
            await asyncio.sleep(_POLL_SECONDS / 2)

    async def _recover(self) -> None:
        pause = min(2**self._failures_in_a_row - 1, _MAX_BACKOFF_SECONDS)
        self._failures_in_a_row += 1
        self._context.metrics.failures.labels(self.spec.name).inc()
        self._enter(State.FAILED, self.last_failure)
        await self._stop_run()
        await asyncio.sleep(pause)
        self.restarts += 1
        self._enter(State.WAITING)

    async def _stop_run(self) -> None:
        if self.run:
            await self._context.leadership.until_held()
            can_wait = self.run.is_ready and self.state is State.STOPPING
            lock = self._card_lock(self.run) if can_wait else None
            if lock and lock.locked():
                self._enter(self.state, Cause.CARD_BUSY.of())
            async with lock or contextlib.nullcontext():
                await self.run.stop()
            self.run, self.last_run, self.released_at = None, self.run, self._now()

    def _enter(self, state: State, reason: Reason = NO_REASON) -> None:
        if (state, reason) != (self.state, self.reason):
            if state is State.WAITING:
                self.waiting_since = self._now()
            self.state, self.reason = state, reason
            self._context.gateways.changed.set()
