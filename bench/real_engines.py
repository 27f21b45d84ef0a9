"""Multi-turn chats on two real vLLM replicas, through two gateways, by policy.

    python -m bench.real_engines [MODEL]

Hit rates are the engines' own counts of cached tokens. It needs a vLLM that `serve` can find.
"""

import asyncio
import json
import random
import secrets
import sys

import aiohttp
import uvloop

from warmgate.cli.bench.client import Client
from warmgate.cli.bench.report import figures
from warmgate.cli.bench.workloads import Chats

from . import rig

_CHATS = Chats(count=12, turns=4, system_tokens=200, turn_tokens=250, reply_tokens=4, concurrency=3)


async def _engines(session: aiohttp.ClientSession, control: int, token: str) -> list[str]:
    async with asyncio.timeout(600):
        while True:
            await asyncio.sleep(1)
            try:
                headers = {"Authorization": f"Bearer {token}"}
                async with session.get(f"{rig.url(control)}/status", headers=headers) as reply:
                    replicas = (await reply.json())["replicas"]
            except aiohttp.ClientError:
                continue
            if replicas and all(replica["state"] == "ready" for replica in replicas):
                return [replica["url"] for replica in replicas]


async def main(source: str) -> None:
    [control], token = rig.free_ports(1), secrets.token_hex(16)
    serve = [sys.executable, "-m", "warmgate.cli", "serve", source, "--replicas", "2"]
    serve += [
        "--no-gateways",
        "--control-port",
        str(control),
        "--",
        "--served-model-name",
        rig.MODEL,
    ]
    async with rig.session() as session:
        with rig.running(serve, WARMGATE_CLUSTER_TOKEN=token):
            engines = await _engines(session, control, token)
            for router in ("round-robin", "warmgate"):
                with rig.gateways(router, 2, engines, WARMGATE_UPSTREAM_KEYS=token) as (urls, _):
                    await rig.until_serving(session, urls)
                    client = Client(session, urls, rig.MODEL, seed=1)
                    await _CHATS.hold(client, random.getrandbits(32))
                print(json.dumps({"router": router, **figures(client.results)}), flush=True)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"))
