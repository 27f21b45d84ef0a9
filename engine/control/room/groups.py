"""The chart's groups of workers, from the file that it puts beside warmgate.yaml."""

import contextlib
import os
from pathlib import Path

import msgspec

from ...decisions.fleet.growth import Group

GROUPS_VARIABLE = "WARMGATE_WORKER_GROUPS"


def read_groups() -> list[Group] | None:
    """Read anew each time, since `helm upgrade` changes it. None where there is no chart."""
    if path := os.environ.get(GROUPS_VARIABLE):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(Path(path).read_bytes(), type=list[Group])
    return None
