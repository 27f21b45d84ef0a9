"""Follows files. Each is read by its path every time, so a swapped symlink is just a change."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import yaml
from msgspec.structs import replace

from ...routing.protocol.store_address import NEEDS_STORE
from ...routing.protocol.tenants import carry_over
from .cut_files import CutFiles
from .errors import FileError
from .spec import Config

SETTLE_SECONDS = 1.0
# For an edit that removes a model or the file's end: a file half written looks just like that.
STILL_SECONDS = 10.0
_POLL_SECONDS = 0.25


class Poller:
    def __init__(self, path: Path | None) -> None:
        self.changed_at = time.monotonic()
        self.asked = asyncio.Event()
        self.was_asked = False
        self.is_due = False  # set it to be given the same content again
        self._path = path

    async def __aiter__(self) -> AsyncIterator[bytes | str]:
        """Each new content, or why it cannot be read, once it has settled or when asked."""
        seen = None
        while self._path:
            self.was_asked = self.asked.is_set()
            self.asked.clear()
            if (content := await asyncio.to_thread(_content, self._path)) != seen:
                seen, self.changed_at, self.is_due = content, time.monotonic(), True
            has_settled = time.monotonic() - self.changed_at >= SETTLE_SECONDS
            if self.was_asked or (self.is_due and has_settled):
                self.is_due = False
                yield content
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self.asked.wait()


def _content(path: Path) -> bytes | str:
    try:
        return path.read_bytes()
    except OSError as error:
        return str(error.strerror)


def _text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content))


class FileWatch:
    def __init__(self, config: Config, path: Path | None, load: Callable[[Path], Config]) -> None:
        self.config = config
        self.is_valid = True
        self.note = ""  # why the file is not in force, or not all of it
        self.name = os.path.abspath(path) if path else ""
        self._path = path
        self._load = load
        self._poller = Poller(path)
        self._in_force = b""
        self._cut_files = CutFiles()
        if path and isinstance(content := _content(path), bytes):
            with contextlib.suppress(ValueError, AssertionError, yaml.YAMLError):  # just changed
                self._cut_files.remember(_text(content), config.tenants)
            self._in_force = content

    @property
    def is_still(self) -> bool:
        return self.is_valid and time.monotonic() - self._poller.changed_at >= STILL_SECONDS

    def ask(self) -> None:
        self._poller.asked.set()

    async def follow(
        self, on_look: Callable[[bool], None], spans_machines: Callable[[], bool] = bool
    ) -> None:
        """After each look at the file, `on_look` is told whether a signal has put it in force."""
        async for content in self._poller:
            self._poller.is_due = not await self.reload(content, spans_machines())
            on_look(self._poller.was_asked and not (self._poller.is_due or self.note))

    async def reload(self, content: bytes | str, spans_machines: bool = False) -> bool:
        """False if it is to be looked at again."""
        path = self._path
        assert path
        try:
            config = await asyncio.to_thread(self._load, path)
        except FileError as error:
            return self._refuse(str(error))
        if isinstance(content, str) or await asyncio.to_thread(_content, path) != content:
            return False
        text, listed, was_asked = _text(content), config.tenants, self._poller.was_asked
        if not was_asked and (
            cut := await asyncio.to_thread(self._cut_files.problem, text, listed)
        ):
            return self._refuse(f"{path}: {cut}")
        config = replace(config, tenants=carry_over(self.config.tenants, listed))
        if spans_machines and config.keeps_data_locally and not self.config.keeps_data_locally:
            return self._refuse(f"{path}: {NEEDS_STORE}.")
        self.is_valid = True
        gone = {spec.name for spec in self.config.models} - {spec.name for spec in config.models}
        is_cut = config != self.config and self._in_force.startswith(content)
        if (gone or is_cut) and not self.is_still:
            what = ", ".join(sorted(gone)) or "its last lines"
            self.note = f"{path} has lost {what}. It counts once it stands for {STILL_SECONDS:g} s."
            return False
        self.config, self._in_force, self.note = config, content, ""
        await asyncio.to_thread(self._cut_files.remember, text, listed)
        return True

    def _refuse(self, why: str) -> bool:
        keys = ", with any key that was revoked since" * bool(self.config.tenants)
        self.is_valid, self.note = False, f"The last valid file stays in force{keys}. {why}"
        return True
