"""The records of this gateway's recent requests, in memory."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

import orjson
from msgspec import Struct

from .record import Line, Record, as_line, shortened

KEPT, KEPT_NOTABLE = 10_000, 2_000
SLOWEST = 20
_SLOW_SECONDS = 5.0
# A request holds its body and its connection, so only these values of it are kept.
_FIELDS = Record.__struct_fields__
_VALUES = attrgetter(*_FIELDS)


class _Kept(Struct, eq=False, gc=False):
    id: str
    tenant: str
    first_token_seconds: float
    values: tuple[object, ...]

    def line(self) -> Line:
        return as_line(Record(**dict(zip(_FIELDS, self.values, strict=True))))  # type: ignore[arg-type]


class Recent:
    def __init__(self) -> None:
        self._all: deque[_Kept] = deque(maxlen=KEPT)
        # People ask about slow and failed requests, so those stay longer.
        self._notable: deque[_Kept] = deque(maxlen=KEPT_NOTABLE)

    def note(self, record: Record) -> None:
        if record.outcome == "unauthorized":  # A stranger must not push records out.
            return
        record.id, seconds = shortened(record.id), record.first_token_seconds
        self._all.append(kept := _Kept(record.id, record.tenant_name, seconds, _VALUES(record)))
        if seconds > _SLOW_SECONDS or record.status >= 500 or record.retries:
            self._notable.append(kept)

    def find(self, tenant: str | None, id: str) -> bytes:
        """A client chooses its own ids, so this is the newest with that one."""
        found = next((one for one in self._newest_first(tenant) if one.id == id), None)
        return orjson.dumps(found.line()) if found else b""

    def slowest(self, tenant: str | None, _: str) -> bytes:
        kept = set(self._newest_first(tenant))
        worst = heapq.nlargest(SLOWEST, kept, key=attrgetter("first_token_seconds"))
        return orjson.dumps([one.line() for one in worst])

    def _newest_first(self, tenant: str | None) -> Iterator[_Kept]:
        both = itertools.chain(reversed(self._all), reversed(self._notable))
        return both if tenant is None else (one for one in both if one.tenant == tenant)
