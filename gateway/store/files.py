"""Which SQLite file of the state folder is a cluster's. A cluster is known by its config file."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

# It goes to the first cluster that asks, so one that is alone keeps what an earlier release stored.
FIRST_FILE = "store.sqlite"


class Owner(Struct, frozen=True):
    config: str
    keys: frozenset[str] = frozenset()  # of its tenants, by which it is known again after a move


def owners(folder: Path) -> dict[Path, Owner]:
    found = {}
    for record in sorted(folder.glob("store*.owner")):
        owner = Owner("")  # A record that cannot be read still keeps its file from others.
        with contextlib.suppress(OSError, msgspec.DecodeError):
            owner = msgspec.json.decode(record.read_bytes(), type=Owner)
        found[record.with_suffix(".sqlite")] = owner
    return found


def file_of(folder: Path, config: str, keys: Collection[str] = ()) -> Path:
    known = owners(folder)
    if own := _own_file(known, config, keys):
        return own
    if folder / FIRST_FILE not in known:
        return folder / FIRST_FILE
    # A config file that has moved away may have taken this path's first name along.
    digests = (hashlib.sha256(os.fsencode(f"{config}{n}")) for n in range(len(known) + 1))
    files = (folder / f"store-{digest.hexdigest()[:12]}.sqlite" for digest in digests)
    return next(file for file in files if file not in known)


def claim(folder: Path, config: str, keys: Collection[str]) -> Path:
    """If the folder cannot be written, the store says so when it is used."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)
        file = file_of(folder, config, keys)
        (draft := file.with_suffix(".draft")).write_bytes(
            msgspec.json.encode(Owner(config, frozenset(keys)))
        )
        draft.replace(file.with_suffix(".owner"))
        return file
    return file_of(folder, config, keys)


def _own_file(known: Mapping[Path, Owner], config: str, keys: Collection[str]) -> Path | None:
    for file, owner in known.items():
        if os.path.realpath(owner.config) == os.path.realpath(config):
            return file
    for file, owner in known.items():
        if not (owner.keys.isdisjoint(keys) or os.path.exists(owner.config)):
            return file
    return None
