"""GET and DELETE of /v1/responses/ID, and its input items. Another tenant's is simply not found."""

import asyncio
import hashlib
from collections.abc import Mapping

from aiohttp import web
from msgspec import Raw

from .errors import (
    Refusal,
    check_method,
    no_background,
    no_stored_responses,
    not_supported,
    store_away,
)
from .store import conversations
from .store.backend import StoreError
from .store.conversations import Conversation
from .store.documents import Members, as_list, as_object, elements, encode, members, text_of
from .store.store import Store

PREFIX = "/v1/responses/"
_USUAL_PAGE, _LONGEST_PAGE = 20, 100
_ITEMS_AT_ONCE = 1000
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


async def answer(store: Store, http: web.BaseRequest, path: str, tenant: str) -> web.Response:
    id, _, part = path.removeprefix(PREFIX).partition("/")
    if part == "cancel" or http.query.get("stream") == "true":
        raise no_background()
    if not store.responses:
        raise no_stored_responses()
    if id in ("compact", "input_tokens") or part not in ("", "input_items"):
        raise not_supported("This route is", "A response can be read, listed and deleted.")
    check_method(http, "GET", "HEAD", *[] if part else ["DELETE"])
    try:
        if part:
            found = await conversations.read_conversation(store.backend, tenant, id)
            body = found and _page(await _input_items(found), http.query)
        elif http.method == "DELETE":
            was_there = await conversations.delete_response(store.backend, tenant, id)
            body = encode({"id": id, "object": "response", "deleted": True}) * was_there
        else:
            body = await conversations.read_response(store.backend, tenant, id)
    except StoreError:
        raise store_away() from None
    if not body:
        message = "The response was not found: it was not stored, has expired or has been deleted."
        raise Refusal(404, "response_not_found", message)
    return web.Response(body=body, content_type="application/json")


async def _input_items(conversation: Conversation) -> dict[str, Raw]:
    """All that the last response was given, by id."""
    found: dict[str, Raw] = {}
    for response, turn in zip(conversation.ids, conversation.turns, strict=True):
        items = elements(turn.input)
        if response != conversation.ids[-1]:
            items += elements(turn.output)
        objects = ((raw, item) for raw in items if (item := members(raw)) is not None)
        for place, (raw, item) in enumerate(objects):
            # A page is asked for by an id, so each item needs one that is its own and stays.
            if (id := text_of(item.get("id"))) is None or id in found:
                digest = hashlib.sha256(f"{response}:{place}".encode()).hexdigest()[:48]
                id = f"{_ID_PREFIXES.get(_kind_of(item), 'item')}_{digest}"
            found[id] = raw
            if len(found) % _ITEMS_AT_ONCE == 0:
                await asyncio.sleep(0)
    return found


def _kind_of(item: Members) -> str:
    return text_of(item.get("type")) or "message"


def _in_full(id: str, raw: Raw) -> bytes:
    """In the form that OpenAI's SDK expects."""
    item = members(raw) or {}
    kind, status = _kind_of(item), text_of(item.get("status")) or "completed"
    if kind == "message" and (text := item.get("content", b"")).startswith(b'"'):
        is_answer = text_of(item.get("role")) == "assistant"
        part = b'"output_text","annotations":[]' if is_answer else b'"input_text"'
        item["content"] = b'[{"type":%b,"text":%b}]' % (part, text)
    return as_object(item | {"type": encode(kind), "id": encode(id), "status": encode(status)})


def _page(items: Mapping[str, Raw], query: Mapping[str, str]) -> bytes:
    order, limit = query.get("order", "desc"), query.get("limit", str(_USUAL_PAGE))
    if order not in ("asc", "desc"):
        raise Refusal(400, "invalid_value", "`order` must be asc or desc.", param="order")
    if not (limit.isdecimal() and len(limit) < 4 and 1 <= int(limit) <= _LONGEST_PAGE):
        message = f"`limit` must be from 1 to {_LONGEST_PAGE}."
        raise Refusal(400, "invalid_value", message, param="limit")
    ids, start = list(items)[:: -1 if order == "desc" else 1], 0
    if after := query.get("after"):
        if after not in ids:
            message = "`after` must be the id of one of this response's input items."
            raise Refusal(400, "invalid_value", message, param="after")
        start = ids.index(after) + 1
    end = start + int(limit)
    first, last = (ids[start], ids[:end][-1]) if start < len(ids) else (None, None)
    rest = {"object": "list", "first_id": first, "last_id": last, "has_more": end < len(ids)}
    data = as_list(_in_full(id, items[id]) for id in ids[start:end])
    return as_object({"data": data} | {name: encode(one) for name, one in rest.items()})
