"""A Responses request's part in the store: what came before it, and keeping what it adds."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from .. import skim
from ..errors import Refusal, no_stored_responses, over_limit, store_away
from ..server.buffers import ARRIVING, STORING, Buffers, Hold
from ..server.refusals import too_many_uploads
from ..store import conversations
from ..store.backend import StoreError, Turn
from ..store.conversations import MAX_BYTES, MAX_TURNS
from ..store.documents import as_list, elements, encode, joined, members, text_of
from ..store.store import Store
from ..stream.response_meter import ResponseMeter
from .count import is_true
from .state import Draft, Request

_PREVIOUS = "previous_response_id"
# An answer has cost the engine far more than a store that restarts costs its client.
_PATIENCE_SECONDS, _RETRY_SECONDS = 3.0, 0.25
_SMALL_BYTES = 2**16
_MOST_PARSED_VALUES = 2**16  # in the event loop
# vLLM writes these items for the tools that it runs itself, and refuses them as input.
_ENGINES_TOOLS = ("mcp_call", "mcp_list_tools", "web_search_call", "code_interpreter_call")
_MAY_HOLD_THOSE = re.compile("|".join(f'"{kind}"' for kind in _ENGINES_TOOLS).encode())
_INSTEAD = "Send the conversation in `input`, shortened, or with `store: false`."


class _Body(Struct):
    input: Raw = Raw(b"null")


class StoredResponses:
    def __init__(self, store: Store, buffers: Buffers) -> None:
        self._store, self._buffers = store, buffers
        self._large_write = asyncio.Lock()

    def draft(self, request: Request, fields: Mapping[str, Any]) -> Draft | None:
        """None for a request that needs no store."""
        settings, previous = self._store.responses, fields.get(_PREVIOUS) or None
        is_stored = fields.get("store") is None or is_true(fields["store"])
        if previous and not settings:
            raise no_stored_responses(_PREVIOUS)
        if is_true(fields.get("store")) and not settings:
            raise no_stored_responses("store")
        if not (settings and (previous or is_stored)):
            return None
        if not isinstance(previous, str | None):
            raise Refusal(400, "invalid_type", f"`{_PREVIOUS}` must be a string.", param=_PREVIOUS)
        input, limit = _input_of(request.body), request.settings.limits.buffered_bytes
        hold = Hold(self._buffers, limit, lambda _: False)
        if not hold.take(STORING, len(input)):
            what = "Responses that are yet to be stored fill the gateway's buffer"
            raise over_limit(429, what, "buffered_bytes", limit)
        # Our own id: a client can choose vLLM's, and so could overwrite an earlier turn.
        id = f"resp_{secrets.token_hex(24)}"
        own = {"id": id, _PREVIOUS: previous, "store": is_stored}
        meter = ResponseMeter(request.route.dialect, own, hold)
        return Draft(id, previous, input, settings.keep_days * 86400 * is_stored, meter, hold)

    async def recall(self, request: Request, draft: Draft) -> tuple[list[str], bytes]:
        """The earlier responses' ids, and the whole conversation's items if there are any."""
        try:
            if draft.seconds:
                await self._check_space(request, len(draft.input))  # No engine works for nothing.
            before = await self._conversation(request, draft.previous) if draft.previous else None
        except StoreError:
            raise store_away() from None
        turns, limits = before.turns if before else [], request.settings.limits
        earlier = [items for turn in turns for items in (turn.input, _as_input(turn.output))]
        size = sum(map(len, earlier))
        if draft.seconds and (size + len(draft.input) > MAX_BYTES or len(turns) >= MAX_TURNS):
            most = f"{MAX_BYTES >> 20} MiB and {MAX_TURNS:,} responses"
            raise _too_large(f"A stored conversation is limited to {most}. {_INSTEAD}")
        if not before:
            return [], b""
        if (size := size + request.body_bytes) > limits.body_bytes:
            what = "The body, with the earlier responses, is too large"
            raise over_limit(413, what, "body_bytes", limits.body_bytes)
        if not request.hold.take(ARRIVING, size):
            raise too_many_uploads(limits)
        return before.ids, joined([*earlier, draft.input])

    async def keep(self, request: Request, draft: Draft) -> bytes:
        """Returns the end of the answer, which the client may now have."""
        if draft.meter.is_too_large:
            raise _too_large(f"A stored response is limited to {MAX_BYTES >> 20} MiB. {_INSTEAD}")
        response, ending = draft.meter.held()
        if not (response and draft.seconds):
            return ending
        turn, packed = await conversations.pack("".join(draft.earlier[-1:]), draft.input, response)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                await self._write(request, draft, turn, packed)
                return ending
            except StoreError:
                if time.monotonic() > deadline:
                    raise store_away() from None
                await asyncio.sleep(_RETRY_SECONDS)

    async def _write(self, request: Request, draft: Draft, turn: Turn, response: bytes) -> None:
        what = request.tenant.name, turn, response, draft.earlier, draft.seconds
        if (size := len(turn.items) + len(response)) <= _SMALL_BYTES:
            return await self._store.backend.write_response(*what)
        async with self._large_write:  # All of a burst have seen the same free space before.
            await self._check_space(request, size)
            await self._store.backend.write_response(*what)

    async def _check_space(self, request: Request, size: int) -> None:
        space = await self._store.backend.space(request.tenant.name)
        if request.tenant_name and not space.allows(size):
            message = (
                f"Your stored responses take {space.own / 2**20:,.0f} MiB, and the rest of the "
                "store is kept for other tenants. Delete some, or send `store: false`."
            )
            raise Refusal(429, "storage_exceeded", message, headers={"x-should-retry": "false"})

    async def _conversation(self, request: Request, id: str) -> conversations.Conversation:
        found = await conversations.read_conversation(self._store.backend, request.tenant.name, id)
        if found and not found.missing:
            return found
        if found:
            problem = f"The earlier response {found.missing} of this conversation has been deleted."
        else:
            problem = "The previous response was not found: it was not stored, or is gone."
        message = f"{problem} Send the whole conversation in `input`."
        raise Refusal(400, "previous_response_not_found", message, param=_PREVIOUS)


def _as_input(output: bytes) -> bytes:
    if not _MAY_HOLD_THOSE.search(output):
        return output
    kinds = ((item, text_of((members(item) or {}).get("type"))) for item in elements(output))
    return as_list(item for item, kind in kinds if kind not in _ENGINES_TOOLS)


def _too_large(message: str) -> Refusal:
    return Refusal(413, "conversation_too_large", message, param="input")


def _input_of(pieces: list[bytes]) -> bytes:
    """As a JSON list. The body is known to be a valid object."""
    body = skim.as_utf8(b"".join(pieces))
    try:
        input = bytes(msgspec.json.decode(body, type=_Body).input)
    except (msgspec.DecodeError, UnicodeError):
        # vLLM also takes NaN and lone surrogates, which only the slow parser does.
        if skim.most_values(body) > _MOST_PARSED_VALUES:
            message = "So large a body can be stored only without NaN and lone surrogates."
            raise Refusal(400, "invalid_json", message) from None
        input = encode(json.loads(body).get("input"))
    if input.startswith(b'"'):
        return b'[{"role":"user","content":%b}]' % input
    if input == b"null":
        return b"[]"
    if not input.startswith(b"["):
        raise Refusal(400, "invalid_type", "`input` must be a string or a list.", param="input")
    return input
