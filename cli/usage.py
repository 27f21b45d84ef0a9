"""warmgate usage"""

import argparse
import asyncio
import contextlib
import json
import os
import sys
from datetime import date
from pathlib import Path
from typing import Any

from ..engine.config.config_file import load_store
from ..engine.node.paths import state_folder
from ..gateway.store.backend import Backend, StoreError
from ..gateway.store.files import FIRST_FILE, file_of, owners
from ..gateway.store.store import open_store
from ..gateway.store.usage import shown
from ..routing.protocol.store_address import NO_STORE
from .failure import Failure
from .tables import print_table

_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "estimated_requests")
_NO_FILE = (
    "No usage is recorded here: there is no {}. Usage is kept once the file has `tenants`. "
    "If it has a `store`, name the file with -c. If not, run this where the gateway runs, "
    "and as its user."
)


def run(args: argparse.Namespace) -> None:
    url, file = load_store(args.config) if args.config else None, _file(args.config)
    if url == NO_STORE:
        raise Failure(f"{args.config} has `store: none`, so no usage is kept.")
    if url or _exists(file):
        rows = asyncio.run(_read(open_store(url, file), args.since))
        hint = "" if rows else f"No usage is recorded{f' since {args.since}' * bool(args.since)}."
    else:
        rows, hint = [], _NO_FILE.format(file)
    if args.json:
        print(json.dumps({"usage": rows}, indent=2))
    elif rows:
        _print(rows)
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


async def _read(store: Backend, since: date | None) -> list[dict[str, Any]]:
    rows = []
    try:
        async with contextlib.aclosing(store):
            for day in sorted(day for day in await store.days() if day >= str(since or "")):
                for one in sorted(await store.read_usage(day), key=lambda u: (u.tenant, u.model)):
                    rows.append({"day": day} | shown(one))
    except StoreError as error:
        raise Failure(f"The store {store.name} cannot be used: {error}.") from None
    return rows


def _print(rows: list[dict[str, Any]]) -> None:
    has_audio = any("audio_seconds" in row for row in rows)
    counts = [*_COUNTS, *["audio_seconds"] * has_audio]
    lines = [
        [row["day"], _printable(row["tenant"]), _printable(row["model"])]
        + [f"{row.get(name, 0):,}" for name in counts]
        for row in rows
    ]
    sums = [f"{sum(row.get(name, 0) for row in rows):,}" for name in counts]
    headings = "DAY TENANT MODEL REQUESTS PROMPT CACHED COMPLETION ESTIMATED".split()
    print_table([*headings, *["AUDIO_SECONDS"] * has_audio], [*lines, ["total", "", "", *sums]])


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
