"""What one gateway costs, as a ratio to another in the same run.

python -m bench.overhead [--against smg] [--runs 3]
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Sequence

import aiohttp
import orjson
import uvloop

from warmgate.cli.bench.trace import words

from . import instant, rig

_STREAMS, _TOKENS, _PAUSE = 100, 100, 0.02
_serial = itertools.count()
_PREFIXES = [[words(512, (prefix, n)) for n in range(32)] for prefix in range(64)]


def _chat(kib: int, **fields: object) -> bytes:
    """One of 64 shared prefixes, in messages of 2 KiB, and a question of its own."""
    n = next(_serial)
    texts = [*_PREFIXES[n % 64][: kib // 2], f"question {n}"]
    messages = [{"role": "user", "content": text} for text in texts]
    return orjson.dumps({"model": rig.MODEL, "messages": messages, "max_tokens": 1, **fields})


def _chats(count: int, kib: int, fields: dict[str, object]) -> list[bytes]:
    return [_chat(kib, **fields) for _ in range(count)]


async def _send(client: aiohttp.ClientSession, base: str, bodies: list[bytes], width: int) -> float:
    """Returns the median latency."""
    waiting, latencies = iter(bodies), []
    spread = _PAUSE if width == _STREAMS else 0  # so that their tokens do not come at once

    async def one_after_another(delay: float) -> None:
        await asyncio.sleep(delay)
        for body in waiting:
            started = time.perf_counter()
            async with client.post(base + rig.CHAT, data=body) as reply:
                answer = await reply.read()
            latencies.append(time.perf_counter() - started)
            if answer.count(b'"content":"a"') not in (1, _TOKENS):
                raise SystemExit(f"A wrong answer, {reply.status}: {answer[:200]!r}")

    await asyncio.gather(*(one_after_another(spread * n / width) for n in range(width)))
    return statistics.median(latencies)


async def _measure(names: Sequence[str]) -> dict[str, list[float]]:
    """The gateways take short turns, so that the machine's moods reach all alike."""
    slow = {"stream": True, "max_tokens": _TOKENS, "user": f"pause {_PAUSE}"}
    # Each with its turns, the requests of a turn and their size, how many run at once, and fields.
    cases: dict[str, tuple[int, int, int, int, dict[str, object]]] = {
        "CPU per 2 KiB request, µs": (30, 200, 2, 16, {}),
        "CPU per 64 KiB request, µs": (20, 100, 64, 16, {}),
        "CPU per token, µs": (4, _STREAMS, 2, _STREAMS, slow),
    }
    found: dict[str, list[float]] = {}
    async with instant.upstreams(8) as upstreams, rig.session() as client:
        with contextlib.ExitStack() as stack:
            started = [stack.enter_context(rig.gateways(name, 1, upstreams)) for name in names]
            for [base], _ in started:
                await rig.until_serving(client, [base])
                await _send(client, base, [_chat(2) for _ in range(500)], 16)
            for label, (turns, count, kib, width, fields) in cases.items():
                used = [0.0] * len(names)
                for _, at in itertools.product(range(turns), range(len(names))):
                    ([base], processes), bodies = started[at], _chats(count, kib, fields)
                    before = rig.cpu_seconds(processes)
                    await _send(client, base, bodies, width)
                    used[at] += rig.cpu_seconds(processes) - before
                units = turns * count * (_TOKENS if fields else 1)
                found[label] = [1e6 * seconds / units for seconds in used]
            bases = [upstreams[0], *(base for [base], _ in started)]
            rounds = [
                [await _send(client, b, _chats(50, 2, {}), 1) for b in bases] for _ in range(20)
            ]
            direct, *through = map(statistics.median, zip(*rounds, strict=True))
            found["added latency, µs"] = [1e6 * (seconds - direct) for seconds in through]
            found["memory, MiB"] = [rig.resident_mib(processes) for _, processes in started]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["smg"], help="names, or other `warmgate`s")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    names = ["warmgate", *args.against]
    runs = [uvloop.run(_measure(names)) for _ in range(args.runs)]
    for label in runs[0]:
        each = [run[label] for run in runs]
        row: dict[str, object] = {"figure": label}
        for at, name in enumerate(names):
            row[name] = round(statistics.median(figures[at] for figures in each), 1)
            if at:
                ratios = sorted(round(figures[0] / figures[at], 2) for figures in each)
                row[f"ratios to {name}"] = ratios
        print(json.dumps(row, ensure_ascii=False))


if __name__ == "__main__":
    main()
