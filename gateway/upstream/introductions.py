"""Has the replicas of a shared cache connect to each other, before a request needs that.

vLLM opens a connection to a peer at the first pull, and computes that request itself meanwhile.
"""

import asyncio
import contextlib

import orjson

from .endpoint import Endpoint
from .kinds import VLLM

_PAUSE_SECONDS, _TIMEOUT_SECONDS = 1.0, 30.0
_GREETINGS: dict[str, dict[str, object]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/completions": {"prompt": "Hello"},
}


async def keep_introducing(endpoint: Endpoint) -> None:
    """A connection serves both ways, so each replica is introduced to those that sort before it."""
    replica, met = endpoint.replica, set[tuple[object, ...]]()
    while True:
        peers = replica.shared.sources if replica.shared else []
        wanted = {
            (one.url, one.era, replica.era): one.cache_address
            for one in peers
            if one.url < replica.url and replica in peers
        }
        met &= wanted.keys()
        for pair in wanted.keys() - met:
            with contextlib.suppress(OSError):
                await _introduce(endpoint, wanted[pair])
                met.add(pair)
        await asyncio.sleep(_PAUSE_SECONDS)


async def _introduce(endpoint: Endpoint, address: tuple[str, int]) -> None:
    for path, fields in _GREETINGS.items():
        body = {"model": endpoint.base, "max_tokens": 1, **fields, **VLLM.pulling_from(address)}
        status, _ = await endpoint.ask(path, _TIMEOUT_SECONDS, orjson.dumps(body))
        if status not in (400, 404):
            return
