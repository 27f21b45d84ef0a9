"""A well-behaved client's latency and the gateway's memory, alone and beside greedy clients.

python -m bench.greedy [--seconds 20] [--descriptors 1024]
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import re
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import aiohttp
import orjson
import psutil
import uvloop

from warmgate.routing.protocol.table import DEFAULT_MAX_REQUESTS, MIB, Limits

from . import instant, rig

_IDLE, _READERS, _RATE = 11_000, 1000, 100
_LIMITS = Limits(buffered_bytes=256 * MIB)
# The sums in docs/configuration.md, for one model and one replica.
_GATEWAY_BYTES = 128 * MIB + 5 * _LIMITS.buffered_bytes + DEFAULT_MAX_REQUESTS * MIB
_HELPER_BYTES = 128 * MIB + 8 * _LIMITS.body_bytes
_TINY = [(b"input", b"[7]", 260_000), (b"messages", b"0", 520_000), (b"input", b"[7]", 2_000_000)]

_SPAWN = multiprocessing.get_context("spawn")

T = TypeVar("T")


def _post(path: str, body: bytes) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: gateway\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def _chat(text: str) -> bytes:
    return orjson.dumps({"messages": [{"role": "user", "content": text}], "max_tokens": 1})


async def _paced(count: int, seconds: float, one: Callable[[int], Awaitable[T]]) -> list[T]:
    tasks, start = [], time.monotonic()
    for n in range(count):
        await asyncio.sleep(max(0, start + seconds * n / count - time.monotonic()))
        tasks.append(asyncio.ensure_future(one(n)))
    return await asyncio.gather(*tasks)


async def _be_greedy(port: int, seconds: float) -> dict[str, int]:
    loop, request = asyncio.get_running_loop(), _post(rig.CHAT, _chat("hello"))
    # One request and then nothing; nothing at all; half a head; half a body.
    openings, done = [request, b"", request[:30], request[:-9]], Counter[str]()

    async def connect(kind: str, data: bytes) -> None:
        sock = stack.enter_context(socket.socket())
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await loop.sock_connect(sock, ("127.0.0.1", port))
        await loop.sock_sendall(sock, data)
        done[kind] += 1

    async def send(field: bytes, item: bytes, count: int) -> None:
        body = b'{"%b":[%b%b]}' % (field, (item + b",") * (count - 1), item)
        url, outcome = f"{rig.url(port)}/score", "disconnected"  # as one that sends too slowly
        with contextlib.suppress(aiohttp.ClientError):
            async with client.post(url, data=aiohttp.BytesPayload(body)) as reply:
                outcome = str(reply.status)
        done[f"bodies of {len(body) / 1e6:.0f} MB: {outcome}"] += 1

    async def send_larger() -> None:
        """The last is as large as the limit allows, since ten times the third is refused."""
        for field, item, count in _TINY:
            await send(field, item, 10 * count)
        await send(b"input", b"[7]", 16_000_000)

    with contextlib.ExitStack() as stack:
        async with rig.session() as client:
            slow = _post("/v1/embeddings", b'{"input":"a"}')
            await asyncio.gather(
                _paced(_IDLE, seconds, lambda n: connect("idle", openings[n % 4])),
                _paced(_READERS, seconds, lambda _: connect("slow readers", slow)),
                _paced(10 * len(_TINY), seconds, lambda n: send(*_TINY[n % len(_TINY)])),
                send_larger(),
            )
    return dict(done)


def _greedy_process(port: int, seconds: float) -> dict[str, int]:
    os.nice(19)  # real ones would run on other machines
    return uvloop.run(_be_greedy(port, seconds))


async def _be_upstream(urls: Connection) -> None:
    async with instant.upstreams(1) as upstreams:
        urls.send(upstreams)
        await asyncio.Event().wait()


def _upstream_process(urls: Connection) -> None:
    uvloop.run(_be_upstream(urls))


@contextlib.contextmanager
def _upstreams() -> Iterator[list[str]]:
    """In a process of its own, so that its work does not hold up the client that measures."""
    ours, theirs = _SPAWN.Pipe()
    process = _SPAWN.Process(target=_upstream_process, args=[theirs])
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()


async def _behave(base: str, seconds: float) -> dict[str, float]:
    """Small requests, every second one on a new connection, and two large ones a second."""
    failed = 0

    async def ask(client: aiohttp.ClientSession, path: str, body: bytes) -> float:
        nonlocal failed
        started = time.perf_counter()
        try:
            async with client.post(base + path, data=aiohttp.BytesPayload(body)) as reply:
                failed += await reply.read() != instant.WHOLE
        except aiohttp.ClientError:
            failed += 1
        return 1000 * (time.perf_counter() - started)

    large, closing = _chat("x" * 1_200_000), aiohttp.TCPConnector(force_close=True)
    async with rig.session() as kept, aiohttp.ClientSession(connector=closing) as new:
        await ask(new, "/score", large)  # starts the helper process

        def ask_small(n: int) -> Awaitable[float]:
            return ask((kept, new)[n % 2], rig.CHAT, _chat(f"{n} {'word ' * 400}"))

        smalls, larges = await asyncio.gather(
            _paced(int(_RATE * seconds), seconds, ask_small),
            _paced(int(2 * seconds), seconds, lambda _: ask(new, "/score", large)),
        )
    return {
        "p50_ms": round(statistics.median(smalls), 1),
        "p99_ms": round(statistics.quantiles(smalls, n=100)[98], 1),
        "longest_large_ms": round(max(larges), 1),
        "failed": failed,
    }


def _peak_mib(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) // 1024


async def _measure(seconds: float, descriptors: int, config: str) -> bool:
    async with rig.session() as client:
        with (
            _upstreams() as upstreams,
            rig.gateways("warmgate", 1, upstreams, "-c", config) as ([base], [gateway]),
            ProcessPoolExecutor(1, _SPAWN) as pool,
        ):
            await rig.until_serving(client, [base])
            gateway.rlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
            gateway.rlimit(resource.RLIMIT_DATA, (_GATEWAY_BYTES, _GATEWAY_BYTES))
            port = int(base.rpartition(":")[2])
            await asyncio.wrap_future(pool.submit(rig.url, port))  # starts that process
            alone = await _behave(base, seconds / 2)
            greedy = asyncio.wrap_future(pool.submit(_greedy_process, port, seconds))
            beside, done = await _behave(base, seconds), await greedy
            own, helpers = _peak_mib(gateway), list(map(_peak_mib, gateway.children()))
    memory = {"gateway_mib": own, "gateway_bound": _GATEWAY_BYTES // MIB}
    helped = {"helpers_mib": helpers, "helper_bound": _HELPER_BYTES // MIB}
    for row in ({"alone": alone}, {"beside": beside}, {"greedy": done}, memory | helped):
        print(json.dumps(row))
    is_bounded = own * MIB < _GATEWAY_BYTES and max(helpers) * MIB < _HELPER_BYTES
    return is_bounded and not beside["failed"] and beside["p99_ms"] - alone["p99_ms"] < 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--descriptors", type=int, default=1024)
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"gateway": {"limits": {"buffered_bytes": _LIMITS.buffered_bytes}}}, file)
        file.flush()
        sys.exit(not uvloop.run(_measure(args.seconds, args.descriptors, file.name)))


if __name__ == "__main__":
    main()
