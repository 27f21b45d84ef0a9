"""The store in Valkey or Redis."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from redis import ReadOnlyError, RedisError, ResponseError
from redis.asyncio import Connection, ConnectionPool, Redis, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ...routing.protocol.store_address import StoreAddress
from . import redis_scripts as scripts
from .backend import Gate, Space, StoreError, Turn, other_format
from .usage import Usage, from_stored, stored_counts, summed

_CONNECTIONS = 8


class Valkey:
    def __init__(self, address: StoreAddress) -> None:
        self.name = repr(address)
        self._password = address.password
        tls: dict[str, Any] = {"ssl_check_hostname": True, **address.tls_files}
        self._gate = Gate(_CONNECTIONS)
        self._pool = ConnectionPool(
            connection_class=SSLConnection if address.uses_tls else Connection,
            host=address.host,
            port=address.port,
            db=address.database,
            username=address.user or None,
            password=address.password or None,
            protocol=2,
            retry=Retry(NoBackoff(), 1),  # for a connection from before the server restarted
            **tls if address.uses_tls else {},
        )
        self._client = Redis.from_pool(self._pool)

    async def write_usage(self, day: str, writer: str, totals: Sequence[Usage]) -> int:
        encode = msgspec.json.encode
        rows = {encode(one.names).decode(): stored_counts(one) for one in totals}
        return int(await self._run(scripts.WRITE_USAGE, day, writer, encode(rows)))

    async def read_usage(self, day: str) -> list[Usage]:
        try:
            flat = msgspec.json.decode(await self._run(scripts.READ_USAGE, day))
            return summed(map(from_stored, flat[::2], flat[1::2]), lambda one: one.names)
        except (ValueError, TypeError):
            raise StoreError(f"the usage of {day} was not written by warmgate") from None

    async def days(self) -> list[str]:
        return [day.decode() for day in await self._run(scripts.DAYS)]

    async def space(self, tenant: str) -> Space:
        return Space(*await self._run(scripts.SPACE, tenant))

    async def write_response(
        self, tenant: str, turn: Turn, response: bytes, earlier: Sequence[str], seconds: float
    ) -> None:
        ids = msgspec.json.encode([turn.id, *earlier])
        await self._run(
            scripts.WRITE_RESPONSE, tenant, *turn, response, math.ceil(seconds * 1000), ids
        )

    async def read_response(self, tenant: str, id: str) -> bytes | None:
        response: bytes | None = await self._run(scripts.READ_RESPONSE, tenant, id)
        return response

    async def read_turns(self, tenant: str, id: str, most: int) -> list[Turn]:
        listed, items = await self._run(scripts.READ_TURNS, tenant, id, most)
        turns, end = [], 0
        for one, previous, size in msgspec.json.decode(listed):
            turns.append(Turn(one, previous, items[end : (end := end + size)]))
        return turns

    async def delete_response(self, tenant: str, id: str) -> bool:
        return bool(await self._run(scripts.DELETE_RESPONSE, tenant, id))

    async def remove_expired(self) -> bool:
        return False  # The server does it.

    async def aclose(self) -> None:
        with contextlib.suppress(RedisError, OSError):
            await self._client.aclose()

    async def _run(self, script: str, *arguments: str | bytes | int) -> Any:
        try:
            async with self._gate.enter():
                try:
                    return await self._client.register_script(script)(args=arguments)
                except ReadOnlyError:
                    # After a failover, the old primary keeps its clients. The address leads on.
                    await self._pool.disconnect(inuse_connections=False)
                    return await self._client.register_script(script)(args=arguments)
        except (RedisError, OSError) as error:
            text = str(error).rstrip(".")
            if isinstance(error, ResponseError) and text.startswith(scripts.OTHER_FORMAT):
                raise other_format(text.removeprefix(scripts.OTHER_FORMAT)) from None
            # A server that does not know a command quotes it.
            text = text.replace(self._password, "...") if self._password else text
            raise StoreError(text) from None
