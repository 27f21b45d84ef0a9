"""Checks the names that clients can ask for: each means one thing, and each route leads to one."""

import difflib
import math
import os
from collections.abc import Callable, Iterator, Sequence

from ...routing.protocol.table import RouteEntry
from .spec import ModelSpec
from .typed_yaml import Where

Problems = Iterator[tuple[Where, str]]


def name_problems(
    models: Sequence[ModelSpec], routes: Sequence[RouteEntry], line: Callable[[Where], int]
) -> Problems:
    """Without models, as under `proxy`, the upstreams may have any name."""
    first_use: dict[str, tuple[str, Where]] = {}
    for name, kind, where in model_names(models):
        yield from _spelling_problems(name, where)
        if name in first_use:
            yield where, _used_twice(name, kind, *first_use[name], line)
        first_use[name] = kind, where
    targets = list(first_use)
    for index, route in enumerate(routes):
        where = ("routes", index, "name")
        yield from _spelling_problems(route.name, where)
        # A route may take the name of what it leads to, so that clients need not change.
        if route.name in first_use and first_use[route.name][0] in ("alias", "route"):
            yield where, _used_twice(route.name, "route", *first_use[route.name], line)
        first_use[route.name] = "route", where
    knows_all = any(model.url is None for model in models)
    if not knows_all:
        targets += [route.name for route in routes if _stands_before_a_model(route)]
    route_names = {route.name for route in routes}
    for index, route in enumerate(routes):
        for where, problem in _weight_problems(route):
            yield ("routes", index, *where), problem
        for where, name in _targets(route):
            if name in route_names and name not in targets:
                yield ("routes", index, *where), _leads_to_route(route.name, name)
            elif knows_all and name not in targets and not may_be_subfolder(name, models):
                yield ("routes", index, *where), _unknown(name, targets)
        if route.fallback_after_seconds is not None and not route.fallback:
            yield ("routes", index, "fallback_after_seconds"), "this needs a `fallback`."
        for position, name in enumerate(route.fallback):
            if name in route.fallback[:position] or list(route.weights) == [name]:
                twice = f"{name} has been tried by then. Name another model, or delete this."
                yield ("routes", index, "fallback", position), twice


def may_be_subfolder(name: str, models: Sequence[ModelSpec]) -> bool:
    """A folder that this machine lacks may hold anything."""
    folders = [model.adapter_folder for model in models if model.adapter_folder]
    if "/" in name or name.startswith("."):
        return False
    return any(os.path.isdir(f"{one}/{name}") or not os.path.isdir(one) for one in folders)


def model_names(models: Sequence[ModelSpec]) -> Iterator[tuple[str, str, Where]]:
    for index, model in enumerate(models):
        yield model.name, "model", ("models", index, "name")
    # Files of the first release could give two models an adapter of the same name.
    in_flags = {name: index for index, model in enumerate(models) for name in model.lora_modules}
    for name, index in in_flags.items():
        yield name, "adapter", ("models", index, "engine_args")
    for index, model in enumerate(models):
        for name in model.adapters:
            yield name, "adapter", ("models", index, "adapters", name)
        for position, name in enumerate(model.aliases):
            yield name, "alias", ("models", index, "aliases", position)


def _spelling_problems(name: str, where: Where) -> Problems:
    if where[0] == "models" and where[2] in ("name", "engine_args"):
        return  # these have always been taken as they are
    if not name or name != name.strip() or not name.isprintable():
        yield where, "a name cannot be empty, have a space at an end, or an invisible character."
    elif "," in name:
        yield where, "this would be one name with a comma in it. Write several as [a, b]."


def _used_twice(
    name: str, kind: str, first_kind: str, first: Where, line: Callable[[Where], int]
) -> str:
    if kind == first_kind:
        how = f"Give each {kind} its own `name`" if first[-1] == "name" else "Rename one of them"
        return f"the name {name} is repeated from line {line(first)}. {how}."
    other = f"the {first_kind} in line {line(first)}"
    return f"the {kind} {name} has the name of {other}. Rename one of them."


def _stands_before_a_model(route: RouteEntry) -> bool:
    """It leads to its own name and to another, which makes sense only if a model has that name."""
    names = {name for _, name in _targets(route)}
    return route.name in route.weights and len(names) > 1


def _targets(route: RouteEntry) -> Iterator[tuple[Where, str]]:
    for name in route.weights:
        yield ("to",) if isinstance(route.to, str) else ("to", name), name
    for position, name in enumerate(route.fallback):
        yield ("fallback", position), name


def _weight_problems(route: RouteEntry) -> Problems:
    for name, weight in route.weights.items():
        if not 0 <= weight < math.inf:
            yield ("to", name), "a weight cannot be negative or infinite. Write 0 for no traffic."
    if not route.sides:
        yield ("to",), "give at least one target a weight above 0, as in {chat: 90, next: 10}."


def _leads_to_route(route: str, target: str) -> str:
    what = "this route leads to itself, in a circle" if route == target else f"{target} is a route"
    return f"{what}. A target is a model or an adapter, so that routes form no circle."


def _unknown(name: str, known: list[str]) -> str:
    near = difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {near[0]}? " if near else ""
    return f"there is no model or adapter {name}. {hint}The file has: {', '.join(known[:30])}."
