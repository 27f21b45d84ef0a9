"""Two real vLLM replicas behind two gateways.

    python -m bench.real_engines                            chats, by policy
    python -m bench.real_engines --peak-against WARMGATE    overload, beside another version
    python -m bench.real_engines --beside-batch             a `high` tenant beside a `low` one

Hit rates are the engines' own counts of cached tokens. It needs a vLLM that `serve` can find.
"""

import argparse
import asyncio
import json
import random
import secrets
import statistics
import sys
import time

import aiohttp
import psutil
import uvloop

from warmgate.cli.bench.client import Client
from warmgate.cli.bench.report import figures
from warmgate.cli.bench.trace import words
from warmgate.cli.bench.workloads import Chats

from . import rig
from .shares import gateways_for, run_teams
from .teams import Team, work

_CHATS = Chats(count=12, turns=4, system_tokens=200, turn_tokens=250, reply_tokens=4, concurrency=3)
_LONG_TOKENS = 1200
_BATCH = Team("batch", 64, 150, 24, priority="low", streamed=False, starts_at=8)
_CHAT = Team("chat", 1, 20, 8, priority="high", pause=0.5)
_seconds_for_long: list[float] = []  # the first sets the pace for all


async def _engines(
    session: aiohttp.ClientSession, serve: psutil.Process, control: int, token: str
) -> list[str]:
    async with asyncio.timeout(600):
        while serve.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(1)
            try:
                headers = {"Authorization": f"Bearer {token}"}
                async with session.get(f"{rig.url(control)}/status", headers=headers) as reply:
                    replicas = (await reply.json())["replicas"]
            except aiohttp.ClientError:
                continue
            if replicas and all(replica["state"] == "ready" for replica in replicas):
                return [replica["url"] for replica in replicas]
    raise RuntimeError("`warmgate serve` ended before its replicas were ready. See its output.")


async def _peak(client: Client, salt: int) -> None:
    """Short turns of warm chats, and cold long prompts that come faster than engines can do them.
    The pace is set by the time that one long prompt takes."""
    rng = random.Random(1)

    def user(tokens: int, *seed: object) -> dict[str, str]:
        return {"role": "user", "content": words(tokens, (salt, *seed))}

    histories = [[user(600, "chat", number)] for number in range(6)]
    for pair in range(3):
        await asyncio.gather(*(client.chat(history, 1) for history in histories[pair::3]))
    await asyncio.gather(*(client.chat([*history, user(20)], 1) for history in histories))
    _seconds_for_long.append((await client.chat([user(_LONG_TOKENS, "trial")], 1)).seconds)
    client.results.clear()
    sends = [[user(_LONG_TOKENS, "long", n)] for n in range(14)]
    sends += [[*histories[n % 6], user(20, "turn", n)] for n in range(42)]
    rng.shuffle(sends)
    start, gap = time.monotonic(), 4 * _seconds_for_long[0] / len(sends)
    async with asyncio.TaskGroup() as requests:
        for number, messages in enumerate(sends):
            await asyncio.sleep(start + number * gap - time.monotonic())
            requests.create_task(client.chat(messages, 4, ignore_eos=True))


async def _beside_batch(engines: list[str], token: str) -> None:
    """The interactive client is alone until the batch starts."""
    async with gateways_for([_CHAT, _BATCH], engines, WARMGATE_UPSTREAM_KEYS=token) as urls:
        answers = await run_teams(urls, [_CHAT, _BATCH], end := 55)
    chats = [one for one in answers if one.team == _CHAT.name]
    beside = [one.seconds for one in chats if one.at > _BATCH.starts_at + 1]
    found = {
        "failed": sum(not one.tokens for one in answers),
        "alone_seconds": statistics.median(o.seconds for o in chats if o.at < _BATCH.starts_at),
        "beside_seconds": [round(seconds, 2) for seconds in beside],
        "batch_tokens_per_second": work(answers, _BATCH.name, _BATCH.starts_at, end),
    }
    print(json.dumps(found), flush=True)


async def main(args: argparse.Namespace) -> None:
    [control], token = rig.free_ports(1), secrets.token_hex(16)
    serve = [sys.executable, "-m", "warmgate.cli", "serve", args.model, "--replicas", "2"]
    serve += ["--no-gateways", "--control-port", str(control)]
    serve += ["--", "--served-model-name", rig.MODEL, "--scheduling-policy", "priority"]
    other = args.peak_against
    routers = [] if args.beside_batch else ["round-robin", "warmgate"]
    async with rig.session() as session:
        with rig.running(serve, WARMGATE_CLUSTER_TOKEN=token) as process:
            engines = await _engines(session, process, control, token)
            for router in [other, "warmgate"] if other else routers:
                with rig.gateways(router, 2, engines, WARMGATE_UPSTREAM_KEYS=token) as (urls, _):
                    await rig.until_serving(session, urls)
                    client = Client(session, urls, rig.MODEL, seed=1)
                    await (_peak if other else _CHATS.hold)(client, random.getrandbits(32))
                print(json.dumps({"router": router, **figures(client.results)}), flush=True)
            if args.beside_batch:
                await _beside_batch(engines, token)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peak-against", metavar="WARMGATE", help="the path of its command")
    parser.add_argument("--beside-batch", action="store_true")
    uvloop.run(main(parser.parse_args()))
