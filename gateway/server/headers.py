"""Which headers cross the gateway, in each direction."""

import random
import re
from collections.abc import Iterable

from aiohttp import web

RawHeaders = Iterable[tuple[bytes, bytes]]

# Between a gateway and an engine that notes its token ids. No client may ask for those.
REPLAY = b"x-warmgate-replay-v1"
ADAPTER_DIGEST = b"x-warmgate-adapter-digest"  # of the weights that wrote an answer
# For an engine's guard: a tenant's cache salt, and the inner hosts from which it may fetch media.
SALT, MEDIA_HOSTS = b"x-warmgate-salt", b"x-warmgate-media-hosts"

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate", b"te", b"trailer"}
    | {b"proxy-authorization", b"transfer-encoding", b"upgrade", b"http2-settings"}
)
_NOT_TO_ENGINE = _HOP_BY_HOP | {
    # Written anew for the engine.
    b"host",
    b"content-length",
    b"content-encoding",
    b"expect",
    b"x-request-id",
    REPLAY,
    b"x-warmgate-adapter",
    SALT,
    MEDIA_HOSTS,
    # The client's secrets.
    b"authorization",
    b"x-api-key",
    b"api-key",
    b"cookie",
    # Events cannot be told apart in a packed stream.
    b"accept-encoding",
    # CORS is the gateway's to answer, and vLLM would allow every origin.
    b"origin",
}
# These choose a request's turn or its rank, or ask for the load that others cause.
_NOR_FROM_TENANTS = _NOT_TO_ENGINE | {
    b"x-vllm-priority",
    b"x-data-parallel-rank",
    b"endpoint-load-metrics-format",
}
_NOT_TO_CLIENT = _HOP_BY_HOP | {
    b"request-id",
    b"x-request-id",
    b"x-warmgate-replica",
    b"x-warmgate-model",
    b"x-warmgate-decision",
    REPLAY,
    ADAPTER_DIGEST,
    b"set-cookie",
    b"x-accel-buffering",
    b"access-control-allow-origin",
    b"access-control-allow-credentials",
    b"access-control-expose-headers",
}
_TO_PROVIDER = (b"content-type", b"accept", b"anthropic-version", b"anthropic-beta")
_OF_THE_BODY = (b"content-type", b"content-length", b"content-encoding", b"cache-control")
_NOR_LENGTH = _NOT_TO_CLIENT | {b"content-length"}  # with one, an error event would not fit
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")
_EXPOSED = ", ".join(
    ["x-request-id", "x-warmgate-replica", "retry-after", "x-warmgate-model"]
    + ["retry-after-ms", "x-should-retry", "request-id"]
    + [
        f"x-ratelimit-{a}-{b}"
        for b in ("requests", "tokens")
        for a in ("limit", "remaining", "reset")
    ]
)


def tolerate(data: bytes) -> bytes:
    """Mends two slips at the start of a request that vLLM's server forgives and aiohttp does not:
    no Host, and a repeated Content-Type or User-Agent. Neither changes where a request ends."""
    end = data.find(b"\r\n\r\n", 0, 8192)
    if end < 0:
        return data
    head = data[:end].lower()
    has_host = b"\nhost:" in head
    if has_host and head.count(b"\ncontent-type:") < 2 and head.count(b"\nuser-agent:") < 2:
        return data
    first, *lines = data[:end].split(b"\r\n")
    if not (first.startswith((b"POST /", b"GET /")) and first.endswith(b" HTTP/1.1")):
        return data
    kept, seen = [first] if has_host else [first, b"Host: gateway"], set()
    for line in lines:
        name = line.partition(b":")[0].lower()
        if name not in seen or name not in (b"content-type", b"user-agent") or b"\n" in line:
            kept.append(line)
        seen.add(name)
    return b"\r\n".join(kept) + data[end:]


def to_engine(headers: RawHeaders, has_tenants: bool) -> bytes:
    if not has_tenants:
        return _without(headers, _NOT_TO_ENGINE)
    others = [pair for pair in headers if not pair[0].lower().startswith(b"x-warmgate-")]
    return _without(others, _NOR_FROM_TENANTS)


def to_provider(headers: RawHeaders) -> bytes:
    return _without([pair for pair in headers if pair[0].lower() in _TO_PROVIDER], frozenset())


def of_the_body(headers: RawHeaders) -> RawHeaders:
    return [pair for pair in headers if pair[0].lower() in _OF_THE_BODY]


def to_client(headers: RawHeaders, lower_names: Iterable[bytes], is_stream: bool) -> bytes:
    dropped = _NOR_LENGTH if is_stream else _NOT_TO_CLIENT
    if dropped.isdisjoint(lower_names):
        return b"\r\n".join([*map(b": ".join, headers), b""])
    return _without(headers, dropped)


def encode(headers: dict[str, str]) -> bytes:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()


def decode(lines: bytes) -> dict[str, str]:
    """Of what this gateway has encoded."""
    return dict(line.split(": ") for line in lines.decode().splitlines())


def _without(headers: RawHeaders, dropped: frozenset[bytes]) -> bytes:
    lines: list[bytes] = []
    for name, value in headers:
        lower = name.lower()
        if lower not in dropped:
            lines += name, b": ", value, b"\r\n"
        elif lower == b"connection":
            # It names further headers that are meant for this hop only.
            named = {part.strip() for part in value.lower().split(b",")}
            named -= {b"close", b"content-length"}
            if not named <= dropped:
                return _without(headers, dropped | named)
    return b"".join(lines)


def request_id(http: web.BaseRequest) -> str:
    return http.headers.get("x-request-id") or random.getrandbits(128).to_bytes(16).hex()


def trace_id(http: web.BaseRequest) -> str:
    parent = http.headers.get("traceparent")
    return found[1] if parent and (found := _TRACEPARENT.match(parent)) else ""


def cors(http: web.BaseRequest, allowed: tuple[str, ...]) -> dict[str, str]:
    origin = http.headers.get("Origin") if allowed else None
    if origin is None or not origin.isascii() or not (origin in allowed or "*" in allowed):
        return {}
    return {
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": _EXPOSED,
        "Vary": "Origin",
    }
