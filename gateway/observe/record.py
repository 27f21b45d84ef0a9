"""What is noted about one request, for the metrics and the access log."""

from msgspec import Struct

from ...routing.outcome import Fallback
from ..dialects.chat import Tokens
from ..errors import Refusal


class Record(Struct, kw_only=True, eq=False):
    id: str
    started: float
    # Only names that we chose or that an engine reported: never a client's own text.
    path: str = ""
    model: str = ""
    replica: str = ""
    prefilled_at: str = ""  # A replica that was asked only for the prefill.
    waited_for: str = ""
    tenant_name: str = ""  # empty without tenants, and without a valid key
    key: str = ""  # Its name.
    subject: str = ""  # Of its token.
    cost: int | None = None
    model_route: str = ""  # the route of the file that led to `model`
    passed_over: tuple[tuple[str, Fallback], ...] = ()  # the models before it
    outcome: str = "abandoned"
    status: int = 0
    body_bytes: int = 0
    retries: int = 0
    tokens: Tokens | None = None  # if they were counted
    audio_seconds: int = 0
    is_estimate: bool = False
    queued: float = 0.0
    first_byte: float = 0.0


_OUTCOMES = {401: "unauthorized", 429: "overloaded", 502: "broken", 503: "unavailable"}
_TENANTS_OWN = ("rate_limit_exceeded", "insufficient_quota", "storage_exceeded")


def outcome_of_refusal(refusal: Refusal) -> str:
    if refusal.code in _TENANTS_OWN:
        return "limited"
    return _OUTCOMES.get(refusal.status, "gateway_error" if refusal.status >= 500 else "invalid")


def outcome_of_answer(status: int) -> str:
    return "ok" if status < 400 else "engine_refused" if status < 500 else "engine_error"
