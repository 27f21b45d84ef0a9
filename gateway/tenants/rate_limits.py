"""A tenant's limits in OpenAI's headers and errors, by which its SDK knows how long to wait."""

import math

from ...routing.rate_limit import Account, Denial
from ..errors import Refusal
from ..server.headers import decode

_REQUESTS, _TOKENS = (
    b"x-ratelimit-limit-%b: %%d\r\nx-ratelimit-remaining-%b: %%d\r\nx-ratelimit-reset-%b: %%b\r\n"
    % (unit, unit, unit)
    for unit in (b"requests", b"tokens")
)


def rate_limit_headers(account: Account) -> bytes:
    """Those for tokens are about the minute or the day, whichever has fewer left."""
    limits, lines = account.limits, b""
    if limit := limits.requests_per_minute:
        left, reset = limit - account.requests, _duration(60 * account.requests / limit)
        lines = _REQUESTS % (limit, left if left > 0 else 0, reset)
    minute, day = limits.tokens_per_minute, limits.tokens_per_day
    if day and not (minute and minute - account.tokens <= day - account.today > 0):
        limit, left, seconds = day, day - account.today, account.seconds_left_today
    elif minute:
        limit, left, seconds = minute, minute - account.tokens, 60 * account.tokens / minute
    else:
        return lines
    return lines + _TOKENS % (limit, left if left > 0 else 0, _duration(seconds))


def refusal_for(denial: Denial, account: Account) -> Refusal:
    limit = f"The tenant {account.tenant} has reached its limit of {denial.limit}"
    message = f"{limit} = {getattr(account.limits, denial.limit):.15g}."
    headers, wait = decode(rate_limit_headers(account)), _duration(denial.seconds).decode()
    headers["Retry-After"] = str(math.ceil(denial.seconds))
    if denial.is_final:
        span = denial.limit.rpartition("_")[2]
        message += f" The {span} ends at 00:00 UTC, in {wait}."
        headers["x-should-retry"] = "false"  # or the SDKs try twice more at once
        return Refusal(429, "insufficient_quota", message, headers=headers)
    if denial.limit in ("tokens_per_day", "cost_per_month"):
        message += " Its running requests may use up what is left."
    message += f" Try again in {wait}."
    headers["retry-after-ms"] = str(math.ceil(1000 * denial.seconds))
    return Refusal(429, "rate_limit_exceeded", message, headers=headers)


def _duration(seconds: float) -> bytes:
    """As OpenAI writes one: 20ms, 1s or 6m0s."""
    if seconds <= 0.999:
        return b"%dms" % math.ceil(1000 * seconds) if seconds else b"0s"
    whole = math.ceil(seconds)
    if whole < 60:
        return b"%ds" % whole
    hours = b"%dh" % (whole // 3600) if whole >= 3600 else b""
    return b"%b%dm%ds" % (hours, whole // 60 % 60, whole % 60)
