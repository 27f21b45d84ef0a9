"""Anthropic's Messages API."""

import re
from types import MappingProxyType

import orjson

from ...routing.cache.key import Api
from .chat import Chat, Json

# Failures that pass by themselves.
_PASSING = ("overloaded", "model_unavailable", "not_ready")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Messages(Chat):
    api = Api.MESSAGES
    id_headers = ("x-request-id", "request-id")
    marks = (b"error", b"message_delta")
    last_event = re.compile(
        rb'(?:(?:^|[\r\n])event: ?|"type": ?")message_stop["\s]|' + Chat.last_event.pattern
    )
    finish_reason = re.compile(rb'"stop_reason": ?"')
    prompt_counts = (b"input_tokens", b"cache_read_input_tokens", b"cache_creation_input_tokens")
    cached_count = b"cache_read_input_tokens"
    reply_count = b"output_tokens"
    written_counts = (b"cache_creation_input_tokens", b"input_tokens")
    for_one_token = MappingProxyType({"max_tokens": 1})
    opening_events, closing_events = 2, 3

    def is_aborted(self, document: Json) -> bool:
        """An abort has no name here, so vLLM gives no reason at all."""
        if document.get("type") == "message_delta":
            return document["delta"]["stop_reason"] is None
        return document.get("type") == "message" and not document.get("stop_reason")

    def may_be_aborted(self, body: bytes) -> bool:
        return self.finish_reason.search(body) is None

    def error_body(self, error: Json, status: int, request_id: str) -> Json:
        """Anthropic's SDKs know only their own types, and read a cause's code from `details`."""
        other = "invalid_request_error" if status < 500 else "api_error"
        kind = "overloaded_error" if error["code"] in _PASSING else _TYPES.get(status, other)
        error = error | {"type": kind, "details": {"error_code": error["code"]}}
        id = request_id.encode(errors="replace").decode() or None
        return {"type": "error", "error": error, "request_id": id}

    def error_event(self, error: Json, status: int, tail: bytes) -> bytes:
        return b"event: error\ndata: %b\n\n" % orjson.dumps(self.error_body(error, status, ""))
