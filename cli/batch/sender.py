"""Keeps a window of requests under way, until each has an answer or is left for a later run."""

import asyncio
import heapq
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .client import Client
from .lines import Request
from .output import Output
from .progress import Progress
from .verdict import Reply, Verdict, judge, judge_by_probe, pause, way_out
from .window import Window

_HELD_BYTES = 32 * 2**20  # No further body is read while so many bytes of them are in memory.
_SPARE_PLACES = 4  # A few requests that are always refused must not hold up the others.
_TRIES = 5
_TELLING_REFUSALS = 3  # Further refusals say more about the request than about the load.
_TICK_SECONDS = 0.5
_NO_GATEWAY = "It lists no models either, so check that --url is a gateway's."


@dataclass
class _Job:
    request: Request
    sent_at: float = 0.0
    setbacks: int = 0
    faults: int = 0
    away_since: float | None = None


class Sender:
    def __init__(
        self, client: Client, output: Output, progress: Progress, most: int, patience: float
    ) -> None:
        self._client, self._output, self._progress = client, output, progress
        self._patience = patience
        self._window = Window(most, time.monotonic())
        self._under_way: dict[asyncio.Task[tuple[Reply, Verdict]], _Job] = {}
        self._ended: list[asyncio.Task[tuple[Reply, Verdict]]] = []
        self._waiting: list[tuple[float, int, _Job]] = []  # a heap, by when each is due
        self._held_bytes = 0
        self._wake = asyncio.Event()
        self._lost_models: dict[str, str] = {}
        self._stopped_by = ""

    async def send(self, requests: Iterator[Request]) -> str:
        """Returns why some are left, if any are. What is under way at a stop may finish."""
        wanted = (request for request in requests if request.model not in self._lost_models)
        try:
            while True:
                while job := self._next(wanted):
                    self._start(job)
                if not self._under_way and (self._stopped_by or not self._waiting):
                    return self._stopped_by or " ".join(self._lost_models.values())
                self._progress.show(len(self._under_way), len(self._waiting))
                await self._sleep()
                ended, self._ended = self._ended, []
                for task in ended:
                    self._settle(self._under_way.pop(task), *task.result())
        finally:
            for task in self._under_way:
                task.cancel()
            await asyncio.gather(*self._under_way, return_exceptions=True)

    def _has_room(self) -> bool:
        return not self._stopped_by and len(self._under_way) < self._window.size

    def _next(self, requests: Iterator[Request]) -> _Job | None:
        if not self._has_room():
            return None
        if self._waiting and self._waiting[0][0] <= time.monotonic():
            return heapq.heappop(self._waiting)[2]
        # One that waits keeps its place. Else a refusing gateway would be sent the whole file.
        held = len(self._under_way) + len(self._waiting)
        if held >= self._window.size + _SPARE_PLACES or self._held_bytes >= _HELD_BYTES:
            return None
        if not (request := next(requests, None)):
            return None
        self._held_bytes += len(request.body)
        return _Job(request)

    def _start(self, job: _Job) -> None:
        job.sent_at = time.monotonic()
        task = asyncio.create_task(self._ask(job.request))
        task.add_done_callback(self._on_end)
        self._under_way[task] = job

    def _on_end(self, task: asyncio.Task[tuple[Reply, Verdict]]) -> None:
        self._ended.append(task)
        self._wake.set()

    async def _ask(self, request: Request) -> tuple[Reply, Verdict]:
        reply = await self._client.post(request.path, request.body)
        return reply, judge(reply) or judge_by_probe(reply, await self._client.probe())

    async def _sleep(self) -> None:
        seconds = _TICK_SECONDS
        if self._waiting and self._has_room():
            seconds = min(seconds, max(0.001, self._waiting[0][0] - time.monotonic()))
        timer = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        await self._wake.wait()
        timer.cancel()
        self._wake.clear()

    def _settle(self, job: _Job, reply: Reply, verdict: Verdict) -> None:
        now, request = time.monotonic(), job.request
        job.faults += verdict is Verdict.FAULT
        job.away_since = (job.away_since or now) if verdict is Verdict.AWAY else None
        if verdict is Verdict.DONE or job.faults >= _TRIES:
            self._output.write(request.custom_id, request.digest, reply.result())
            self._window.answered(now)
            if reply.body is None or reply.status >= 300:
                self._progress.failed(request.number, f"The gateway {reply}.")
        elif verdict is Verdict.STOP:
            self._stop(f"{self._client.base} {reply}. {way_out(reply) or _NO_GATEWAY}")
        elif job.away_since and now - job.away_since >= self._patience:
            why = f"After {self._patience:g} s, {self._client.base} still {reply}."
            if reply.error("code") == "model_unavailable":  # Other models may well answer.
                self._lost_models[request.model] = why
            else:
                self._stop(why)
        else:
            return self._put_off(job, reply, verdict, now)
        self._held_bytes -= len(request.body)

    def _stop(self, why: str) -> None:
        self._stopped_by = self._stopped_by or why

    def _put_off(self, job: _Job, reply: Reply, verdict: Verdict, now: float) -> None:
        if verdict is Verdict.BUSY:
            if job.setbacks < _TELLING_REFUSALS:
                self._window.refused(job.sent_at, now)
            self._progress.setback(f"{self._client.base} {reply}. Slowing down.")
        elif verdict is Verdict.AWAY:
            self._window.interrupted(now)
            self._progress.setback(
                f"{self._client.base} {reply}. Trying again for up to {self._patience:g} s."
            )
        # Those that were turned away together should not come back together.
        due = now + pause(reply, job.setbacks) * random.uniform(1, 1.25)
        job.setbacks += 1
        heapq.heappush(self._waiting, (due, job.request.number, job))
