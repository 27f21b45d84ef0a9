"""warmgate check"""

import argparse
import difflib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..engine.config.config_file import problems_of, settled_models
from ..engine.config.engine_args import group_flags, split_group
from ..engine.config.errors import FileError
from ..engine.config.retired import modernise
from ..engine.config.spec import Config, ModelSpec
from ..engine.config.typed_yaml import Document, Where
from ..engine.config.variables import names_in
from ..engine.config.vllm_line import Line
from ..engine.config.vllm_options import kind_of, known_options, option_name
from ..engine.decisions.models.data_parallel import as_run
from ..engine.decisions.models.facts import ModelFacts, parallelism_problem
from ..routing.protocol.hosts import is_loopback
from ..routing.protocol.tenants import expiry_warnings
from .line import notices_of

_LISTS = (("models",), ("tenants",), ("routes",))


def run(args: argparse.Namespace) -> int:
    document = Document(args.config, Config, os.environ, is_lenient=True)
    models = settled_models(document, args.config.absolute().parent)
    mistakes = _mistakes(document, models)
    for where in sorted(mistakes, key=document.line):
        print(mistakes[where], file=sys.stderr)
    for notice in () if mistakes else _notices(document, models):
        print(f"notice: {notice}")
    used = (*document.unset.values(), *(str(model.env) for model in models))
    if unset := sorted({name for text in used for name in names_in(text)} - os.environ.keys()):
        listed = ", ".join(f"${{{name}}}" for name in unset)
        print(f"These are not set here, and must be where warmgate runs: {listed}")
    count = {0: "no mistake", 1: "1 mistake"}.get(len(mistakes), f"{len(mistakes)} mistakes")
    print(f"{args.config} has {count}.")
    return 2 if mistakes else 0


def _mistakes(document: Document[Config], models: Sequence[ModelSpec]) -> dict[Where, FileError]:
    found = dict(document.mistakes)
    # A value that could not be read is left out, which makes others beside it look wrong.
    broken = {where[: 2 if where[:1] in _LISTS else 1] for where in found}
    for where, problem in _problems(document, models):
        if not any(where[: len(part)] == part for part in broken):
            found.setdefault(where, document.error(where, problem))
    return {where: one for where, one in found.items() if not _rests_on_unset(where, document)}


def _problems(
    document: Document[Config], models: Sequence[ModelSpec]
) -> Iterator[tuple[Where, str]]:
    yield from problems_of(document, models)
    for index, model in enumerate(models):
        if model.url or not model.loads_weights:
            continue
        if why := parallelism_problem(as_run(model, ModelFacts()), ModelFacts()):
            yield ("models", index), why
        for group in group_flags(modernise(model.flags)[0]):
            flag, values = split_group(group)
            name = option_name(flag)
            key = next((k for k in model.engine_args if option_name(k) == name), name)
            if problem := _option_problem(model, flag, values):
                yield ("models", index, "engine_args", key), problem


def _option_problem(model: ModelSpec, flag: str, values: Sequence[str]) -> str | None:
    kind = kind_of(flag)
    if kind is None and not model.executable and (near := _near(flag)):
        return f"vLLM has no such option. Did you mean `{near}`?"
    if kind == "json" and "." not in flag and values and values[0].lstrip().startswith("{"):
        try:
            json.loads(values[0])
        except ValueError:
            return "this is not valid JSON. Write it as YAML, with no quotes around the whole."
    return None


def _near(flag: str) -> str | None:
    """An option that is like no known one may be a plugin's, or a newer vLLM's."""
    return next(iter(difflib.get_close_matches(option_name(flag), known_options(), 1, 0.85)), None)


def _rests_on_unset(where: Where, document: Document[Config]) -> bool:
    """The rest of a URL can be judged without its password or its host."""
    return any(
        (at[: len(where)] == where or where[: len(at)] == at) and "://" not in text.split("${")[0]
        for at, text in document.unset.items()
        if len(at) - len(where) <= 1
    )


def _notices(document: Document[Config], models: Sequence[ModelSpec]) -> Iterator[str]:
    config = replace(document.value, models=tuple(one for one in models if not one.url))
    yield from notices_of(Line(config))
    for model in (one for one in config.models if one.loads_weights):
        flags = (split_group(group)[0] for group in group_flags(modernise(model.flags)[0]))
        for flag in (flag for flag in flags if kind_of(flag) is None):
            yield f"{model.name} has `{option_name(flag)}`, which no vLLM that we know takes."
        if model.source.startswith(("/", ".")) and not Path(model.source).exists():
            yield f"This machine has no {model.source}. The nodes that run {model.name} must."
    yield from expiry_warnings(config.tenants, time.time())
    if not (config.tenants or is_loopback(config.gateway.host)):
        yield "It listens beyond loopback with no `tenants`, so it needs WARMGATE_API_KEYS."
