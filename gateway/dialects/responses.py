"""OpenAI's Responses API."""

import re
from types import MappingProxyType

import orjson

from ...routing.cache.key import Api
from ...routing.outcome import End
from .chat import Chat, Json

_OUTPUT = re.compile(rb"response\.(?:output_|content_part|reasoning|completed|incomplete)")
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,12})')


class Responses(Chat):
    api = Api.RESPONSES
    marks = (b"error", b"response.failed", b'"cancelled"')
    last_event = finish_reason = re.compile(
        rb'(?:(?:^|[\r\n])event: ?|"type": ?")response\.(?:completed|incomplete)["\s]|'
        + Chat.last_event.pattern
    )
    prompt_counts = (b"input_tokens",)
    reply_count = b"output_tokens"
    written_counts = (b"cache_write_tokens",)
    for_one_token = MappingProxyType({"max_output_tokens": 1, "store": False})
    opening_events, closing_events = 4, 4

    def trouble(self, name: bytes, event: Json) -> End | None:
        has_failed = name == b"response.failed" or event.get("type") == "response.failed"
        return End.ERROR if has_failed else super().trouble(name, event)

    def is_aborted(self, document: Json) -> bool:
        return bool(document.get("response", document).get("status") == "cancelled")

    def has_output(self, events: bytes) -> bool:
        """`response.created` and `response.in_progress` come before the prefill."""
        return _OUTPUT.search(events) is not None

    def error_event(self, error: Json, status: int, tail: bytes) -> bytes:
        number = int([b"-1", *_SEQUENCE_NUMBER.findall(tail)][-1]) + 1
        event = {"error": error, **error, "sequence_number": number, "type": "error"}
        return b"event: error\ndata: %b\n\n" % orjson.dumps(event)
