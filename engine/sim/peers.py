"""The simulated engine's cache port. A peer asks how many blocks of a prompt are here."""

import asyncio
import contextlib
import json
from collections.abc import Sequence

from .host_tier import HostTier
from .text import Json

_LOOKUP_SECONDS = 8.0  # As in vLLM, which then computes the prompt itself.


async def listen(tier: HostTier, host: str, port: int) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            writer.write(b"%d" % tier.holds(json.loads(await reader.read())))

    return await asyncio.start_server(answer, host, port)


async def look_up(source: Json, blocks: Sequence[int]) -> int:
    with contextlib.suppress(OSError, ValueError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            address = source["remote_host"], source["remote_port"]
            reader, writer = await asyncio.open_connection(*address)
            with contextlib.closing(writer):
                writer.write(json.dumps(blocks).encode())
                writer.write_eof()
                return int(await reader.read())
    return 0
