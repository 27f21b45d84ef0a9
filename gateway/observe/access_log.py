"""One JSON line per request, written by a thread so that a slow disk delays no request."""

import logging
import queue
from logging.handlers import QueueListener
from typing import Any

import orjson

from .record import Record, as_line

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

    def note(self, record: Record) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(orjson.dumps(as_line(record), option=orjson.OPT_APPEND_NEWLINE))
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
