"""Shows a client the response that it asked for, where the engine knew of no store or earlier one.

The end of a response that is to be stored is held back until it is. So a client that has seen it
complete can continue it at once, through any gateway.
"""

from ..dialects.chat import Chat, Json
from ..server.buffers import STORING, Hold
from ..store.conversations import MAX_BYTES
from ..store.documents import Members, as_object, encode, members, text_of
from ..upstream.connection import Head
from .events import replace_events, whole_events_end
from .meter import Meter

_LAST_EVENTS = ("response.completed", "response.incomplete")


class ResponseMeter(Meter):
    # Some servers send [DONE] after the last event, and it must not overtake that.
    marks = (*Meter.marks, b'"response"', b"[DONE]")

    def __init__(self, dialect: Chat, fields: Json, hold: Hold) -> None:
        """`fields` are set in each copy of the response. `hold` counts what is held back."""
        super().__init__(dialect)
        self.is_too_large = False
        self._fields, self._hold = {name: encode(one) for name, one in fields.items()}, hold
        self._response: Members | None = None
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._rest = b""  # of an event that was too long for the relay to wait for

    def begin(self, head: Head) -> None:
        super().begin(head)
        self.is_holding = head.status == 200 and head.is_json

    def feed(self, data: bytes, is_last: bool) -> bytes:
        data = super().feed(data, is_last)
        if self.is_holding:
            return self._keep(data)
        if not self._is_stream:
            return data
        data = self._rest + data
        end = len(data) if is_last else whole_events_end(data)
        data, self._rest = data[:end], data[end:]
        if len(self._rest) > MAX_BYTES:
            self.is_holding, data, self._rest = True, self._rest, b""
        elif b'"response"' in data:
            data = replace_events(data, self._stamp)
        return self._keep(data) if self.is_holding else data

    def held(self) -> tuple[Members | None, bytes]:
        """The whole response, if the engine has given one, and what the client still lacks."""
        data = b"".join([*self._held, self._rest])
        if self._is_stream:
            return self._response, data
        if not ((response := members(data)) and _is_response(response)):
            return None, data
        return (response := response | self._fields), as_object(response)

    def _stamp(self, payload: bytes) -> bytes:
        event = members(payload) if b'"response"' in payload else None
        if event is None or (response := members(event.get("response", b""))) is None:
            return payload
        response |= self._fields
        if text_of(event.get("type")) in _LAST_EVENTS and _is_response(response):
            self._response, self.is_holding = response, True
        # An event's data may have had several lines.
        return as_object(event | {"response": as_object(response)}).replace(b"\n", b" ")

    def _keep(self, data: bytes) -> bytes:
        self._held_bytes += len(data)
        self.is_too_large = self._held_bytes > MAX_BYTES
        if not self.is_too_large:
            self._held.append(data)
            self._hold.force(STORING, self._hold.size + len(data))
        return b""


def _is_response(document: Members) -> bool:
    return document.get("output", b"").startswith(b"[")
