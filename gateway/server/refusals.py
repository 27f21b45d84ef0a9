"""What a client is told when its connection or its upload is past a limit."""

import logging
from http import HTTPStatus

import orjson

from ...routing.protocol.table import Limits
from ..dialects.chat import CHAT, Chat
from ..errors import Refusal, over_limit
from .headers import encode

log = logging.getLogger(__name__)


def too_slow(limits: Limits) -> Refusal:
    what = "The request took too long to arrive"
    return over_limit(408, what, "send_seconds", limits.send_seconds)


def too_many_uploads(limits: Limits) -> Refusal:
    what = "Too many bytes are being uploaded at once"
    return over_limit(429, what, "buffered_bytes", limits.buffered_bytes)


def internal_error(error: BaseException | None) -> Refusal:
    log.error("A request failed in the gateway", exc_info=error)
    return Refusal(500, "internal_error", "The gateway failed. Its log says why.")


def headers_too_large(limits: Limits) -> Refusal:
    return over_limit(431, "The URL and headers are too large", "header_bytes", limits.header_bytes)


def as_last_answer(refusal: Refusal, dialect: Chat = CHAT, id: str = "") -> bytes:
    """For a request that aiohttp cannot answer, or will not."""
    body = orjson.dumps(dialect.error_body(refusal.error, refusal.status, id))
    named = dict.fromkeys(dialect.id_headers if id else (), id.encode(errors="replace").decode())
    return (
        b"HTTP/1.1 %d %b\r\n%bContent-Type: application/json\r\nContent-Length: %d\r\n"
        b"Connection: close\r\n\r\n%b"
    ) % (
        refusal.status,
        HTTPStatus(refusal.status).phrase.encode(),
        encode(refusal.headers | named),
        len(body),
        body,
    )
