"""From the name that was asked for to the model that is to answer, and those to fall back on."""

import random
import time

from msgspec import Struct
from msgspec.structs import replace

from ...routing.balance.slots import adapter_hash
from ...routing.protocol.tenants import RANK, Tenant
from ...routing.schedule.ticket import Priority
from ...routing.split import side
from ..cluster.catalog import Catalog
from ..cluster.model import Model
from ..cluster.queues import Ticket
from .private_cache import check_private
from .session import session_of
from .state import Request
from .summary import Summary

_PRIORITIES = {name: Priority(rank) for name, rank in RANK.items()}


class Target(Struct, frozen=True, gc=False):
    model: Model
    route: str = ""  # the one that led here
    fallbacks: tuple[str, ...] = ()  # that are left


def resolve(catalog: Catalog, summary: Summary, tenant: Tenant) -> Target:
    name = catalog.find(summary.model, tenant)
    if not (route := catalog.routes.get(name)):
        return Target(catalog.model(name))
    conversation = random.getrandbits(64) if summary.conversation is None else summary.conversation
    model = catalog.model(side(route, conversation))
    others = (catalog.model(one).name for one in route.fallback)
    return Target(model, name, tuple(one for one in others if one != model.name))


def ticket_for(catalog: Catalog, target: Target, summary: Summary, request: Request) -> Ticket:
    model, prompt, tenant = target.model, summary.prompt, request.tenant
    if model.is_adapter:
        slot = adapter_hash(model.name) if model.order else 0
        prompt = prompt.for_adapter(model.order or model.name, slot)
    if request.tenant_name and tenant.private_cache:
        check_private(request.route, model)
        prompt = prompt.for_tenant(tenant.name)
    if session := session_of(request.http.headers, summary.fields, tenant.name, model.name):
        prompt = replace(prompt, session=session)
    return Ticket(
        model.base,
        prompt,
        summary.streamed,
        model.policy,
        time.monotonic(),
        request.tenant_name,
        tenant.weight,
        catalog.adapter_cost(model, prompt.adapter) if prompt.adapter else None,
        is_explained=tenant.admin and "x-warmgate-explain" in request.http.headers,
        priority=_PRIORITIES[request.priority],
        model=model,
        fallbacks=target.fallbacks,
    )


def renaming(target: Target, summary: Summary) -> dict[str, str]:
    """The change to the body. Engines know neither aliases nor routes."""
    name = target.model.name
    is_known = name == summary.model or (summary.model is None and not target.route)
    return {} if is_known else {"model": name}
