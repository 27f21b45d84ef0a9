"""Stored responses. Each holds only its own turn and names the one before, so a conversation takes
room in proportion to its length. Items stay JSON text, as the client and the engine wrote them."""

import asyncio
import re
import sys

import msgspec
from msgspec import Struct

from .backend import Backend, StoreError, Turn
from .documents import Members, as_object, text_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BYTES = 16 * 2**20  # of a conversation's items, and of one response
MAX_TURNS = 10_000
_TURNS_AT_ONCE = 1000
_ID = re.compile(r"[\w-]{1,128}", re.ASCII)


class Items(Struct):
    """Two JSON lists. A later release may add fields, which this one passes over."""

    input: bytes
    output: bytes


class Conversation(Struct):
    ids: list[str]  # of its responses, the oldest first
    turns: list[Items]
    missing: str  # the response before those, if there was one. It has been deleted


async def read_conversation(store: Backend, tenant: str, id: str) -> Conversation | None:
    """Up to and with that response."""
    turns = await store.read_turns(tenant, id, MAX_TURNS) if _ID.fullmatch(id) else []
    if not turns:
        return None
    turns.reverse()
    items: list[Items] = []
    for turn in turns:
        try:
            items.append(msgspec.msgpack.decode(_unpack(turn.items), type=Items))
        except msgspec.DecodeError:
            raise StoreError("a stored response is damaged") from None
        if len(items) % _TURNS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return Conversation([turn.id for turn in turns], items, turns[0].previous)


async def read_response(store: Backend, tenant: str, id: str) -> bytes | None:
    packed = await store.read_response(tenant, id) if _ID.fullmatch(id) else None
    return packed and _unpack(packed)


async def delete_response(store: Backend, tenant: str, id: str) -> bool:
    return bool(_ID.fullmatch(id)) and await store.delete_response(tenant, id)


async def pack(previous: str, input: bytes, response: Members) -> tuple[Turn, bytes]:
    """Its turn, and the response itself, as a store holds them."""
    items = msgspec.msgpack.encode(Items(input, response["output"]))
    packed = await asyncio.to_thread(list, map(zstd.compress, (items, as_object(response))))
    return Turn(text_of(response["id"]) or "", previous, packed[0]), packed[1]


def _unpack(packed: bytes) -> bytes:
    try:
        return zstd.decompress(packed)
    except zstd.ZstdError:
        raise StoreError("a stored response is damaged") from None
