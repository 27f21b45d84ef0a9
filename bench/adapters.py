"""How often adapters are loaded: 100 of skewed popularity, on four replicas of four slots each.

python -m bench.adapters [REQUESTS]

Two real gateways and four simulated engines run on loopback, in this process. The engines count
their own loads, with the loader that runs in vLLM. It counts loads, and says nothing of time.
"""

import asyncio
import contextlib
import json
import random
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from warmgate.engine.config.file_watch import Poller
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.models.facts import ModelFacts
from warmgate.engine.decisions.vllm.adapters import adapter_environment
from warmgate.engine.sim.adapters import Adapters
from warmgate.engine.sim.batching import Hardware
from warmgate.engine.sim.engine import Engine
from warmgate.engine.sim.routes import Routes
from warmgate.gateway.app import Gateway
from warmgate.gateway.process import serving
from warmgate.gateway.tenants.keys import Keys
from warmgate.routing.protocol.table import LiveAdapters, ModelEntry, ReplicaEntry, Table

from .rig import CHAT, session, url

ADAPTERS, REPLICAS, SLOTS = 100, 4, 4
# The n-th adapter is asked for in proportion to n ** -skew, by so many clients at once.
CASES = [(1.0, 4), (1.2, 4), (1.2, 16), (1.5, 16)]


@contextlib.asynccontextmanager
async def engine(id: str, slots: int, copies: str = "") -> AsyncIterator[ReplicaEntry]:
    """Of the model `m`."""
    spec = ModelSpec("m", engine="sim", engine_args={"max_loras": slots}, _takes_adapters=True)
    settings = adapter_environment(spec, ModelFacts(), copies)["WARMGATE_ADAPTERS"]
    simulated = Engine(Hardware(step_seconds=0.002), 4096)
    Adapters(settings).add_to(app := Routes(simulated, "m", [], False).app())
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    running = asyncio.create_task(simulated.run())
    try:
        await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
        yield ReplicaEntry(id, url(listener.getsockname()[1]), model="m", adapter_slots=slots)
    finally:
        await runner.cleanup()
        running.cancel()


async def count_loads(policy: str, asked: Sequence[int], clients: int) -> dict[str, float]:
    async def no_controller(*_: object) -> None:
        pass

    async with contextlib.AsyncExitStack() as stack:
        enter, token = stack.enter_async_context, {"WARMGATE_CLUSTER_TOKEN": secrets.token_hex(16)}
        replicas = tuple([await enter(engine(f"m-{n}", SLOTS)) for n in range(REPLICAS)])
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        urls = tuple(url(listener.getsockname()[1]) for listener in listeners)
        live = LiveAdapters({f"a{n}": f"org/a{n}" for n in range(ADAPTERS)})
        table = Table(
            models=(ModelEntry("m", "", policy, live=live),), replicas=replicas, peers=urls
        )
        gateways: list[Gateway] = []
        for listener in listeners:
            started = serving(listener, Keys(token, Poller), lambda _: None, no_controller, Path())
            gateways.append((await enter(started))[0])
            gateways[-1].apply(table)
        while any(
            one.router.is_cut_off or len(one.catalog.models["m"].serving) < REPLICAS
            for one in gateways
        ):
            await asyncio.sleep(0.05)
        client, left = await enter(session()), enumerate(asked)
        served = await asyncio.gather(*(_ask(client, urls, left) for _ in range(clients)))
        loads = 0
        for replica in replicas:
            async with client.get(f"{replica.url}/warmgate/adapters") as reply:
                loads += (await reply.json())["loads"]
        ids = [id for own in served for id in own]
        busiest = max(ids.count(replica.id) for replica in replicas) / len(ids)
        return {"loads": loads, "busiest_replica": round(busiest, 2)}


async def _ask(
    client: aiohttp.ClientSession, urls: Sequence[str], left: "enumerate[int]"
) -> list[str]:
    """Returns the replicas that answered. No two prompts share a prefix."""
    replicas = []
    for number, adapter in left:
        messages = [{"role": "user", "content": f"{number}. " * 50}]
        body = {"model": f"a{adapter}", "messages": messages, "max_tokens": 8 + number % 17}
        async with client.post(urls[number % len(urls)] + CHAT, json=body) as reply:
            assert reply.status == 200, await reply.text()
            await reply.read()
            replicas.append(reply.headers["x-warmgate-replica"])
    return replicas


async def main(requests: int) -> None:
    for skew, clients in CASES:
        weights = [rank**-skew for rank in range(1, ADAPTERS + 1)]
        asked = random.Random(0).choices(range(ADAPTERS), weights, k=requests)
        ours, other = await asyncio.gather(
            *(count_loads(policy, asked, clients) for policy in ("prefix", "round-robin"))
        )
        found = {
            "prefix": ours,
            "round-robin": other,
            "ratio": round(ours["loads"] / other["loads"], 2),
        }
        print(json.dumps({"skew": skew, "clients": clients, **found}), flush=True)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]) if sys.argv[1:] else 2000))
