"""A stream's raw events, and its engine's notes. They are read only if their replica fails."""

import re
import sys
from collections.abc import Iterator

from ...server.buffers import KEPT, Hold

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# It is packed after this many writes, or after one of this size.
PACK_WRITES = 64
PACK_BYTES = 4096
# Events repeat nearly all of each other, so this is over 100,000 tokens.
MAX_PACKED_BYTES = 4 * 2**20
_MAX_RAW_BYTES = 64 * 2**20
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
# One for all: making a compressor costs more than using it.
_COMPRESSOR = zstd.ZstdCompressor(level=1)


def data_of(events: bytes) -> list[bytes]:
    """Lines of HTTP's chunk framing, if any, fall between whole events and are passed over."""
    return _DATA.findall(events)


class Transcript:
    __slots__ = ("_hold", "_packed", "_packed_bytes", "_raw_bytes", "is_whole", "notes", "recent")

    def __init__(self, hold: Hold) -> None:
        self._hold = hold
        self.recent: list[bytes] = []  # each of whole events
        self.notes = bytearray()  # lines, of about 8 bytes for each token
        self.is_whole = True
        self._packed: list[bytes] = []
        self._packed_bytes = self._raw_bytes = 0

    def add_notes(self, notes: bytes) -> None:
        """Hidden reasoning brings many at once, with no events that would have them counted."""
        self.notes += notes
        if len(self.notes) > self._hold.size + PACK_BYTES:
            self._count()

    def whole_notes(self) -> bytes:
        """Forgets a last line that was cut, so that another engine's can follow."""
        del self.notes[self.notes.rfind(b"\n") + 1 :]
        return bytes(self.notes)

    def pack(self) -> None:
        if self.is_whole and self.recent:
            raw = b"".join(self.recent)
            self._packed.append(_COMPRESSOR.compress(raw, _COMPRESSOR.FLUSH_FRAME))
            self._packed_bytes += len(self._packed[-1])
            self._raw_bytes += len(raw)
        self.recent.clear()
        self._count()

    def _count(self) -> None:
        size = self._packed_bytes + len(self.notes)
        is_too_long = size > MAX_PACKED_BYTES or self._raw_bytes > _MAX_RAW_BYTES
        if is_too_long or not (self.is_whole and self._hold.take(KEPT, size)):
            self._hold.release()
            self.is_whole = False
            self._packed.clear()
            self.notes.clear()

    def latest(self) -> bytes:
        """The last events, of at least `PACK_WRITES` writes if there have been so many."""
        return b"".join([*map(zstd.decompress, self._packed[-1:]), *self.recent])

    def pieces(self) -> Iterator[bytes]:
        yield from map(zstd.decompress, self._packed)
        yield b"".join(self.recent)
