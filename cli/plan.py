"""warmgate plan"""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from functools import partial

import msgspec

from ..engine.config.config_file import load_config
from ..engine.config.equal_file import equal_file
from ..engine.config.spec import ModelSpec
from ..engine.config.vllm_line import Line
from ..engine.control.ray_api import Ray
from ..engine.decisions.placing.cluster import Part, load_cluster
from ..engine.decisions.plan import Plan, make_plan
from ..engine.node.preview import planned_commands
from ..engine.node.sources import inspect_models
from .control_client import ask
from .failure import BadUsage
from .line import given_line, notices_of
from .on_ray import run_on_ray
from .tables import print_table


def run(args: argparse.Namespace) -> int:
    line = given_line(args)
    if args.print_file:
        return _print_file(line)
    if not (args.cluster or args.controller or args.ray_address):
        raise BadUsage("Say which cluster, with --cluster FILE, --ray-address or --controller.")
    line = line or Line(load_config(args.config))
    specs, has_tenants = line.config.models, bool(line.config.tenants)
    if args.cluster:
        nodes, found = load_cluster(args.cluster), inspect_models(specs, os.environ)
        commands = partial(planned_commands, has_tenants=has_tenants)
        plan = make_plan(specs, found, nodes, commands, is_live=False)
    elif args.controller:
        answer = ask(
            args.controller, "POST", "/plan" + "?tenants" * has_tenants, msgspec.json.encode(specs)
        )
        plan = msgspec.json.decode(answer, type=Plan)
    else:
        plan = run_on_ray(args.ray_address, lambda ray: _plan_live(ray, specs, has_tenants))
    plan.notes[:0] = notices_of(line)
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(plan)).decode())
    else:
        _print(plan)
    return 0 if plan.fits else 1


def _print_file(line: Line | None) -> int:
    if line is None:
        raise BadUsage("--print-file is for a model with vLLM's flags. You have a file already.")
    for notice in notices_of(line):
        print(f"notice: {notice}", file=sys.stderr)
    if line.api_keys:
        print("# Put the clients' keys in WARMGATE_API_KEYS.")
    print(equal_file(line.config), end="")
    return 0


async def _plan_live(ray: Ray, specs: Sequence[ModelSpec], has_tenants: bool) -> Plan:
    from ..engine.control.survey import plan_live

    return await plan_live(ray, specs, has_tenants)


def _print(plan: Plan) -> None:
    rows = [
        (replica.model if rank == 0 else "", part.node, part.ranks, _gpus(part), f"{part.cpus:g}")
        for replica in plan.replicas
        for rank, part in enumerate(replica.parts)
    ]
    if rows:
        print_table(["MODEL", "NODE", "RANKS", "GPUS", "CPUS"], rows)
        print()
    for model in dict.fromkeys(replica.model for replica in plan.replicas):
        first = next(replica for replica in plan.replicas if replica.model == model)
        for part in (part for part in first.parts if part.command):
            print(f"On {part.node}: {shlex.join(part.command)}\n")
    changes = (f"{change.model} {change.text}" for change in plan.changes)
    for text in (*changes, *plan.notes, *plan.problems):
        print(f"{text}\n")
    print("It fits." if plan.fits else "It does not fit.")


def _gpus(part: Part) -> str:
    cards = ",".join(map(str, part.cards))
    return f"{part.gpus:g} (card {cards})" if cards else "0"
