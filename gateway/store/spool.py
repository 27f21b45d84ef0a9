"""Usage that the store has not taken, in files of the state folder, so that it outlives a gateway.

The counts are a writer's running totals, so any gateway may write them, and more than once.
"""

import contextlib
import logging
from pathlib import Path

import msgspec
from msgspec import Struct

from .spending import Spending
from .usage import Usage

log = logging.getLogger(__name__)


class Unwritten(Struct):
    """One writer's day. It is a cluster's if it has its store, or its config file."""

    store: str
    config: str
    day: int  # Since 1970.
    writer: str
    totals: list[Usage]
    requests: int  # How many of them the store lacks.
    spending: Spending

    @property
    def file_name(self) -> str:
        """A later figure has another name, so nobody deletes one that they have not read."""
        return f"{self.writer}.{sum(one.requests for one in self.totals)}.json"


class Spool:
    """Its methods wait for the disk."""

    def __init__(self, state_folder: Path) -> None:
        self._folder = state_folder / "unwritten"

    def save(self, day: Unwritten) -> bool:
        draft = (file := self._folder / day.file_name).with_suffix(".draft")
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(day))
            draft.replace(file)
        except OSError:
            return False
        return True

    def load(self, store: str, config: str) -> list[Unwritten]:
        found = []
        for file in self._folder.glob("*.json"):
            try:
                day = msgspec.json.decode(file.read_bytes(), type=Unwritten)
            except FileNotFoundError:
                continue  # Another gateway has just written it.
            except (OSError, msgspec.DecodeError) as error:
                log.warning("The usage in %s cannot be read: %s", file, error)
                continue
            if day.store == store or (config and day.config == config):
                found.append(day)
        return found

    def remove(self, file_name: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / file_name).unlink()
