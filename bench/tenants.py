"""What tenants cost, and how well a limit holds over two gateways.

python -m bench.tenants cpu
python -m bench.tenants limit
python -m bench.tenants hits TRACE [--requests N] [--load X] [--speed X]
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import orjson
import psutil
import uvloop

from warmgate.cli.bench.client import Client
from warmgate.cli.bench.report import figures
from warmgate.cli.bench.trace import Row, messages_of, read_trace, words
from warmgate.routing.protocol.secrets import key_hash

from . import instant, rig

_AMPLE = {
    "requests_per_minute": 10**6,
    "tokens_per_minute": 10**9,
    "tokens_per_day": 10**12,
    "concurrent_requests": 1000,
}
_ROUNDS, _REQUESTS, _CLIENTS = 60, 160, 16


def _key(number: int) -> dict[str, str]:
    return {"Authorization": f"Bearer sk-{number}"}


def _chat(text: str, **fields: object) -> bytes:
    messages = [{"role": "user", "content": text}]
    return orjson.dumps({"model": rig.MODEL, "messages": messages, "max_tokens": 1, **fields})


@contextlib.asynccontextmanager
async def _gateways(
    count: int, upstreams: Sequence[str], tenants: int, **terms: Any
) -> AsyncIterator[tuple[list[str], list[psutil.Process]]]:
    listed = [{"name": f"t{n}", "keys": [key_hash(f"sk-{n}")], **terms} for n in range(tenants)]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "warmgate.yaml")).write_text(json.dumps({"tenants": listed}))
        env = {"XDG_STATE_HOME": folder, "WARMGATE_API_KEYS": "sk-first" * bool(tenants)}
        with rig.gateways("warmgate", count, upstreams, "-c", str(file), **env) as started:
            async with aiohttp.ClientSession(headers={"x-api-key": "sk-first"}) as client:
                await rig.until_serving(client, started[0])
            await asyncio.sleep(2)  # for the gateways to meet, and to have read the file again
            yield started


async def _send(client: aiohttp.ClientSession, url: str, bodies: dict[int, bytes]) -> None:
    waiting = iter(bodies.items())

    async def one_after_another() -> None:
        for number, body in waiting:
            async with client.post(url + rig.CHAT, data=body, headers=_key(number % 1000)) as reply:
                if b'"content":"a"' not in (answer := await reply.read()):
                    raise SystemExit(f"A wrong answer, {reply.status}: {answer[:200]!r}")

    await asyncio.gather(*(one_after_another() for _ in range(_CLIENTS)))


async def _cpu(args: argparse.Namespace) -> None:
    """The gateways take turns, so that the machine's moods reach all alike."""
    cases: dict[str, tuple[int, dict[str, Any]]] = {
        "no tenants": (0, {}),
        "1,000 tenants": (1000, {}),
        "1,000 with all four limits": (1000, {"limits": _AMPLE}),
        "1,000 with limits and private caches": (1000, {"limits": _AMPLE, "private_cache": True}),
        "no tenants again, to show the noise": (0, {}),
    }
    async with contextlib.AsyncExitStack() as stack:
        upstreams = await stack.enter_async_context(instant.upstreams(8))
        client = await stack.enter_async_context(rig.session())
        started = {
            name: await stack.enter_async_context(_gateways(1, upstreams, count, **terms))
            for name, (count, terms) in cases.items()
        }
        # Each tenant has its own, or a private cache would be compared with warmer ones.
        prefixes = [words(512, number) for number in range(1000)]
        numbers = itertools.count()
        # The first pass only makes each tenant's accounts.
        for is_shown, tokens in ((False, 0), (True, 0), (True, 1), (True, 32)):
            count = _REQUESTS // (4 if tokens > 1 or not is_shown else 1)
            fields = {"stream": True, "max_tokens": tokens, "user": "pause 0.001"} if tokens else {}
            before = {name: rig.cpu_seconds(processes) for name, (_, processes) in started.items()}
            for _ in range(_ROUNDS):
                own = itertools.islice(numbers, count)
                bodies = {n: _chat(f"{prefixes[n % 1000]} {n}", **fields) for n in own}
                for [url], _ in started.values():
                    await _send(client, url, bodies)
            used = {name: rig.cpu_seconds(started[name][1]) - then for name, then in before.items()}
            for name, seconds in used.items() if is_shown else ():
                row: dict[str, object] = {"case": name, "streamed_tokens": tokens}
                row["cpu_microseconds"] = round(1e6 * seconds / count / _ROUNDS)
                print(
                    json.dumps(row | {"ratio": round(seconds / used["no tenants"], 2)}), flush=True
                )


async def _limit(args: argparse.Namespace) -> None:
    """Each case has a tenant of its own, with 30 requests a minute."""
    cases = [(5.0, 2), *[(0.0, 2)] * 5, (0.0, 1)]
    terms = {"limits": {"requests_per_minute": 30}}
    async with (
        instant.upstreams(2) as upstreams,
        _gateways(2, upstreams, len(cases), **terms) as (urls, _),
        rig.session() as client,
    ):

        async def send(tenant: int, url: str, delay: float) -> int:
            await asyncio.sleep(delay)
            async with client.post(url + rig.CHAT, data=_chat("hi"), headers=_key(tenant)) as reply:
                await reply.read()
                return reply.status

        for tenant, (seconds, used) in enumerate(cases):
            sends = (send(tenant, urls[n % used], seconds * n / 100) for n in range(100))
            statuses = Counter(await asyncio.gather(*sends))
            row = {"within_seconds": seconds, "gateways_used": used, "statuses": statuses}
            print(json.dumps(row), flush=True)


def _owners(rows: Sequence[Row], tenants: int) -> list[int]:
    """A conversation has one tenant. It is known by its first block that is not everybody's."""
    counts = Counter(block for row in rows for block in row.hash_ids)
    own = ((b for b in row.hash_ids if counts[b] < len(rows) / 4) for row in rows)
    return [int(key_hash(str(next(blocks, 0)))[-8:], 16) % tenants for blocks in own]


async def _hit_rate(args: argparse.Namespace, tenants: int) -> dict[str, Any]:
    trace, ports = read_trace(args.trace, args.requests), rig.free_ports(8)
    upstreams, owners = list(map(rig.url, ports)), _owners([row for _, row in trace], 8)
    fleet = [sys.executable, "-m", "bench.fleet", *map(str, (args.speed, *ports))]
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(rig.running(fleet))
        sessions = [await stack.enter_async_context(rig.session()) for _ in range(8)]
        await rig.until_serving(sessions[0], upstreams)
        urls, _ = await stack.enter_async_context(_gateways(4, upstreams, tenants))
        for number, session in enumerate(sessions):
            session.headers.update(_key(number))
        clients = [Client(session, urls, rig.MODEL, seed) for seed, session in enumerate(sessions)]
        start = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            for (seconds, row), owner in zip(trace, owners, strict=True):
                messages = messages_of(row, 0)
                await asyncio.sleep(start + seconds / args.load / args.speed - time.monotonic())
                requests.create_task(clients[owner].chat(messages, row.output_length, True))
    found = figures([result for client in clients for result in client.results])
    return {
        "tenants": tenants,
        "failed": found["failed"],
        "hit_rate": round(found["hit_rate"], 4),
        "first_token_seconds": round(found["time_to_first_token"]["mean"] * args.speed, 2),
    }


async def _hits(args: argparse.Namespace) -> None:
    print(json.dumps(alone := await _hit_rate(args, 0)), flush=True)
    shared = await _hit_rate(args, 8)
    print(json.dumps(shared | {"ratio": round(shared["hit_rate"] / alone["hit_rate"], 3)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("cpu").set_defaults(run=_cpu)
    commands.add_parser("limit").set_defaults(run=_limit)
    (hits := commands.add_parser("hits")).set_defaults(run=_hits)
    hits.add_argument("trace", type=Path)
    hits.add_argument("--requests", type=int)
    hits.add_argument("--load", type=float, default=1.5, help="times the trace's own rate")
    hits.add_argument("--speed", type=float, default=5, help="model seconds per second")
    args = parser.parse_args()
    uvloop.run(args.run(args))


if __name__ == "__main__":
    main()
