"""Mistakes under `tenants` that their types alone do not show."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from ...routing.protocol.hosts import is_private_way
from ...routing.protocol.secrets import key_hash
from ...routing.protocol.table import RouteEntry
from ...routing.protocol.tenants import Tenant, TenantLimits
from .names import may_be_subfolder, model_names
from .spec import Config, ModelSpec
from .typed_yaml import Document, Where

_LONGEST_NAME = 128
_HEX = "[0-9a-f]{64}"


def settle_tenant(tenant: Tenant) -> Tenant:
    """Some tools print a hash in capitals, and limits with no value are no limits."""
    limits = None if tenant.limits == TenantLimits() else tenant.limits
    keys = (
        key.strip().lower() if isinstance(key, str) else replace(key, hash=key.hash.strip().lower())
        for key in tenant.keys
    )
    return replace(tenant, keys=tuple(keys), limits=limits)


def sign_in_problems(config: Config) -> Iterator[tuple[Where, str]]:
    having = [index for index, tenant in enumerate(config.tenants) if tenant.groups]
    if having and not config.oidc:
        yield ("tenants", having[0], "groups"), "this needs the section `oidc`, with the issuer."
    if config.oidc and not config.tenants:
        yield ("oidc",), "a token belongs to a tenant. List `tenants`, with their `groups`."
    try:
        is_safe = not config.oidc or is_private_way(config.oidc.issuer)
    except ValueError:
        is_safe = False
    if not is_safe:
        yield ("oidc", "issuer"), "write the issuer's https:// URL, as its tokens have it in `iss`."


def _known_names(models: Sequence[ModelSpec], routes: Sequence[RouteEntry]) -> set[str]:
    """All that clients can ask for. Empty where only the engines know that."""
    names = {name for name, _, _ in model_names(models)}
    return (
        names | {route.name for route in routes}
        if any(model.url is None for model in models)
        else set()
    )


def tenant_problems(
    tenants: Sequence[Tenant],
    models: Sequence[ModelSpec],
    routes: Sequence[RouteEntry],
    document: Document[Config],
) -> Iterator[tuple[Where, str]]:
    names = _known_names(models, routes)
    name_lines: dict[str, int] = {}
    key_lines: dict[str, int] = {}
    for index, tenant in enumerate(tenants):
        at_name: Where = ("tenants", index, "name")
        if not tenant.name.strip() or len(tenant.name) > _LONGEST_NAME:
            yield at_name, f"write a name of 1 to {_LONGEST_NAME} characters."
        if line := name_lines.get(tenant.name):
            yield at_name, f"this name is repeated from line {line}. Give each tenant its own."
        name_lines[tenant.name] = document.line(at_name)
        if not (tenant.groups or document.has(("tenants", index, "keys"))):
            yield ("tenants", index), "`keys` is missing. `warmgate key` makes one."
        for position, full in enumerate(keys := tenant.full_keys):
            key = full.hash
            at_key: Where = ("tenants", index, "keys", position)
            if problem := _key_problem(key):
                yield at_key, problem
            if full.name and any(full.name == other.name for other in keys[:position]):
                yield at_key, "another key of this tenant has this name. Give each its own."
            if len(full.name) > _LONGEST_NAME:
                yield at_key, f"write a name of at most {_LONGEST_NAME} characters."
            if full.expires is None and document.has((*at_key, "expires")):
                yield (*at_key, "expires"), "write its last day as YYYY-MM-DD, or delete this."
            if line := key_lines.get(key):
                yield at_key, f"this key is repeated from line {line}. A key has one tenant."
            key_lines[key] = document.line(at_key)
        at_models: Where = ("tenants", index, "models")
        if tenant.models is None and document.has(at_models):
            yield at_models, "list them, or write [] for none. For all models, delete this line."
        for position, name in enumerate(tenant.models or ()):
            if names and name not in names and not may_be_subfolder(name, models):
                yield (*at_models, position), _no_such_model(name, names)


def _key_problem(key: str) -> str:
    """It never repeats the value, which may be a secret."""
    if key == key_hash(""):
        return "this is the hash of an empty key. Run `warmgate key` for a real one."
    if re.fullmatch(f"sha256:{_HEX}", key):
        return ""
    if key.startswith("sha256:"):
        return "after `sha256:` come exactly 64 hex digits. Copy the hash again."
    if re.fullmatch(_HEX, key):
        return "if this is a key's hash, write `sha256:` before it. A key does not belong here."
    return "the file holds only a key's hash, as `sha256:HEX`. `warmgate key` makes both."


def _no_such_model(name: str, names: Collection[str]) -> str:
    near = difflib.get_close_matches(name, names, 1)
    hint = f"Did you mean `{near[0]}`? " if near else ""
    return f"the file serves no {name}. {hint}It serves: {', '.join(sorted(names))}."
