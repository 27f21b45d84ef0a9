"""warmgate usage"""

import argparse
import asyncio
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ..engine.config.config_file import load_store
from ..engine.node.paths import state_folder
from ..gateway.store import report
from ..gateway.store.backend import Backend, StoreError
from ..gateway.store.files import FIRST_FILE, file_of, owners
from ..gateway.store.store import open_store
from ..gateway.store.usage import Usage
from ..routing.protocol.store_address import NO_STORE
from .failure import BadUsage, Failure
from .tables import print_table

_NO_FILE = (
    "No usage is recorded here: there is no {}. Usage is kept once the file has `tenants`. "
    "Give -c the very file that is served, and no copy. If it has no `store`, run this where the "
    "gateway runs, and as its user."
)


def run(args: argparse.Namespace) -> None:
    try:
        by = report.USUAL_GROUPS if args.by is None else report.parse_groups(args.by)
        month = "" if args.month is None else report.parse_month(args.month)
    except ValueError as error:
        raise BadUsage(f"For --by or --month, {error}.") from None
    url, file = load_store(args.config) if args.config else None, _file(args.config)
    if url == NO_STORE:
        raise Failure(f"{args.config} has `store: none`, so no usage is kept.")
    if url or _exists(file):
        days = asyncio.run(_read(open_store(url, file), str(args.since or ""), month))
        span = f" since {args.since}" * bool(args.since) + f" in {month}" * bool(month)
        hint = "" if days else f"No usage is recorded{span}."
    else:
        days, hint = {}, _NO_FILE.format(file)
    rows = report.grouped(days, by)
    if args.json:
        print(msgspec.json.format(report.as_json({"usage": rows})).decode())
    elif args.csv:
        sys.stdout.write(report.as_csv(rows, by))
    elif rows:
        _print(rows, report.grouped(days, ())[0], by)
    if hint:
        print(hint, file=sys.stderr)


def _file(config: Path | None) -> Path:
    if config:
        return file_of(state_folder(), os.path.abspath(config))
    if len(known := owners(state_folder())) > 1:
        configs = ", ".join(owner.config for owner in known.values())
        raise Failure(f"Several clusters keep usage here. Name one's file with -c: {configs}")
    return state_folder() / FIRST_FILE


def _exists(file: Path) -> bool:
    try:
        return file.exists()
    except OSError as error:
        problem = f"{file} cannot be read: {error.strerror}"
        raise Failure(f"{problem}. Run this as the user that runs the gateway.") from None


async def _read(store: Backend, since: str, month: str) -> dict[str, list[Usage]]:
    try:
        async with contextlib.aclosing(store):
            days = [day for day in await store.days() if day >= since and day.startswith(month)]
            return {day: await store.read_usage(day) for day in days}
    except StoreError as error:
        raise Failure(f"The store {store.name} cannot be used: {error}.") from None


def _print(rows: list[report.Row], total: report.Row, by: Sequence[str]) -> None:
    counts = [name for name in report.SHOWN_COUNTS if name != "audio_seconds" or name in total]
    has_cost = total["cost"] is not None
    lines = [
        [_printable(row.get(name, "")) for name in by]
        + [f"{row.get(name, 0):,}" for name in counts]
        + [report.cost_text(row["cost"])] * has_cost
        for row in (*rows, total | {by[0]: "total"})
    ]
    headings = [name.removesuffix("_tokens").removesuffix("_requests") for name in (*by, *counts)]
    print_table([name.upper() for name in (*headings, *["cost"] * has_cost)], lines)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
