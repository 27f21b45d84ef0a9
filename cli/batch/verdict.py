"""What follows from the gateway's reply to a request."""

import email.utils
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ...gateway.tenants.keys import KEYS_VARIABLE
from .records import Error, Response

_LONGEST_PAUSE = 5.0
_LONGEST_RETRY_AFTER = 3600.0


@dataclass(frozen=True)
class Reply:
    status: int = 0  # 0 if none came
    body: Any = None  # None if it is not JSON
    problem: str = ""  # why there is no body
    request_id: str = ""
    retry_after: float | None = None
    is_untrusted: bool = False

    def error(self, field: str) -> str:
        error = self.body.get("error") if isinstance(self.body, dict) else None
        return str(error.get(field) or "") if isinstance(error, dict) else ""

    def __str__(self) -> str:
        message = " ".join(self.error("message")[:400].split()).rstrip(".")
        return self.problem or f"answers {self.status}{': ' * bool(message)}{message}"

    def result(self) -> Response | Error:
        if self.body is not None:
            return Response(self.status, self.request_id, self.body)
        return Error("invalid_response" if self.status else "no_response", f"The gateway {self}.")


class Verdict(Enum):
    DONE = auto()  # The reply is the line's answer, good or bad.
    BUSY = auto()  # It is sent again for as long as it takes.
    AWAY = auto()  # It is sent again until our patience ends.
    FAULT = auto()  # It is sent again a few times.
    STOP = auto()  # No other request would fare better.


def judge(reply: Reply) -> Verdict | None:
    """None if the request or the gateway could be to blame. Then `judge_by_probe` says which."""
    if way_out(reply):
        return Verdict.STOP
    if reply.status == 429:
        return Verdict.BUSY
    if reply.status == 503 and reply.error("code") != "body_not_parsed":
        return Verdict.AWAY
    has_no_route = reply.status in (404, 405) and reply.error("code") != "model_not_found"
    is_foreign = reply.body is None or has_no_route
    return None if is_foreign or reply.status >= 500 or reply.status == 408 else Verdict.DONE


def judge_by_probe(reply: Reply, probe: Reply) -> Verdict:
    """`probe` is the reply to a request for the list of models, made just afterwards."""
    if not probe.status or probe.status >= 500:
        return Verdict.AWAY
    if not reply.status or reply.status >= 500 or reply.status == 408:
        return Verdict.FAULT
    return Verdict.DONE if isinstance(probe.body, dict) and "data" in probe.body else Verdict.STOP


def way_out(reply: Reply) -> str | None:
    """For a reply that holds for all requests, and that waiting would not change soon."""
    codes = {reply.error("code"), reply.error("type")}
    if reply.is_untrusted:
        return "Check --url, and that SSL_CERT_FILE names its certificate's authority."
    if reply.status == 401:
        return f"Set {KEYS_VARIABLE} to a key that it takes."
    if reply.status == 403 and "admin_required" not in codes:
        return "Check --url and the key."
    if 300 <= reply.status < 400:
        return "Redirects are not followed, so give --url the gateway's own address."
    if reply.status == 429 and codes & {"insufficient_quota", "storage_exceeded"}:
        return "Wait for new quota, or have the limit raised."
    return None


def pause(reply: Reply, setbacks: int) -> float:
    """The seconds before a request that has had so many setbacks is sent again."""
    own: float = min(0.1 * 2 ** min(setbacks, 10), _LONGEST_PAUSE)
    return own if reply.retry_after is None else max(reply.retry_after, 0.05)


def read_retry_after(header: str, wall_time: float) -> float | None:
    """It is a number of seconds, or a date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(header).timestamp() - wall_time
        except (ValueError, OverflowError):
            return None
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else None
