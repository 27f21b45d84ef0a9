"""The ASGI middleware. It takes earlier notes off a request, and puts new ones in its answer.

It also keeps an answer that the engine gives up from passing for a whole one.
"""

import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from . import generation, notes
from .trial import Problems, find_problems

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

REPORT_PATH = "/warmgate/replay"
_ABORT = {"message": "The engine gave this answer up.", "type": "server_error", "code": 500}

_log = logging.getLogger("vllm.warmgate")  # vLLM shows only the loggers under its own name


class Answer:
    """One request's way back, from the engine's outputs to the events that they cause."""

    def __init__(self, send: Send, earlier: bytes | None) -> None:
        """`earlier` is None if the gateway has asked for no notes."""
        self.earlier = earlier
        self.has_begun = False
        self._send = send
        self._unsent: list[bytes] = []
        self._is_stream = self._has_aborted = self._is_replaced = False

    async def watch(self, outputs: generation.Outputs, skipped: int | None) -> generation.Outputs:
        """Notes the steps after the first `skipped`, which the gateway has. None notes none."""
        count = 0
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                count += 1
                try:
                    self._has_aborted |= any(one.finish_reason == "abort" for one in output.outputs)
                    if skipped is not None and count > skipped and not self._has_aborted:
                        step = generation.step_of(output, is_first=count == 1)
                        if step.finish_reason != "error":
                            self._unsent.append(notes.write(step))
                except Exception:  # The answer goes on, and its notes end here.
                    skipped = None
                yield output

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = list(message.get("headers", ()))
            self._is_stream = b"event-stream" in dict(headers).get(b"content-type", b"")
            if self._has_aborted and not self._is_stream:
                self._is_replaced = True  # vLLM would call a Responses answer completed.
                return await _send_json(self._send, 500, {"error": _ABORT})
            if self.earlier is not None:
                message = {**message, "headers": [*headers, (notes.HEADER, b"1")]}
        elif self._is_replaced:
            return None
        elif self._is_stream and self._has_aborted:
            # vLLM would close the open parts, as if the answer were whole.
            if message.get("more_body"):
                return None
            mark = notes.MARK + notes.ABORTED + notes.MARK
            message = {**message, "body": b"" if self.earlier is None else mark}
        elif self._is_stream and self._unsent and (body := message.get("body")):
            # Inside the event, so that a gateway never has the event without its note.
            pieces = body[:-2], b"".join(self._unsent), body[-2:]
            message = {**message, "body": notes.MARK.join(pieces)}
            self._unsent.clear()
        await self._send(message)


_answer: ContextVar[Answer | None] = ContextVar("answer", default=None)


class Replay:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self.app = app
        self._problems = Problems("its server has not announced its start")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        answer = None
        if scope["type"] == "lifespan":
            self._problems = await _install(scope)
            if self._problems.warning:
                _log.warning("warmgate %s", self._problems.warning)
        elif scope["type"] == "http" and scope["path"] == REPORT_PATH:
            return await _send_json(send, 200, {"warning": self._problems.warning})
        elif scope["type"] == "http" and scope["method"] == "POST":
            earlier = None
            if (length := dict(scope["headers"]).get(notes.HEADER, b"")).isdigit():
                scope, earlier, receive = await _take_notes(scope, int(length), receive)
            answer = Answer(send, earlier)
        _answer.set(answer)
        await self.app(scope, receive, answer.send if answer else send)


async def _send_json(send: Send, status: int, document: Message) -> None:
    body = json.dumps(document).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _take_notes(
    scope: Message, length: int, receive: Receive
) -> tuple[Message, bytes, Receive]:
    """Returns the start of a body, between a scope and a `receive` that know only of the rest."""
    if not length:
        return scope, b"", receive
    start = bytearray()
    while True:
        message = await receive()
        start += message.get("body", b"")
        if len(start) >= length or not message.get("more_body"):
            break
    waiting = [{**message, "body": bytes(start[length:])}]

    async def rest() -> Message:
        return waiting.pop() if waiting else await receive()

    headers = [
        (name, b"%d" % max(0, int(value) - length) if name == b"content-length" else value)
        for name, value in scope["headers"]
    ]
    return {**scope, "headers": headers}, bytes(start[:length]), rest


async def _install(scope: Message) -> Problems:
    """Every route generates through one method of the engine's client, which this wraps."""
    try:
        engine = scope["app"].state.engine_client
        if "generate" not in await engine.get_supported_tasks():
            return Problems("")
        problems = await find_problems(engine)
        engine.generate = _watched(engine, engine.generate, problems)
    except Exception as error:
        return Problems(repr(error))
    return problems


def _watched(engine: Any, generate: Callable[..., Any], problems: Problems) -> Callable[..., Any]:
    def is_proven(arguments: tuple[Any, ...]) -> bool:
        try:
            problem = problems.streams or (arguments[1].structured_outputs and problems.structured)
            return not problem and generation.can_replay(*arguments[:2])
        except Exception:
            return False

    def watched(*arguments: Any, **options: Any) -> Any:
        if (answer := _answer.get()) is None:
            return generate(*arguments, **options)
        # A second call is a turn after one of vLLM's built-in tools, which is never replayed.
        takes_notes = answer.earlier is not None and not answer.has_begun and is_proven(arguments)
        answer.has_begun = True
        if takes_notes and answer.earlier:
            prompt, params, *others = arguments
            steps = notes.read(answer.earlier, engine.model_config.get_vocab_size())

            def run(prompt: Any, params: Any) -> Any:
                return generate(prompt, params, *others, **options)

            return answer.watch(generation.carry_on(engine, run, prompt, params, steps), len(steps))
        outputs = generate(*arguments, **options)
        if not isinstance(outputs, AsyncGenerator):
            return outputs
        return answer.watch(outputs, 0 if takes_notes else None)

    return watched
