"""A field that the gateway adds to the engine's answer, whether that is streamed or not."""

from collections.abc import Callable

from msgspec import Struct

from ..dialects.chat import Tokens
from ..store.documents import as_object, encode, members, text_of
from .events import replace_events


class Addition(Struct, frozen=True):
    name: str
    value: Callable[[Tokens | None], object]  # It gets the usage as far as it is known.
    event_types: tuple[str, ...]
    holder: str  # The member of those events that is the answer.

    def to_body(self, body: bytes, tokens: Tokens | None) -> bytes:
        answer = members(body)
        return as_object(answer | {self.name: encode(self.value(tokens))}) if answer else body

    def to_events(self, events: bytes, tokens: Tokens | None) -> bytes:
        def to_event(payload: bytes) -> bytes:
            event = members(payload) or {}
            if text_of(event.get("type")) not in self.event_types or self.holder not in event:
                return payload
            event[self.holder] = self.to_body(event[self.holder], tokens)
            return as_object(event).replace(b"\n", b" ")  # Its data may have had several lines.

        may_have_one = any(kind.encode() in events for kind in self.event_types)
        return replace_events(events, to_event) if may_have_one else events
