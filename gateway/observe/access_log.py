"""One JSON line per request, written by a thread so that a slow disk delays no request."""

import logging
import queue
from datetime import UTC, datetime
from logging.handlers import QueueListener
from typing import Any

import orjson

from ...routing.protocol.prices import UNITS
from ..dialects.chat import Tokens
from .record import Record

_BACKLOG = 20_000

log = logging.getLogger(__name__)


class AccessLog(QueueListener):
    path: str | None = None
    warnings: tuple[str, ...] = ()  # why lines are being dropped

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        super().__init__(self._lines)

    def open(self, path: str | None) -> None:
        if bool(path) != bool(self.path):
            self.start() if path else self.stop()
        self.path, self.warnings = path, self.warnings if path else ()

    def note(self, record: Record, client: str | None, now: float) -> None:
        tokens = record.tokens or Tokens(0, 0, 0)
        first_byte = round(record.first_byte - record.started, 6) if record.first_byte else None
        line = {
            "time": datetime.now(UTC),
            "request_id": record.id[:200].encode(errors="replace").decode(),
            "client": client,
            "route": record.path,
            "tenant": record.tenant_name or None,
            "key": record.key or None,
            "subject": record.subject[:200].encode(errors="replace").decode() or None,
            "model": record.model or None,
            "model_route": record.model_route or None,
            "fell_back_from": [model for model, _ in record.passed_over],
            "replica": record.replica or None,
            "prefilled_at": record.prefilled_at or None,
            "status": record.status or None,
            "outcome": record.outcome,
            "request_bytes": record.body_bytes,
            "prompt_tokens": tokens.prompt,
            "cached_tokens": tokens.cached,
            "completion_tokens": tokens.completion,
            "audio_seconds": record.audio_seconds if record.tokens else 0,
            "cost": None if record.cost is None else record.cost / UNITS,
            "tokens_estimated": record.is_estimate,
            "retries": record.retries,
            "queue_seconds": round(record.queued, 6),
            "first_token_seconds": first_byte,
            "seconds": round(now - record.started, 6),
        }
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        else:
            self._drop("it is written too slowly")

    def handle(self, record: Any) -> None:
        try:
            # Opened anew each time, so that it can be rotated.
            is_file = self.path != "-"
            with open(self.path or "" if is_file else 1, "ab", closefd=is_file) as file:
                file.write(record)
            self.warnings = ()
        except OSError as error:
            self._drop(f"{self.path}: {error.strerror}")

    def _drop(self, why: str) -> None:
        text = f"Lines of the access log are being dropped: {why}"
        if not self.warnings:
            log.warning(text)
        self.warnings = (text,)
