"""Finds where server-sent events end, so that a client is only ever sent whole ones."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

# Past this, an event is passed on unfinished rather than held in memory.
MAX_HELD_BYTES = 16 * 2**20

# Lines end in LF, CRLF or CR, and an empty line ends an event.
_EVENT = re.compile(rb"(?:[^\r\n]++(?:\r\n|\r|\n|\Z))++")
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_COMMENTS = re.compile(rb"(?::[^\r\n]*+[\r\n]++)++")


def are_comments(events: bytes) -> bool:
    """With these a server keeps a connection open, whether or not its engine works."""
    return _COMMENTS.fullmatch(events) is not None


def whole_events_end(data: bytes) -> int:
    """The length of the longest start of `data` that ends with an empty line."""
    start = max(data.rfind(b"\n\n"), data.rfind(b"\n\r"), data.rfind(b"\r\r"))
    if start < 0:
        return 0
    return start + 3 if data[start + 1 : start + 3] == b"\r\n" else start + 2


def each_event(events: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Where each begins, its name and its data."""
    for event in _EVENT.finditer(events):
        fields = [line.partition(b":") for line in event[0].splitlines()]
        names = [value.strip() for field, _, value in fields if field == b"event"]
        data = b"\n".join(value for field, _, value in fields if field == b"data")
        yield event.start(), b"".join(names[-1:]), data


def event_around(events: bytes, at: int) -> tuple[int, int]:
    """Where the event begins and ends that has this position in it."""
    end = _EVENT_END.search(events, at)
    return whole_events_end(events[:at]), end.end() if end else len(events)


def replace_events(events: bytes, replace: Callable[[bytes], bytes]) -> bytes:
    """`replace` gets each one's data, and gives back that very object or new data."""
    found = list(each_event(events))
    starts = [*(at for at, _, _ in found), len(events)]
    pieces = [events[: starts[0]]]
    for (start, name, data), end in zip(found, starts[1:], strict=True):
        if (new := replace(data)) is data:
            pieces.append(events[start:end])
        else:
            pieces.append(b"event: %b\n" % name * bool(name) + b"data: %b\n\n" % new.lstrip())
    return b"".join(pieces)


def parse_object(data: bytes | bytearray) -> Any:
    """None if it is no whole JSON."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def is_cut_short(rest: bytes) -> bool:
    """Of what follows a stream's last empty line. Some servers leave that line out."""
    line = rest.strip().rpartition(b"\n")[2]
    if line and b"data: [DONE".startswith(line):
        return True
    field, _, data = line.partition(b":")
    return field == b"data" and data.lstrip().startswith(b"{") and parse_object(data) is None


class EventSplitter:
    __slots__ = ("_after_cr", "_held", "torn")

    def __init__(self) -> None:
        self._held = bytearray()
        self._after_cr = False
        self.torn = False  # part of an unfinished event has been passed on

    @property
    def is_between_events(self) -> bool:
        return not (self._held or self.torn or self._after_cr)

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    def feed(self, data: bytes, has_room: bool = True) -> bytes:
        """Returns the events that `data` completes, and keeps what follows them if it can."""
        held = self._held
        if not held and not self.torn and data[-2:] == b"\n\n":
            self._after_cr = False
            return data
        before = bytes(held[-1:])
        end = max(whole_events_end(before + data) - len(before), 0)
        if not end and self._after_cr and not held and data[:1] == b"\n":
            end = 1  # the second half of the CRLF that ended the last event
        self._after_cr = end == len(data) and data[-1:] == b"\r"
        if end:
            self.torn = False
        elif not has_room or len(held) + len(data) > MAX_HELD_BYTES:
            self.torn = True
            end = len(data) - 1
        else:
            held += data
            return b""
        whole = bytes(held) + data[:end]
        self._held = bytearray(data[end:])
        return whole

    def rest(self) -> bytes:
        return bytes(self._held)
