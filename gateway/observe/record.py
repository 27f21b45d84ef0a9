"""What is noted about one request. The log, the metrics, the trace and `why` all read this."""

from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, field

from ...routing.misses import Miss
from ...routing.outcome import End, Fallback
from ...routing.protocol.peer_messages import Stage
from ...routing.protocol.prices import UNITS
from ...routing.protocol.tenants import Priority
from ..dialects.chat import Tokens
from ..errors import Refusal

Line = dict[str, Any]

_LONGEST_TEXT = 200


class CallRecord(Struct, gc=False):
    """One lease at one replica. Times are of the monotonic clock."""

    replica: str
    stage: Stage
    queued: float  # The request's time in the queue so far.
    waited_for: str
    started: float
    first_byte: float = 0.0
    ended: float = 0.0
    end: End | None = None  # None if the request ended first.


class Record(Struct, kw_only=True, eq=False):
    id: str
    started: float
    ended: float = 0.0
    ended_utc: float = 0.0
    client: str | None = None
    trace_id: str = ""
    subject: str = ""  # Of its token.
    # The other names are ones that we chose or that an engine reported, never a client's own text.
    path: str = ""
    model: str = ""
    replica: str = ""
    prefilled_at: str = ""  # A replica that was asked only for the prefill.
    waited_for: str = ""
    tenant_name: str = ""  # It is empty without tenants, and without a valid key.
    key: str = ""  # Its name.
    priority: Priority = "normal"
    cost: int | None = None
    model_route: str = ""  # The route of the file that led to `model`.
    passed_over: tuple[tuple[str, Fallback], ...] = ()  # The models before it.
    outcome: str = "abandoned"
    status: int = 0
    error_code: str = ""
    body_bytes: int = 0
    retries: int = 0
    tokens: Tokens | None = None
    audio_seconds: int = 0
    is_estimate: bool = False
    is_streamed: bool = False
    queued: float = 0.0
    first_byte: float = 0.0
    calls: list[CallRecord] = field(default_factory=list)
    miss: Miss | None = None

    def utc(self, moment: float) -> float:
        return self.ended_utc - (self.ended - moment)

    @property
    def first_token_seconds(self) -> float:
        """An answer that is not streamed has its first token when it ends."""
        return (self.first_byte or self.ended) - self.started


def shortened(text: str) -> str:
    """Of a client's own, which may be long or no valid Unicode."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()


def as_line(record: Record) -> Line:
    """As the access log and /v1/requests have it."""
    tokens, miss = record.tokens or Tokens(0, 0, 0), record.miss
    return {
        "time": datetime.fromtimestamp(record.ended_utc, UTC),
        "started": datetime.fromtimestamp(record.utc(record.started), UTC),
        "request_id": shortened(record.id),
        "trace_id": record.trace_id or None,
        "client": record.client,
        "route": record.path,
        "tenant": record.tenant_name or None,
        "key": record.key or None,
        "subject": shortened(record.subject) or None,
        "priority": record.priority,
        "model": record.model or None,
        "model_route": record.model_route or None,
        "fell_back_from": [model for model, _ in record.passed_over],
        "replica": record.replica or None,
        "prefilled_at": record.prefilled_at or None,
        "status": record.status or None,
        "outcome": record.outcome,
        "error_code": record.error_code or None,
        "request_bytes": record.body_bytes,
        "prompt_tokens": tokens.prompt,
        "cached_tokens": tokens.cached,
        "completion_tokens": tokens.completion,
        "audio_seconds": record.audio_seconds if record.tokens else 0,
        "cost": None if record.cost is None else record.cost / UNITS,
        "tokens_estimated": record.is_estimate,
        "cache_miss": miss and {"reason": miss.reason, "message": miss.message},
        "cache_missed_tokens": miss.tokens if miss else 0,
        "retries": record.retries,
        "queue_seconds": round(record.queued, 6),
        "waited_for": record.waited_for or None,
        "first_token_seconds": _between(record.started, record.first_byte),
        "seconds": _between(record.started, record.ended),
        "calls": [
            {
                "replica": call.replica,
                "stage": call.stage.name.lower(),
                "start_seconds": _between(record.started, call.started),
                "first_token_seconds": _between(call.started, call.first_byte),
                "seconds": _between(call.started, call.ended or record.ended),
                "end": end_of(call),
            }
            for call in record.calls
        ],
    }


def end_of(call: CallRecord) -> str:
    return call.end.name.lower() if call.end else "given_up"


def _between(start: float, end: float) -> float | None:
    return round(end - start, 6) if end else None


FAILURES = ("overloaded", "broken", "unavailable", "engine_error", "gateway_error")
_OUTCOMES = {401: "unauthorized", 429: "overloaded", 502: "broken", 503: "unavailable"}
_TENANTS_OWN = ("rate_limit_exceeded", "insufficient_quota", "storage_exceeded")


def outcome_of_refusal(refusal: Refusal) -> str:
    if refusal.code in _TENANTS_OWN:
        return "limited"
    return _OUTCOMES.get(refusal.status, "gateway_error" if refusal.status >= 500 else "invalid")


def outcome_of_answer(status: int) -> str:
    return "ok" if status < 400 else "engine_refused" if status < 500 else "engine_error"
