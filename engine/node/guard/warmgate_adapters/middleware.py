"""The loader's place in vLLM's server. It asks that server's HTTP routes, without a socket."""

import asyncio
import contextlib
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qs

from .files import Unfit
from .loader import (
    DIGEST_HEADER,
    HEADER,
    REPORT_PATH,
    SETTINGS_VARIABLE,
    AdapterError,
    Loader,
    Order,
    Version,
)

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_RAW_HEADER = HEADER.encode()
_DIGEST_HEADER = DIGEST_HEADER.encode()
_JSON = (b"content-type", b"application/json")


class AdapterLoading:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self.app = app
        self._loader = Loader.from_json(self, os.environ[SETTINGS_VARIABLE])
        self._tries_first = json.loads(os.environ[SETTINGS_VARIABLE])["tries_first"]
        self._scope: Message = {}  # of a recent request, as the pattern for our own

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif order := dict(scope["headers"]).get(_RAW_HEADER):
            self._scope = dict(scope)
            await self._serve(Order(*json.loads(order)), scope, receive, send)
        elif scope["path"] == REPORT_PATH:
            [folder] = parse_qs(scope["query_string"].decode()).get("folder", [""])
            await _answer(send, 200, json.dumps(await self._loader.report(folder)).encode())
        elif scope["path"] == "/v1/models" and self._scope:
            await _answer(send, *await self._own_models())
        else:
            await self.app(scope, receive, send)

    async def load(self, name: str, path: str) -> None:
        if self._tries_first:
            engine = self._scope["app"].state.engine_client
            for why in filter(
                None, await engine.collective_rpc("warmgate_try_adapter", args=(path,))
            ):
                raise Unfit(f"vLLM refuses it: {why[:500]}")
        order = {"lora_name": name, "lora_path": path}
        status, page = await self._ask("/v1/load_lora_adapter", order)
        if status != 200:
            why = f"it answers {status}"
            with contextlib.suppress(ValueError, LookupError, TypeError):
                why = str(json.loads(page)["error"]["message"])
            raise Unfit(f"vLLM refuses it: {why[:500]}")

    async def unload(self, name: str) -> None:
        await self._ask("/v1/unload_lora_adapter", {"lora_name": name})

    async def _serve(self, order: Order, scope: Message, receive: Receive, send: Send) -> None:
        received: list[Message] = []
        try:
            while True:
                async with self._loader.using(order) as version:
                    if await self._pass_on(version, dict(scope), received, receive, send):
                        return
        except AdapterError as error:
            await _answer(send, error.status, error.body)

    async def _pass_on(
        self,
        version: Version,
        scope: Message,
        received: list[Message],
        receive: Receive,
        send: Send,
    ) -> bool:
        """False if it came just as its adapter was replaced, when the engine has neither."""
        unread, has_missed = received.copy(), False

        async def receive_again() -> Message:
            if unread:
                return unread.pop(0)
            received.append(message := await receive())
            return message

        async def send_unless_missed(message: Message) -> None:
            nonlocal has_missed
            if message.get("status") == 404:
                has_missed = self._loader.loaded.get(version.order.name) is not version
            elif message.get("status") == 200:
                digest = _DIGEST_HEADER, version.digest.encode()
                message = {**message, "headers": [*message.get("headers", ()), digest]}
            if not has_missed:
                await send(message)

        await self.app(scope, receive_again, send_unless_missed)
        return not has_missed

    async def _own_models(self) -> tuple[int, bytes]:
        """Without what we load. A gateway would take those to stay, and to be on this one alone."""
        status, page = await self._ask("/v1/models")
        if status != 200:
            return status, page
        document = json.loads(page)
        document["data"] = [c for c in document["data"] if not self._loader.has_loaded(c["id"])]
        return status, json.dumps(document).encode()

    async def _ask(self, path: str, document: Message | None = None) -> tuple[int, bytes]:
        body = json.dumps(document).encode() if document else b""
        kept = [pair for pair in self._scope["headers"] if pair[0] in (b"host", b"authorization")]
        scope: Message = self._scope | {
            "method": "POST" if document else "GET",
            "path": path,
            "raw_path": path.encode(),
            "query_string": b"",
            "headers": [*kept, _JSON, (b"content-length", b"%d" % len(body))],
            "state": {},
        }
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        await self.app(scope, unread.get, send)
        return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)


async def _answer(send: Send, status: int, body: bytes) -> None:
    headers = [_JSON, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
