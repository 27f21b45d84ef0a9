"""Sends one streamed chat request, and times it."""

import random
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import aiohttp
import orjson

from .trace import Message


@dataclass
class Result:
    started: float
    first_token: float | None = None  # seconds after the start
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    replica: str | None = None
    error: str | None = None
    text: str = ""
    gaps: "array[float]" = field(default_factory=lambda: array("f"))  # seconds between tokens


class Client:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        urls: Sequence[str],
        model: str,
        seed: int,
        on_result: Callable[[], None] = lambda: None,
    ) -> None:
        self.results: list[Result] = []
        self._on_result = on_result
        self._session = session
        self._urls = urls
        self._model = model
        self._random = random.Random(seed)

    async def chat(
        self, messages: list[Message], max_tokens: int, ignore_eos: bool = False
    ) -> Result:
        body = {
            "model": self._model,
            "messages": messages,
            "max_tokens": max(1, max_tokens),
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if ignore_eos else {}),
        }
        url = f"{self._random.choice(self._urls)}/v1/chat/completions"
        data, result = orjson.dumps(body), Result(time.monotonic())
        try:
            async with self._session.post(url, data=data) as reply:
                result.replica = reply.headers.get("x-warmgate-replica")
                if reply.status == 200:
                    await _read_events(reply, result)
                else:
                    result.error = f"{reply.status}: {_message_in(await reply.read())}"
        except (aiohttp.ClientError, TimeoutError) as error:
            result.error = type(error).__name__
        except (ValueError, AttributeError, TypeError):
            result.error = "the stream is not in OpenAI's format"
        result.seconds = time.monotonic() - result.started
        self.results.append(result)
        self._on_result()
        return result


async def _read_events(reply: aiohttp.ClientResponse, result: Result) -> None:
    result.error = "the stream ended without [DONE]"
    last_token = None
    async for line in reply.content:
        if not line.startswith(b"data:"):
            continue
        if line[5:].strip() == b"[DONE]":
            result.error = None
            continue
        event = orjson.loads(line[5:])
        if event.get("error"):
            result.error = f"in the stream: {_message_in(line[5:])}"
            return
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            delta.pop("role", None)
            is_token = choice.get("finish_reason") or any(delta.values())
            if is_token and result.first_token is None:
                result.first_token = time.monotonic() - result.started
            if any(delta.values()):
                now = time.monotonic()
                if last_token is not None:
                    result.gaps.append(now - last_token)
                last_token = now
            result.text += delta.get("content") or ""
        if usage := event.get("usage"):
            result.prompt_tokens = usage.get("prompt_tokens") or 0
            result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


def _message_in(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"]["message"])[:120]
    except (ValueError, KeyError, TypeError):
        return body[:120].decode(errors="replace")
