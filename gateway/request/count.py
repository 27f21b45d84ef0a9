"""What a request has used: by the engine's own count, or else by an estimate."""

import re
import time

from msgspec.structs import astuple

from ...routing.balance.replica import Lease
from ..dialects.chat import USAGE_BYTES, Tokens
from ..stream.estimate import tokens_in_stream
from .state import Request

_BYTES_PER_TOKEN = 4.0
_SECONDS = re.compile(rb'"usage": ?\{"type": ?"duration", ?"seconds": ?(\d{1,9})')


def is_true(value: object) -> bool:
    """As vLLM's server reads a switch."""
    return str(value).lower() in ("true", "1", "1.0", "yes", "on", "t", "y")


def count(request: Request) -> tuple[Tokens | None, bool]:
    """With whether they are an estimate. None if no engine has worked on an answer.

    Only what has reached the client's writer counts, so attempts that failed add nothing.
    """
    meter, writer, ticket, route = request.meter, request.writer, request.ticket, request.route
    if not (meter and ticket and route.computes):
        return None, False
    told, is_whole = meter.tokens, request.outcome == "ok"
    if route.upload and is_whole and (seconds := _SECONDS.search(writer.tail[-USAGE_BYTES:])):
        request.audio_seconds = int(seconds[1])
        return told or Tokens(0, 0, 0), False
    if told and (is_whole or not writer.is_stream or route.dialect.last_event.search(writer.tail)):
        return told, False
    has_begun = request.first_byte and writer.status < 400
    if not (told or is_whole or has_begun or (request.outcome == "abandoned" and request.lease)):
        return None, False
    prompt, cached, completion = astuple(told) if told else (0, 0, 0)
    if not (prompt or route.upload):
        serving = ticket.model.serving
        per_token = serving[0].scale.bytes_per_token if serving else _BYTES_PER_TOKEN
        prompt = max(1, round((ticket.prompt.size or request.body_bytes) / per_token))
    if has_begun and writer.is_stream and completion <= 1:  # a first event may say 0 or 1
        dialect = route.dialect
        textless = dialect.opening_events + is_whole * dialect.closing_events
        completion = tokens_in_stream(writer, max(1, writer.writes + meter.extra_events - textless))
    elif (lease := request.lease) and not (ticket.streamed or route.upload or completion):
        completion = _written_so_far(lease, request.max_tokens) * route.dialect.generates
    return Tokens(prompt, cached, completion), True


def _written_so_far(lease: Lease, max_tokens: int) -> int:
    """Of an answer that is not streamed, by the pace of its model's earlier ones."""
    tokens = round(lease.decode_seconds(time.monotonic()) * lease.replica.scale.tokens_per_second)
    return min(tokens, max_tokens or tokens)
