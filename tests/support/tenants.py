"""Tenants whose key is their name."""

import hashlib

import msgspec
from msgspec.structs import replace

from warmgate.routing.protocol.table import ModelEntry
from warmgate.routing.protocol.tenants import Tenant


def entry(name, **keys):
    """As the file has it."""
    key = hashlib.sha256(f"sk-{name}".encode()).hexdigest()
    return {"name": name, "keys": [f"sha256:{key}"]} | keys


def tenant(name, **keys):
    return msgspec.convert(entry(name, **keys), Tenant)


def as_(name):
    return {"Authorization": f"Bearer sk-{name}"}


def set_tenants(gateway, *tenants):
    gateway.inner.apply(replace(gateway.inner.catalog.table, tenants=tenants))


def with_guarded_engines(gateway):
    """As a controller says of the engines that it has started."""
    models = (ModelEntry("m", is_guarded=True),)
    gateway.inner.apply(replace(gateway.inner.catalog.table, models=models))
