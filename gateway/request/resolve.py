"""From the name that was asked for to the model that is to answer, and those to fall back on."""

import random
import time

from msgspec import Struct
from msgspec.structs import replace
from multidict import istr
from xxhash import xxh3_64_intdigest as hash64

from ...routing.balance.slots import adapter_hash
from ...routing.protocol.tenants import RANK, Tenant
from ...routing.schedule.ticket import Priority
from ...routing.split import side
from ..cluster.catalog import Catalog
from ..cluster.model import Model
from ..cluster.queues import Ticket
from ..errors import Refusal, not_supported
from ..routes import Route
from .state import Request
from .summary import Summary

GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
# The first is our own, and the others are Codex's.
_SESSION_HEADERS = tuple(map(istr, ["X-Session-ID", "thread-id", "session-id", "session_id"]))
_CLAUDE_SESSION, _CLAUDE_AGENT = istr("x-claude-code-session-id"), istr("x-claude-code-agent-id")
_FEW_TOKENS = 4
_PRIORITIES = {name: Priority(rank) for name, rank in RANK.items()}


class Target(Struct, frozen=True, gc=False):
    model: Model
    route: str = ""  # the one that led here
    fallbacks: tuple[str, ...] = ()  # that are left
    patience: float | None = None  # How long it waits in the queue while a fallback is free.


def resolve(catalog: Catalog, summary: Summary, tenant: Tenant) -> Target:
    name = catalog.find(summary.model, tenant)
    if not (route := catalog.routes.get(name)):
        return Target(catalog.model(name))
    spares = [one for one in route.fallback if catalog.may_send(tenant, one)]
    sides = {one: route.weights[one] for one in route.sides if catalog.may_send(tenant, one)}
    if len(sides) < len(route.sides):
        route = replace(route, to=sides or spares[0])
    conversation = random.getrandbits(64) if summary.conversation is None else summary.conversation
    model = catalog.model(side(route, conversation))
    others = (one.name for one in map(catalog.model, spares) if _can_bill(tenant, one))
    fallbacks = tuple(one for one in others if one != model.name)
    return Target(model, name, fallbacks, route.fallback_after_seconds if fallbacks else None)


def _can_bill(tenant: Tenant, model: Model) -> bool:
    return bool(model.rates) or not (tenant.limits and tenant.limits.cost_per_month)


def ticket_for(catalog: Catalog, target: Target, summary: Summary, request: Request) -> Ticket:
    model, prompt, tenant = target.model, summary.prompt, request.tenant
    if model.provider and (refusal := model.provider.refusal(request.path, bool(target.route))):
        raise refusal
    if tenant.limits and (model.serving or model.is_expected) and not _can_bill(tenant, model):
        message = f"The tenant has a budget, and {model.name} has no price. Add one to `prices`."
        raise Refusal(403, "no_price", message, param="model")
    if model.is_adapter:
        slot = adapter_hash(model.name) if model.order else 0
        prompt = prompt.for_adapter(model.order or model.name, slot)
    if request.tenant_name and tenant.private_cache:
        _check_private(request.route, model)
        prompt = prompt.for_tenant(tenant.name)
    if request.conversation:
        # An agent may use several models under one name, and each model has its own cache.
        name = f"{tenant.name}\0{model.name}\0{request.conversation}"
        prompt = replace(prompt, session=hash64(name.encode(errors="surrogatepass")))
    is_shared = bool(catalog.shared_caches) and request.path in GENERATING
    return Ticket(
        model.base,
        prompt,
        summary.streamed,
        model.policy,
        time.monotonic(),
        request.tenant_name,
        tenant.weight,
        _PRIORITIES[request.priority],
        catalog.adapter_cost(model, prompt.adapter) if prompt.adapter else None,
        can_pull=is_shared and _can_pull(summary, model),
        decodes=is_shared and not 0 < summary.max_tokens <= _FEW_TOKENS,
        model=model,
        fallbacks=target.fallbacks,
        patience=target.patience,
    )


def _can_pull(summary: Summary, model: Model) -> bool:
    """Each engine loads a live adapter by itself, so two may have different weights of it."""
    is_single = not (summary.has_choices or summary.wants_prompt_scores)
    is_ours = not summary.fields.get("kv_transfer_params")
    return summary.prompt.is_text and is_single and is_ours and not model.order


def _check_private(route: Route, model: Model) -> None:
    """Without our guard, a route that takes no salt is private only where nothing is cached."""
    if route.takes_salt or model.is_guarded or model.provider:
        return
    replicas = [*model.serving, *model.last_resort, *model.finishing]
    if not replicas:
        raise model.unavailable()
    if any(replica.reading.caches_prefixes for replica in replicas):
        raise not_supported(
            f"For a tenant with a private cache, {route.path} is",
            "vLLM takes no cache salt there, and this model's metrics do not show that it caches "
            "no prefixes. Start its servers with --no-enable-prefix-caching, or give the tenant "
            "`private_cache: false`. Under `serve`, restart the model's replicas.",
        )


def conversation_of(request: Request, summary: Summary) -> str:
    """The name that the client gives it, if any."""
    if (key := summary.fields.get("prompt_cache_key")) and isinstance(key, str):
        return key
    get = request.http.headers.get
    for header in _SESSION_HEADERS:
        if name := get(header):
            return name
    return f"{name}\0{get(_CLAUDE_AGENT, '')}" if (name := get(_CLAUDE_SESSION)) else ""
