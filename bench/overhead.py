"""What one gateway costs, as a ratio to another in the same run.

python -m bench.overhead [--against smg] [--runs 3]
"""

import argparse
import asyncio
import itertools
import json
import statistics
import time

import aiohttp
import orjson
import uvloop

from warmgate.cli.bench.trace import words

from . import instant, rig

_STREAMS, _TOKENS, _PAUSE = 100, 250, 0.02
_serial = itertools.count()
_PREFIXES = [[words(512, (prefix, n)) for n in range(32)] for prefix in range(64)]


def _chat(kib: int, **fields: object) -> bytes:
    """One of 64 shared prefixes, in messages of 2 KiB, and a question of its own."""
    n = next(_serial)
    texts = [*_PREFIXES[n % 64][: kib // 2], f"question {n}"]
    messages = [{"role": "user", "content": text} for text in texts]
    return orjson.dumps({"model": rig.MODEL, "messages": messages, "max_tokens": 1, **fields})


async def _send(client: aiohttp.ClientSession, base: str, bodies: list[bytes], width: int) -> float:
    """Returns the median latency."""
    waiting, latencies = iter(bodies), []

    async def one_after_another(delay: float) -> None:
        await asyncio.sleep(delay)
        for body in waiting:
            started = time.perf_counter()
            async with client.post(base + rig.CHAT, data=body) as reply:
                answer = await reply.read()
            latencies.append(time.perf_counter() - started)
            if answer.count(b'"content":"a"') not in (1, _TOKENS):
                raise SystemExit(f"A wrong answer, {reply.status}: {answer[:200]!r}")

    await asyncio.gather(*(one_after_another(_PAUSE * n / width) for n in range(width)))
    return statistics.median(latencies)


async def _measure(name: str) -> dict[str, float]:
    found = {}
    async with instant.upstreams(8) as upstreams, rig.session() as client:
        with rig.gateways(name, 1, upstreams) as ([base], processes):
            await rig.until_serving(client, [base])
            await _send(client, base, [_chat(2) for _ in range(500)], 16)
            slow = {"stream": True, "max_tokens": _TOKENS, "user": f"pause {_PAUSE}"}
            for label, bodies, width, each in (
                ("CPU per 2 KiB request, µs", [_chat(2) for _ in range(6000)], 16, 1),
                ("CPU per 64 KiB request, µs", [_chat(64) for _ in range(2000)], 16, 1),
                (
                    "CPU per token, µs",
                    [_chat(2, **slow) for _ in range(_STREAMS)],
                    _STREAMS,
                    _TOKENS,
                ),
            ):
                before = rig.cpu_seconds(processes)
                await _send(client, base, bodies, width)
                found[label] = 1e6 * (rig.cpu_seconds(processes) - before) / len(bodies) / each
            bodies = [_chat(2) for _ in range(1000)]
            through, direct = [await _send(client, url, bodies, 1) for url in (base, upstreams[0])]
            found["added latency, µs"] = 1e6 * (through - direct)
            found["memory, MiB"] = rig.resident_mib(processes)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", choices=list(rig.COMMANDS), default="smg")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    runs = [[uvloop.run(_measure(n)) for n in ("warmgate", args.against)] for _ in range(args.runs)]
    for label in runs[0][0]:
        row = {
            "figure": label,
            "warmgate": round(statistics.median(ours[label] for ours, _ in runs), 1),
            args.against: round(statistics.median(theirs[label] for _, theirs in runs), 1),
            "ratio": round(statistics.median(a[label] / b[label] for a, b in runs), 2),
        }
        print(json.dumps(row, ensure_ascii=False))


if __name__ == "__main__":
    main()
