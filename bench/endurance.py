"""One gateway's memory under many open streams, and over many requests that end in every way.

python -m bench.endurance [--streams 5000] [--requests 200000]
"""

import argparse
import asyncio
import contextlib
import gzip
import json
import random
import re
import time
from collections import Counter

import aiohttp
import orjson
import uvloop

from warmgate.cli.bench.trace import words

from . import instant, rig

_FILLER = words(500, 0)
_KINDS: dict[str, dict[str, object]] = {
    "whole": {},
    "stream": {"stream": True, "max_tokens": 4},
    "gzip": {},
    "engine's 400": {"user": "status 400"},
    "engine's 500": {"user": "status 500"},
    "unknown model": {"model": "none"},
    "bad JSON": {},
    "dies mid-stream": {"stream": True, "user": "die", "n": 2},
    "abandoned": {"stream": True, "max_tokens": 9, "user": "pause 5"},
}


def _body(number: int, fields: dict[str, object]) -> bytes:
    messages = [{"role": "user", "content": f"{number} {_FILLER}"}]
    return orjson.dumps({"model": rig.MODEL, "messages": messages, "max_tokens": 1, **fields})


async def _load(client: aiohttp.ClientSession, base: str) -> float:
    async with client.get(f"{base}/metrics") as reply:
        gauges = r"^warmgate_(?:replica_requests|queue_depth|buffered_bytes)\{.*\} (.*)"
        return sum(map(float, re.findall(gauges, await reply.text(), re.M)))


async def _hold_streams(count: int) -> dict[str, object]:
    async with instant.upstreams(8) as upstreams, rig.session() as client:
        with rig.gateways("warmgate", 1, upstreams, "--max-requests", str(count)) as ([base], tree):
            await rig.until_serving(client, [base])
            idle, replies = rig.resident_mib(tree), []
            slow = {"stream": True, "max_tokens": 600, "user": "pause 1"}
            for start in range(0, count, 100):
                numbers = range(start, min(start + 100, count))
                opened = (client.post(base + rig.CHAT, data=_body(n, slow)) for n in numbers)
                replies += await asyncio.gather(*opened)
            for _ in range(10):
                for reply in replies:
                    assert await reply.content.readexactly(len(instant.TOKEN)) == instant.TOKEN
            found = {"streams": await _load(client, base), "idle_mib": round(idle)}
            return {**found, "mib": round(rig.resident_mib(tree))}


async def _one_of_every_kind(count: int) -> dict[str, object]:
    async with instant.upstreams(8) as upstreams, rig.session() as client:
        with rig.gateways("warmgate", 1, upstreams) as ([base], tree):
            await rig.until_serving(client, [base])
            numbers, pick, memory, endings = (
                iter(range(count)),
                random.Random(1),
                [],
                Counter[str](),
            )

            async def send() -> None:
                for number in numbers:
                    kind = pick.choice(list(_KINDS))
                    body, headers = _body(number, _KINDS[kind]), {}
                    if kind == "gzip":
                        body, headers = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
                    body = body[:-1] if kind == "bad JSON" else body
                    async with client.post(base + rig.CHAT, data=body, headers=headers) as reply:
                        await (reply.content.readany() if kind == "abandoned" else reply.read())
                    endings[f"{kind}: {reply.status}"] += 1
                    if (number + 1) % (count // 10) == 0:
                        memory.append(round(rig.resident_mib(tree), 1))

            await asyncio.gather(*(send() for _ in range(32)))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2):
                    while await _load(client, base):
                        await asyncio.sleep(0.05)
            left = await _load(client, base)
            return {"mib_at_each_tenth": memory, "load_left": left, "endings": endings}


async def _large_body_beside_a_stream() -> dict[str, object]:
    """The gateway's own measure of how long it was held up."""
    async with instant.upstreams(1) as upstreams, rig.session() as client:
        with rig.gateways("warmgate", 1, upstreams) as ([base], _):
            await rig.until_serving(client, [base])
            image = {"type": "image_url", "image_url": {"url": "A" * 20_000_000}}
            body = _body(0, {"messages": [{"role": "user", "content": [image]}]})
            deadline, sent = time.monotonic() + 5, 0
            while time.monotonic() < deadline:
                async with client.post(base + rig.CHAT, data=aiohttp.BytesPayload(body)) as reply:
                    sent += reply.status == 200
            async with client.get(f"{base}/metrics") as reply:
                buckets = re.findall(r'lag_seconds_bucket\{le="(.*)"\} (.*)', await reply.text())
            longest = next(bound for bound, seen in buckets if seen == buckets[-1][1])
            return {"bodies_of_20_mb": sent, "event_loop_lag_seconds_at_most": float(longest)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=5000)
    parser.add_argument("--requests", type=int, default=200_000)
    args = parser.parse_args()
    print(json.dumps(uvloop.run(_hold_streams(args.streams))), flush=True)
    print(json.dumps(uvloop.run(_large_body_beside_a_stream())), flush=True)
    print(json.dumps(uvloop.run(_one_of_every_kind(args.requests)), sort_keys=True))


if __name__ == "__main__":
    main()
