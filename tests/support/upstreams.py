"""An engine whose every byte a test decides."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

from multidict import CIMultiDict

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
DONE = b"data: [DONE]\n\n"
END = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(content):
    choice = {"index": 0, "delta": {"content": content}, "finish_reason": None}
    document = {"id": "c", "object": "chat.completion.chunk", "choices": [choice]}
    return b"data: %b\n\n" % json.dumps(document, ensure_ascii=False).encode()


def whole(body=b'{"ok":true}', status=200, headers=b""):
    return b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\n%bContent-Length: %d\r\n\r\n%b" % (
        (status, headers, len(body), body)
    )


@dataclass
class Seen:
    target: str
    headers: CIMultiDict
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    nth_on_connection: int
    hung_up: bool = False

    def send(self, data):
        self.writer.write(data)

    async def until_hung_up(self):
        with contextlib.suppress(ConnectionError):
            await self.reader.read()
        self.hung_up = True


class Upstream:
    def __init__(self, models=("m",), metrics=None, key=None):
        self.cards = [card if isinstance(card, dict) else {"id": card} for card in models]
        self.metrics = metrics
        self.key = key
        self.health = 200
        self.seen = []
        self.scrapes = self.checks = 0
        self.port = 0
        self._connections = {}

    async def answer(self, seen):
        seen.send(whole())

    def answers(self, function):
        self.answer = function
        return function

    def holds(self):
        """Each request waits until the test answers it with `seen.send`."""

        async def hold(seen):
            pass

        self.answer = hold

    async def start(self, host="127.0.0.1", ssl=None):
        self._server = await asyncio.start_server(
            self._serve, host, self.port, ssl=ssl, limit=2**20, backlog=1024
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self.id = f"{host}:{self.port}"
        self.url = f"http://{self.id}"
        return self

    async def stop(self):
        self._server.close()
        for writer, task in list(self._connections.items()):
            writer.transport.abort()
            task.cancel()
        await asyncio.sleep(0)

    async def _serve(self, reader, writer):
        self._connections[writer] = asyncio.current_task()
        seen = None
        with contextlib.suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            for nth in range(10**6):
                first, *lines = (
                    (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
                )
                method, target, _ = first.split(" ")
                headers = CIMultiDict((k, v.strip()) for k, v in (x.split(":", 1) for x in lines))
                body = await reader.readexactly(int(headers.get("Content-Length", 0)))
                if self.key and headers.get("Authorization") != f"Bearer {self.key}":
                    writer.write(whole(status=401))
                elif method == "GET":
                    writer.write(self._get(target))
                else:
                    self.seen.append(seen := Seen(target, headers, body, reader, writer, nth))
                    await self.answer(seen)
        if seen:
            seen.hung_up = True
        del self._connections[writer]
        writer.close()

    def _get(self, target):
        if target.endswith("/v1/models"):
            return whole(json.dumps({"object": "list", "data": self.cards}).encode())
        if target.endswith("/metrics"):
            self.scrapes += 1
            return whole(status=404) if self.metrics is None else whole(self.metrics.encode())
        self.checks += 1
        return whole(b"", self.health)
