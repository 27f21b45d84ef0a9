"""Summarizes large bodies in a helper process.

A JSON parser holds the GIL, so a thread would stall every stream just as the event loop would.
The helper starts on demand, and ends when it is idle or its pipe closes.
"""

import asyncio
import contextlib
import gc
import json
import os
import signal
import sys
import time

import msgspec
from msgspec import Struct

from .. import skim
from ..errors import Refusal
from ..routes import FORWARDED, Route
from .summary import ReadOptions, Summary, summarize

LARGE_BODY_BYTES = 2**20
_IDLE_SECONDS = 30
_LONGEST_NAME = 2**16
# A smaller body goes first, unless a larger one has waited a second for so many bytes more.
_BYTES_PER_SECOND = 4 * 2**20


class _Question(Struct):
    path: str
    options: ReadOptions
    size: int


class _Answer(Struct):
    summary: Summary | None = None
    refusal: tuple[int, str, str, str | None] | None = None
    fields: dict[str, bytes] = {}  # the summary's, as JSON: MessagePack cannot carry them all


def _frame(message: Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(4) + data


class LargeBodies:
    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self._helper: asyncio.subprocess.Process | None = None
        self._waiting: dict[asyncio.Future[_Answer], tuple[float, _Question, list[bytes]]] = {}
        self._has_work = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    async def summarize(self, route: Route, pieces: list[bytes], options: ReadOptions) -> Summary:
        size = sum(map(len, pieces))
        question = _Question(route.path, options, size)
        future: asyncio.Future[_Answer] = asyncio.get_running_loop().create_future()
        self._waiting[future] = time.monotonic() + size / _BYTES_PER_SECOND, question, pieces
        self._has_work.set()
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            answer = await future
        finally:
            self._waiting.pop(future, None)
        if answer.refusal:
            status, code, message, param = answer.refusal
            raise Refusal(status, code, message, param=param)
        assert answer.summary
        fields = {name: json.loads(value) for name, value in answer.fields.items()}
        return msgspec.structs.replace(answer.summary, fields=fields)

    async def _work(self) -> None:
        """A body that the helper has is finished even if its client leaves: ending the helper
        would make the next one wait longer, for a new one to start."""
        while True:
            while self._waiting:
                await self._answer(min(self._waiting, key=lambda one: self._waiting[one][0]))
            self._has_work.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._has_work.wait()
            if not self._waiting:
                return self._end_helper()

    async def _answer(self, future: asyncio.Future[_Answer]) -> None:
        _, question, pieces = self._waiting.pop(future)
        if future.done():
            return
        try:
            answer = await self._ask(question, pieces.copy())
        except (OSError, RuntimeError, asyncio.IncompleteReadError):
            self._end_helper()
            message = "The gateway failed to parse this large body; it may be out of memory."
            answer = _Answer(None, (503, "body_not_parsed", message, None))
        if not future.done():
            future.set_result(answer)

    async def _ask(self, question: _Question, pieces: list[bytes]) -> _Answer:
        if self._helper is None or self._helper.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._helper = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe
            )
            with contextlib.suppress(OSError):  # from outside, since it takes long to start
                niceness = os.getpriority(os.PRIO_PROCESS, 0) + self._niceness
                os.setpriority(os.PRIO_PROCESS, self._helper.pid, niceness)
        to_helper, from_helper = self._helper.stdin, self._helper.stdout
        assert to_helper and from_helper
        for piece in [_frame(question), *pieces]:
            to_helper.write(piece)
            await to_helper.drain()
        size = int.from_bytes(await from_helper.readexactly(4))
        return msgspec.msgpack.decode(await from_helper.readexactly(size), type=_Answer)

    def close(self) -> None:
        if self._worker:
            self._worker.cancel()
        self._end_helper()

    def _end_helper(self) -> None:
        if self._helper:
            with contextlib.suppress(ProcessLookupError):
                self._helper.kill()
            self._helper = None


def _bounded(value: object) -> bytes:
    return json.dumps(skim.read_field(json.dumps(value).encode())).encode()


def _answer_questions() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # it would go over a document again and again as that is built
    gc.freeze()
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while size := int.from_bytes(source.read(4)):
        question = msgspec.msgpack.decode(source.read(size), type=_Question)
        try:
            route = FORWARDED[question.path]
            summary = summarize(route, source.read(question.size), question.options)
            model = (
                summary.model and summary.model[:_LONGEST_NAME].encode(errors="replace").decode()
            )
            fields = {name: _bounded(value) for name, value in summary.fields.items()}
            answer = _Answer(msgspec.structs.replace(summary, model=model, fields={}), None, fields)
        except Refusal as refusal:
            answer = _Answer(None, (refusal.status, refusal.code, refusal.message, refusal.param))
        sink.write(_frame(answer))
        sink.flush()
        gc.collect()


if __name__ == "__main__":
    _answer_questions()
