"""Mistakes under `prices`, and budgets that could not be kept for the lack of one."""

from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from ...routing.protocol.prices import per_token
from ...routing.protocol.tenants import Tenant
from .names import may_be_subfolder, model_names
from .spec import Config, ModelSpec
from .typed_yaml import Where


def price_problems(config: Config, models: Sequence[ModelSpec]) -> Iterator[tuple[Where, str]]:
    kinds = {route.name: "route" for route in config.routes}
    kinds |= {name: kind for name, kind, _ in model_names(models)}
    knows_all = any(model.url is None for model in models)
    for name, price in config.prices.items():
        if kinds.get(name) == "alias" or (kinds.get(name) == "route" and knows_all):
            yield ("prices", name), "a price is for the model that answers. Name that model."
        elif knows_all and name not in kinds and not may_be_subfolder(name, models):
            yield ("prices", name), f"the file has no model {name}. Correct it, or delete it."
        for key, amount in asdict(price).items():
            if amount and per_token(amount) % 1:
                yield ("prices", name, key), "write a price with at most six decimals."
    for index, tenant in enumerate(config.tenants):
        if tenant.limits and tenant.limits.cost_per_month:
            where = ("tenants", index, "limits", "cost_per_month")
            if lacking := sorted(_unpriced(tenant, config, models)):
                how = "Add them to `prices`, or take them out of the tenant's `models`"
                yield (
                    where,
                    f"the tenant can use models that have no price: {', '.join(lacking)}. {how}.",
                )
            if not config.prices:
                yield (
                    where,
                    "a budget needs `prices`, as in {chat: {prompt: 0.2, completion: 0.6}}.",
                )


def _unpriced(tenant: Tenant, config: Config, models: Sequence[ModelSpec]) -> set[str]:
    """Of those that the file knows. An adapter has its base's price, unless it has its own."""
    bases = {name: models[int(where[1])] for name, _, where in model_names(models)}
    routes = {route.name: (*route.sides, *route.fallback) for route in config.routes}
    asked = [*bases, *routes] if tenant.models is None else tenant.models
    lacking = set()
    for name in {target for one in asked for target in routes.get(one, (one,))}:
        model = bases.get(name)
        if model and model.url and not tenant.names((model.name, *model.aliases)):
            continue
        may_have = [name, model.name] if model else [name]
        if not model and may_be_subfolder(name, models):
            may_have += [one.name for one in models if one.adapter_folder]
        if config.prices.keys().isdisjoint(may_have):
            lacking.add(model.name if model else name)
    return lacking
