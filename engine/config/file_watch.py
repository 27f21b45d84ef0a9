"""Follows the file. It is read by its path each time, so a swapped symlink is just a change."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from .spec import Config
from .typed_yaml import FileError

SETTLE_SECONDS = 1.0
# For an edit that removes a model or the file's end: a file half written looks just like that.
STILL_SECONDS = 10.0
_POLL_SECONDS = 0.25


class FileWatch:
    def __init__(self, config: Config, path: Path | None, load: Callable[[Path], Config]) -> None:
        self.config = config
        self.is_valid = True
        self.note = ""  # why the file is not in force, or not all of it
        self.on_reload: Callable[[bool], None] = lambda was_asked: None
        self.on_refusal: Callable[[str], None] = lambda note: None
        self._path = path
        self._load = load
        self._asked = asyncio.Event()
        self._changed_at = time.monotonic()
        self._seen: bytes | None = None
        self._in_force = b""

    @property
    def is_still(self) -> bool:
        return self.is_valid and time.monotonic() - self._changed_at >= STILL_SECONDS

    def ask(self) -> None:
        self._asked.set()

    async def follow(self) -> None:
        is_due = False
        while self._path:
            was_asked = self._asked.is_set()
            self._asked.clear()
            content = await asyncio.to_thread(_content, self._path)
            if content != self._seen:
                self._seen, self._changed_at, is_due = content, time.monotonic(), True
            age = time.monotonic() - self._changed_at
            if was_asked or (is_due and age >= SETTLE_SECONDS):
                is_due = not await self._reload(self._path, content, age, was_asked)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._asked.wait()

    async def _reload(self, path: Path, content: bytes, age: float, was_asked: bool) -> bool:
        """False if it is to be looked at again."""
        try:
            config = await asyncio.to_thread(self._load, path)
        except FileError as error:
            self.is_valid, self.note = False, f"The last valid file stays in force. {error}"
            self.on_refusal(self.note)
            return True
        if await asyncio.to_thread(_content, path) != content:
            return False
        self.is_valid = True
        gone = {spec.name for spec in self.config.models} - {spec.name for spec in config.models}
        is_cut = config != self.config and self._in_force.startswith(content)
        if (gone or is_cut) and age < STILL_SECONDS:
            what = ", ".join(sorted(gone)) or "its last lines"
            self.note = f"{path} has lost {what}. It counts once it stands for {STILL_SECONDS:g} s."
            return False
        self.config, self._in_force, self.note = config, content, ""
        self.on_reload(was_asked)
        return True


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        return str(error).encode()
