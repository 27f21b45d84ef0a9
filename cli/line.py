"""What `serve` and `plan` are given: a file of ours, or a model with vLLM's flags."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from ..engine.config.engine_args import parse_flags
from ..engine.config.retired import modernise
from ..engine.config.spec import Config, ModelSpec
from ..engine.config.vllm_line import Line, is_vllms_file, read_line
from .failure import BadUsage


def given_line(args: argparse.Namespace) -> Line | None:
    """None if `args.config` is our own file, which then says it all."""
    if args.port == 0:
        raise BadUsage("--port must be from 1 to 65535.")
    has_model = bool(args.model) or "model" in parse_flags(args.engine_flags)
    is_ours = bool(args.config) and not is_vllms_file(args.config, has_model)
    if has_model == is_ours and (is_ours or not args.config):
        example = f"warmgate {args.command} ORG/MODEL"
        raise BadUsage(f"Give either a model, as in `{example}`, or -c FILE.")
    if is_ours:
        if args.replicas or args.engine or args.engine_flags:
            raise BadUsage("With -c, write `replicas`, `engine` and `engine_args` in the file.")
        return None
    if (args.model or "").endswith((".yaml", ".yml")) and Path(args.model).is_file():
        raise BadUsage(f"For the models in that file: warmgate {args.command} -c {args.model}")
    model = ModelSpec(args.model or "", replicas=args.replicas or 1)
    if args.engine == "sim":
        model = replace(model, engine="sim", gpu=0.0)
    line = read_line(model, args.engine_flags, args.config)
    return replace(line, config=with_flags(line.config, args))


def notices_of(line: Line) -> list[str]:
    """What means something else here than where it was copied from, or may be a slip."""
    retired = (notice for spec in line.config.models for notice in modernise(spec.flags)[1])
    return list(dict.fromkeys([*line.notices, *retired, *_missing_adapters(line.config)]))


def _missing_adapters(config: Config) -> Iterator[str]:
    """An engine looks only at an adapter's first request, and may see other folders than we do."""
    for spec in config.models:
        for name, source in spec.adapters.items():
            if os.path.isabs(source) and not os.path.isdir(source):
                yield (
                    f"This machine has no folder {source}, for the adapter {name}. The nodes that "
                    f"run {spec.name} must have it."
                )


def with_flags(config: Config, args: argparse.Namespace) -> Config:
    settings = config.gateway
    settings = replace(settings, host=args.host or settings.host, port=args.port or settings.port)
    return replace(config, gateway=settings)
