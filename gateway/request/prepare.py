"""What an engine is sent for a request. Every change to its body or its headers is decided here.

Without tenants, aliases, routes or stored responses, the body passes byte for byte.
"""

from msgspec import Raw

from ...routing.protocol.peer_messages import Stage
from ...routing.protocol.table import HostedModel
from ..cluster.model import Model
from ..server import headers
from ..skim import as_utf8
from ..store.documents import as_object, encode, members
from ..tenants.priority import engine_priority
from ..tenants.salts import salt_in_place_of
from ..upstream.call import Message
from ..upstream.kinds import VLLM
from .count import is_true
from .resolve import Target
from .rewrite import rewrite_form, rewrite_json
from .state import Request
from .summary import NOTED_FIELDS, Summary

# The other routes give usage without being asked, or cannot be asked in JSON.
_ASKED_FOR_USAGE = ("/v1/chat/completions", "/v1/completions")
_FOR_OUR_ENGINES = (
    "cache_salt",
    "priority",
    "request_id",
    "vllm_xargs",
    "kv_transfer_params",
    "ec_transfer_params",
    "previous_response_id",
)


def prepare(request: Request, summary: Summary, target: Target, salt_secret: bytes) -> Message:
    http, model, body = request.http, target.model, request.body
    if model.provider:
        return _for_provider(request, summary, model.provider.model)
    lines = headers.to_engine(http.raw_headers, bool(request.tenant_name))
    lines += b"x-request-id: %b\r\n" % request.id.encode(errors="surrogateescape")
    # Engines know neither aliases nor routes.
    is_known = model.name == summary.model or (summary.model is None and not target.route)
    renamed = {} if is_known else {"model": model.name}
    changes: dict[str, object] = {**renamed}
    if request.tenant_name:
        fields = summary.fields
        number = engine_priority(request.priority, fields)
        of_priority, line = model.kind.with_priority(number, request.route, fields)
        changes |= of_priority | _for_privacy(request, summary, salt_secret)
        lines += line
        if request.meter and (options := _asking_for_usage(request, summary)):
            changes["stream_options"], request.meter.hides_usage = options, True
    if model.is_guarded:
        lines += _for_the_guard(request, summary)
    if changes and request.route.upload:
        body = rewrite_form(body, renamed, http.headers.get("Content-Type", ""))
    elif changes:
        body = rewrite_json(body, changes, summary.fields)
    return Message(request.path, body, lines, http.raw_path.partition("?")[2])


def _for_provider(request: Request, summary: Summary, model: HostedModel) -> Message:
    """It gets its own name for the model, and nothing that is meant for our engines."""
    http, lines = request.http, headers.to_provider(request.http.raw_headers)
    if request.route.upload:
        body = rewrite_form(
            request.body, {"model": model.source}, http.headers.get("Content-Type", "")
        )
        return Message(request.path, body, lines)
    if model.key and request.path.startswith("/v1/messages"):
        lines += b"x-api-key: %b\r\n" % model.key.encode()
    changes: dict[str, object] = {"model": model.source}
    if request.path == "/v1/responses":
        changes["store"] = False  # Or it would keep the prompt, under an id that leads nowhere.
    if request.meter and (options := _asking_for_usage(request, summary)):
        changes["stream_options"], request.meter.hides_usage = options, True
    # A field that is given twice would do for vLLM, but a strict server refuses it.
    given = members(as_utf8(b"".join(request.body))) or {}
    kept = {name: value for name, value in given.items() if name not in _FOR_OUR_ENGINES}
    return Message(
        request.path, [as_object(kept | {n: encode(v) for n, v in changes.items()})], lines
    )


def with_earlier_turns(request: Request, summary: Summary, items: bytes) -> list[bytes]:
    """The body of a request that follows a stored response, as if the client had sent it all."""
    changes = {"input": Raw(items), "previous_response_id": None}
    return rewrite_json(request.body, changes, summary.fields)


def for_lease(request: Request, body: list[bytes]) -> list[bytes]:
    """Where the replicas share their caches, a call may have to pull, or only to prefill."""
    lease = request.lease
    if not (lease and (lease.source or lease.stage is Stage.PREFILL)):
        return body
    changes = dict(VLLM.pulling_from(lease.source.cache_address)) if lease.source else {}
    if lease.stage is Stage.PREFILL:
        changes |= {"stream": False, **request.route.dialect.for_one_token}
    # A pull alone is added at the end, with no look at the rest.
    return rewrite_json(body, changes, NOTED_FIELDS if len(changes) > 1 else ())


def adapter_header(model: Model) -> bytes:
    """It is made for each call, since an adapter's source may change while a request waits."""
    return b"x-warmgate-adapter: %b\r\n" % model.order.encode() if model.order else b""


def _for_privacy(request: Request, summary: Summary, secret: bytes) -> dict[str, object]:
    own_media = summary.media.rewritten if summary.media else {}
    changes: dict[str, object] = {name: Raw(value) for name, value in own_media.items()}
    salt = salt_in_place_of(summary.fields.get("cache_salt"), request.tenant, secret)
    if salt and request.route.computes and not request.route.upload:
        changes["cache_salt"] = salt
    return changes


def _asking_for_usage(request: Request, summary: Summary) -> dict[str, object] | None:
    """The `stream_options` that end a stream with its usage, if the client's would not."""
    if not (summary.fields.get("stream") and request.path in _ASKED_FOR_USAGE):
        return None
    options = summary.fields.get("stream_options") or {}
    if is_true(options.get("include_usage")):
        return None
    # Alone this option does nothing. With ours, it would put usage in every event.
    kept = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
    return kept | {"include_usage": True}


def _for_the_guard(request: Request, summary: Summary) -> bytes:
    lines = b""
    if request.salt and request.tenant.private_cache:
        lines = b"%b: %b\r\n" % (headers.SALT, request.salt.encode())
    if summary.media and summary.media.hosts:
        listed = ",".join(request.settings.media_hosts).encode()
        lines += b"%b: %b\r\n" % (headers.MEDIA_HOSTS, listed)
    return lines
