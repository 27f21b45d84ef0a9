"""A plain OpenAI-compatible server, such as SGLang, llama.cpp or OpenAI's own."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ....routing.outcome import EngineError
from ....routing.protocol.peer_messages import Reading
from ...routes import Route

_READ_BYTES = 1024
_STATUS = re.compile(rb'"code": ?([45]\d\d)\b')
_CODES = re.compile(rb'"(?:code|type)": ?"(\w+)"')
_FULL_CODES = {b"rate_limit_exceeded", b"rate_limit_error", b"overloaded_error", b"slow_down"}
_TOO_LONG_CODES = {b"context_length_exceeded", b"exceed_context_size_error"}


class OpenAIServer:
    # Some servers give no code of their own. These are whole phrases, since a single word such as
    # "capacity" or "busy" also stands in CUDA's errors.
    full_phrases = (
        rb"queue is full|no (free )?slot|too many requests"
        rb"|(engine|server|service|model) is (currently |too )?(busy|overloaded)"
    )
    too_long_phrases = (
        rb"maximum context length|longer than the model's context length"
        rb"|exceeds the (maximum allowed length|available context size)"
    )
    # From the text of /metrics and the requests that gateways had there. None if it is of no use.
    read_metrics: Callable[[str, int], Reading] | None = None

    def read_error(self, status: int, body: bytes) -> EngineError:
        """A status of 200 means that the error came as an event, in a stream."""
        codes = set(_CODES.findall(text := body[:_READ_BYTES]))
        is_full = bool(codes & _FULL_CODES or re.search(self.full_phrases, text, re.I))
        is_long = bool(codes & _TOO_LONG_CODES or re.search(self.too_long_phrases, text, re.I))
        if status == 200:
            named = _STATUS.search(text)
            status = int(named[1]) if named else 503 if is_full else 400 if is_long else 500
        return EngineError(status, is_full and status in (429, 503), is_long)

    def with_priority(
        self, number: int, route: Route, fields: Mapping[str, Any]
    ) -> tuple[dict[str, object], bytes]:
        """The changes to a tenant's body, and the headers, that give it its priority.

        SGLang serves a higher number first, so a client's own must not reach it.
        """
        return {"priority": None} if "priority" in fields else {}, b""
