"""Completes the record of each request that has ended, and gives it to all who read it.

That is done for many requests at once, since Python runs the same code far faster in a row.
"""

import asyncio
import time

from ..observe.access_log import AccessLog
from ..observe.metrics import Metrics
from ..observe.recent import Recent
from ..server.headers import trace_id
from .misses import explain_miss
from .state import Request

_DELAY_SECONDS = 0.05
_MOST_REQUESTS = 64
_MOST_BYTES = 2**16  # A request holds the end of its answer, so a large one does not wait.


class Recorder:
    def __init__(self, metrics: Metrics, access_log: AccessLog, recent: Recent) -> None:
        self._metrics, self._access_log, self._recent = metrics, access_log, recent
        self._ended: list[Request] = []

    def add(self, request: Request) -> None:
        request.ended = time.monotonic()
        self._ended.append(request)
        if len(self._ended) >= _MOST_REQUESTS or request.writer.tail_bytes > _MOST_BYTES:
            self.flush()
        elif len(self._ended) == 1:
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self.flush)

    def flush(self) -> None:
        """Call this before the records or the metrics are read."""
        ended, self._ended = self._ended, []
        utc = time.time() - time.monotonic()
        for request in ended:
            request.ended_utc, request.client = request.ended + utc, request.http.remote
            request.is_streamed = request.writer.is_stream and request.first_byte > 0
            request.miss = explain_miss(request)
            if request.outcome in ("engine_refused", "engine_error"):
                request.error_code = request.outcome  # An engine's own code may be a client's text.
            request.trace_id = request.trace.id if request.trace else trace_id(request.http)
            self._metrics.note(request)
            self._recent.note(request)
            if self._access_log.path:
                self._access_log.note(request)
            if request.trace:
                request.trace.end(request)
