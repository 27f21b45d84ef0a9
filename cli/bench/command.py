"""Checks what can be checked before a long run, runs it, and reports."""

import argparse
import importlib.util
import json
import os
import random
from collections.abc import Sequence
from pathlib import Path

import aiohttp
import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ...gateway.tenants.keys import KEYS_VARIABLE
from ...gateway.upstream.pool import describe_failure
from ..failure import BadUsage, Failure
from ..listening import urls
from . import rate_report, report
from .client import Client, Result
from .connect import allow_many_connections, headers
from .find_rate import FEWEST_REQUESTS, find_rate, step_seconds
from .paced import PacedChats, PacedTrace, own_rate
from .search import Step, Target
from .trace import Row, read_trace
from .workloads import Chats, replay


def run(args: argparse.Namespace) -> int:
    bases = [str(url).rstrip("/") for url in urls(args.url, "--url")]
    if not bases:
        raise BadUsage("--url needs at least one URL.")
    if args.plot and not (args.plot.suffix in (".png", ".svg", ".pdf") and _can_write(args.plot)):
        raise BadUsage("--plot needs a .png, .svg or .pdf file in a folder that you can write to.")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise Failure("--plot needs matplotlib: pip install matplotlib")
    if not args.trace and (args.requests or args.speed != 1):
        raise BadUsage(
            "--requests and --speed go with --trace. Size chats with --chats and --turns."
        )
    if args.find_rate and not args.ttft_p95:
        raise BadUsage("--find-rate needs a target for the first token, such as --ttft-p95 2.")
    if not args.find_rate and (args.ttft_p95 or args.itl_p95 or args.step_seconds):
        raise BadUsage("--ttft-p95, --itl-p95 and --step-seconds go with --find-rate.")
    trace = read_trace(args.trace, args.requests) if args.trace else None
    allow_many_connections()
    if args.find_rate:
        return _run_search(args, bases, trace)
    results = uvloop.run(_measure(args, bases, trace))
    found = report.figures(results)
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        report.print_figures(found)
    if args.plot:
        report.plot(results, args.plot)
    return 1 if found["failed"] else 0


def _run_search(
    args: argparse.Namespace, bases: Sequence[str], trace: Sequence[tuple[float, Row]] | None
) -> int:
    target, trace_rate = Target(args.ttft_p95, args.itl_p95), own_rate(trace) if trace else None
    steps = uvloop.run(_search(args, bases, trace, target))
    found = rate_report.figures(steps, target, trace_rate)
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        rate_report.print_figures(found)
    if args.plot:
        rate_report.plot(found, args.plot)
    return 1 if found["rate"] is None or found["obstacle"] else 0


def _can_write(path: Path) -> bool:
    if path.exists():
        return path.is_file() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)


def _seed(args: argparse.Namespace) -> int:
    # New text by default: or a second run would find the first one's in the caches.
    return random.getrandbits(32) if args.seed is None else int(args.seed)


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers(),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
    )


def _chats(args: argparse.Namespace) -> Chats:
    sizes = args.system_tokens, args.turn_tokens, args.reply_tokens
    return Chats(args.chats, args.turns, *sizes, args.concurrency)


async def _search(
    args: argparse.Namespace,
    bases: Sequence[str],
    trace: Sequence[tuple[float, Row]] | None,
    target: Target,
) -> list[Step]:
    seconds = args.step_seconds or step_seconds(target)
    # A lower rate makes a step longer, so the search goes there only if it must.
    first_rate = max(FEWEST_REQUESTS / seconds, own_rate(trace) * args.speed if trace else 0)
    async with _session() as session:
        models = [await _find_model(session, base, args.model) for base in bases]
        return await find_rate(
            lambda seed: Client(session, bases, models[0], seed),
            lambda seed: PacedTrace(trace, seed) if trace else PacedChats(_chats(args), seed),
            target,
            first_rate,
            seconds,
            _seed(args),
        )


async def _measure(
    args: argparse.Namespace, bases: Sequence[str], trace: Sequence[tuple[float, Row]] | None
) -> list[Result]:
    seed = _seed(args)
    async with _session() as session:
        models = [await _find_model(session, base, args.model) for base in bases]
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            total = len(trace) if trace else args.chats * args.turns
            bar = progress.add_task("requests", total=total)
            client = Client(session, bases, models[0], seed, lambda: progress.advance(bar))
            if trace:
                await replay(client, trace, args.speed, seed)
            else:
                await _chats(args).hold(client, seed)
    return client.results


async def _find_model(session: aiohttp.ClientSession, base: str, wanted: str | None) -> str:
    try:
        async with session.get(f"{base}/v1/models") as reply:
            if reply.status == 401:
                raise Failure(f"{base} needs a key. Set {KEYS_VARIABLE}.")
            names = [str(model["id"]) for model in json.loads(await reply.read())["data"]]
    except (aiohttp.ClientError, OSError) as error:
        raise Failure(f"{base} {describe_failure(error)[0]}.") from None
    except (ValueError, KeyError, TypeError):
        names = []
    if not names and not wanted:
        raise Failure(f"{base} lists no model. Pass --model.")
    if names and wanted and wanted not in names:
        raise Failure(f"{base} has no model {wanted}. It has: {', '.join(names)}.")
    return wanted or names[0]
