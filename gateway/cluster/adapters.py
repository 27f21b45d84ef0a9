"""Follows what only the file system and the engines know of adapters: which subfolders there are,
which adapters are loaded, and which cannot be. It runs only while the table has adapters."""

import asyncio
import contextlib
import os
from urllib.parse import urlencode

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...routing.balance.slots import adapter_hash
from ...routing.health import Use
from ...routing.protocol.table import Table
from ..upstream.endpoint import Endpoint
from .catalog import Catalog

_REPORT_PATH = "/warmgate/adapters"
_PERIOD_SECONDS = 2.0
_TIMEOUT_SECONDS = 2.0
_PAUSE_SECONDS = 0.1  # between two rounds, however many clients ask for unknown names


class Report(Struct, frozen=True):
    """One engine's."""

    subfolders: tuple[str, ...] = ()
    loaded: tuple[str, ...] = ()  # the last used comes last
    problems: dict[str, str] = {}
    loads: int = 0  # in all
    untried: tuple[str, ...] = ()  # of its problems, those that no request has met of late


class Adapters:
    def __init__(self, catalog: Catalog) -> None:
        self.has_folders = False
        self.reports: dict[Endpoint, Report] = {}
        self._catalog = catalog
        self._task: asyncio.Task[None] | None = None
        self._is_asked = asyncio.Event()
        self._next_round = asyncio.Event()  # set when it has ended
        self._listings: dict[str, asyncio.Task[set[str]]] = {}  # by folder
        self._at_engines: dict[tuple[str, str], set[str]] = {}  # by model and folder

    def follow(self, table: Table) -> None:
        live = [entry.live for entry in table.models if entry.live]
        self.has_folders = any(one.folder for one in live)
        if live and not self._task:
            self._task = asyncio.create_task(self._keep_looking())
        elif self._task and not live:
            self._task.cancel()
            self._task, self.reports = None, {}

    async def look_again(self) -> None:
        """Returns once a subfolder that is there by now is known."""
        if self.has_folders:
            self._is_asked.set()
            await self._next_round.wait()

    def problems(self) -> dict[str, str]:
        """By adapter, of those that are still offered."""
        found = (pair for report in self.reports.values() for pair in report.problems.items())
        return {name: why for name, why in found if name in self._catalog.models}

    async def _keep_looking(self) -> None:
        try:
            while True:
                self._is_asked.clear()
                this_round, self._next_round = self._next_round, asyncio.Event()
                try:
                    await self._look()
                finally:
                    this_round.set()
                await asyncio.sleep(_PAUSE_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PERIOD_SECONDS):
                        await self._is_asked.wait()
        finally:
            self._next_round.set()
            self._next_round = asyncio.Event()

    async def _look(self) -> None:
        catalog = self._catalog
        folders = {entry.name: entry.live.folder for entry in catalog.table.models if entry.live}
        endpoints = [
            one
            for one in catalog.endpoints.values()
            if one.entry.adapter_slots and one.entry.model in folders and one.use is Use.ANY
        ]
        reports = await asyncio.gather(*(_ask(one, folders[one.entry.model]) for one in endpoints))
        loaded = {name for report in reports if report for name in report.loaded}
        pairs = zip(endpoints, reports, strict=True)
        self.reports = {one: _without_mended(report, loaded) for one, report in pairs if report}
        found = {}
        # This node may lack the folder, and a model that is asleep has no engine to ask.
        for model, folder in folders.items():
            if own := [r for one, r in self.reports.items() if one.entry.model == model]:
                self._at_engines[model, folder] = {name for r in own for name in r.subfolders}
            if folder:
                names = await self._here(folder) | self._at_engines.get((model, folder), set())
                found[model, folder] = sorted(name for name in names if name.isprintable())
        catalog.set_subfolders(found)

    async def _here(self, folder: str) -> set[str]:
        """A file server that hangs gets one thread, and no more."""
        if folder not in self._listings:
            self._listings[folder] = asyncio.create_task(asyncio.to_thread(_subfolders, folder))
            await asyncio.wait([self._listings[folder]], timeout=_TIMEOUT_SECONDS)
        return self._listings.pop(folder).result() if self._listings[folder].done() else set()


async def _ask(endpoint: Endpoint, folder: str) -> Report | None:
    path = f"{_REPORT_PATH}?{urlencode({'folder': folder})}"
    try:
        status, page = await endpoint.ask(path, _TIMEOUT_SECONDS)
        report = msgspec.json.decode(page, type=Report) if status == 200 else None
    except (OSError, msgspec.DecodeError):
        return None
    slots = endpoint.replica.slots
    if report and not slots.recent:  # the gateway is newer than the engine
        slots.recent = list(map(adapter_hash, report.loaded))
    return report


def _without_mended(report: Report, loaded: set[str]) -> Report:
    """Once an adapter works at one engine, its requests go there, and no other tries again."""
    mended = loaded.intersection(report.untried)
    problems = {name: why for name, why in report.problems.items() if name not in mended}
    return replace(report, problems=problems)


def _subfolders(folder: str) -> set[str]:
    """Links are left to the engines, which follow one only if it stays inside."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return {e.name for e in entries if e.is_dir(follow_symlinks=False) and e.name[0] != "."}
    return set()
